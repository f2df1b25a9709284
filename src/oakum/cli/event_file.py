"""What the core has done in the processes of ``oakum run``, which need not be Python's."""

import json
import os
from collections import Counter
from collections.abc import Iterator

from oakum.core import memfd
from oakum.core.events import Event
from oakum.memory.notices import as_event


class EventFile:
    """They append a line of JSON for each event to ``path``."""

    def __init__(self) -> None:
        self._descriptor, self._read = memfd.create("oakum-events"), 0
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._counts, self._slowest = Counter[str](), 0.0

    def unheard(self) -> Iterator[Event]:
        """The new ones, less those that their own process has passed on."""
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._read, self._read)
        whole = data[: data.rfind(b"\n") + 1]
        self._read += len(whole)
        for line in whole.splitlines():
            notice = json.loads(line.decode(errors="replace"))
            self._counts[notice["kind"]] += 1
            if notice["kind"] == "return":
                self._slowest = max(self._slowest, notice["seconds"])
            if not notice["heard"]:
                event = as_event(notice)
                event.details["pid"] = notice["pid"]
                yield event

    def describe_absences(self) -> str:
        list(self.unheard())
        left, returned = self._counts["leave"], self._counts["return"]
        if not left:
            return ""
        slowest = f", the slowest in {self._slowest:.2f} s" if returned else ""
        return f"oakum run: left the card {_times(left)}, and returned {_times(returned)}{slowest}.\n"


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
