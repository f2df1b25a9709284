"""Tells apart, in a worker's stderr, what each request wrote.

The worker counts *phases* on its board: one begins when a request starts, and one when it ends. The reader
looks at the count before each read. If text of the last phase is still in the pipe when a new one begins,
the worker writes a mark after it, so most requests cost no write.
"""

import codecs
import fcntl
import os
import re
import termios
import threading

from oakum.service import board

_MARK = re.compile(rb"\0oakum-phase:(\d+)\0")
_KEPT = 16 << 10
_QUOTED_LINES = 30
_QUOTED_WIDTH = 400


class Phases:
    """The worker's end."""

    def __init__(self, cells: memoryview, pipe: int) -> None:
        self._board, self._pipe = cells, pipe
        self._unread = bytearray(4)
        self._lock = threading.Lock()

    def advance(self) -> None:
        with self._lock:
            phase = self._board[board.PHASE] + 1
            fcntl.ioctl(self._pipe, termios.FIONREAD, self._unread)
            if any(self._unread):
                os.write(self._pipe, b"\0oakum-phase:%d\0" % phase)
            self._board[board.PHASE] = phase


class Tail:
    """The reader's end. It keeps the last of what the latest phase wrote."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._phase, self._text = 0, ""

    def add(self, data: bytes, phase: int) -> str:
        """Returns the text without marks. ``phase`` was on the board before ``data`` was read."""
        first, *rest = _MARK.split(data)
        phases = [min(phase, int(rest[0]) - 1) if rest else phase, *map(int, rest[::2])]
        texts = [self._decoder.decode(part, final=not data) for part in (first, *rest[1::2])]
        for phase, text in zip(phases, texts, strict=True):
            self._text = (self._text + text if phase <= self._phase else text)[-_KEPT:]
            self._phase = max(self._phase, phase)
        return "".join(texts)

    def text(self, phase: int) -> str:
        return self._text if phase == self._phase else ""

    def quote(self, phase: int) -> str:
        """Lines to end a message with, with nothing in them that a terminal would obey."""
        # After a crash, the useful lines come before a list of every native module.
        lines = [line for line in self.text(phase).splitlines() if line.strip() and not _is_noise(line)]
        quoted = [re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", line[:_QUOTED_WIDTH]) for line in lines]
        if len(quoted) > _QUOTED_LINES:
            start = next(
                (at for at, line in enumerate(quoted) if line.startswith("Fatal Python error")), None
            )
            start = len(quoted) - _QUOTED_LINES if start is None else max(0, start - _QUOTED_LINES // 2)
            quoted = quoted[start : start + _QUOTED_LINES]
        return "".join(
            ["\nThe end of the worker's stderr:" * bool(quoted), *(f"\n  {line}" for line in quoted)]
        )


def _is_noise(line: str) -> bool:
    return line.startswith("Extension modules:")
