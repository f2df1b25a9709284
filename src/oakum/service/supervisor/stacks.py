"""Says where a request was stuck, from what ``faulthandler`` writes on its worker's board."""

import contextlib
import os
import re
import time

from oakum.core.text import printable
from oakum.service import board

_SECONDS, _LOOK_SECONDS = 0.05, 0.001
_MOST_FRAMES = 40
_OWN_CODE = os.path.dirname(os.path.dirname(board.__file__)) + os.sep
# The user's code runs under a frame of one of these.
_RUNNER = re.compile(r'/service/worker/(running|coroutines).py", line \d+ in (_step|examine|report)$')


def ask(pid: int, cells: memoryview) -> str:
    """Lines to end a message with. It needs no GIL in the worker, and gives up on one that is frozen."""
    area, text, deadline = cells.cast("B")[board.STACKS_AT :], b"", time.monotonic() + _SECONDS
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, board.STACK_SIGNAL)
        while time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
            text, before = bytes(area).partition(b"\0")[0], text
            if text == before and _is_whole(text):
                break
    stacks = filter(None, map(_users_frames, text.decode(errors="replace").split("\n\n")))
    return "".join(f"\nIt was at (most recent call last):{frames}" for frames in stacks)


def _is_whole(text: bytes) -> bool:
    """The main thread comes last, and began in ``python -c``."""
    return text.endswith((b'"<string>", line 1 in <module>\n', b"...\n"))


def _users_frames(thread: str) -> str:
    frames = re.findall(r'^  (File "(.*)", line .*)', thread, re.MULTILINE)
    is_cut_short = thread.rstrip().endswith("...")
    end = next(
        (at for at, (line, _) in enumerate(frames) if _RUNNER.search(line)), len(frames) * is_cut_short
    )
    own = [line for line, file in frames[:end] if not file.startswith(_OWN_CODE)][:_MOST_FRAMES]
    return "".join(f"\n  {printable(line)}" for line in reversed(own))
