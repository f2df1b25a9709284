"""One request and its response, in ASGI's terms."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.types import Receive, Scope, Send

from oakum.core.sizes import format_size
from oakum.http.errors import JSON, Refusal

# The rest of the body is still to come, and must not be read as the next request.
_CLOSE = {"connection": "close"}
# Most requests end sooner, and so need no task that watches for their client's leaving.
_UNWATCHED_SECONDS = 0.05


class Disconnected(Exception):
    pass


class Exchange:
    request_id: str | None = None
    has_begun = False

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        path, root = scope["path"], scope.get("root_path", "")
        self.path: str = (path[len(root) :] if path.startswith(f"{root}/") else path).removesuffix("/")

    def header(self, name: bytes) -> str:
        return self._headers.get(name, b"").decode("latin-1").strip()

    async def read(self, most_bytes: int, seconds: float | None) -> bytes:
        if self.header(b"content-encoding").lower() not in ("", "identity"):
            raise Refusal(415, "UnsupportedEncoding", "Send the body uncompressed.")
        length = self.header(b"content-length")
        pieces, size = [], 0
        with _Interruption(seconds, lambda: _too_slow(seconds)):
            while max(size, int(length[:20]) if length.isdecimal() else 0) <= most_bytes:
                if (message := await self._receive())["type"] != "http.request":
                    raise Disconnected
                pieces.append(message.get("body", b""))
                size += len(pieces[-1])
                if not message.get("more_body") and size <= most_bytes:
                    return b"".join(pieces)
        raise Refusal(413, "TooLarge", f"The body is above {format_size(most_bytes)}.", _CLOSE)

    def until_disconnected(self) -> "_Interruption":
        """After ``read``. If the client leaves, the block is cancelled and raises ``Disconnected``."""
        return _Interruption(_UNWATCHED_SECONDS, self._await_disconnect)

    async def _await_disconnect(self) -> Exception:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        return Disconnected()

    async def respond(
        self, body: bytes, kind: str = JSON, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        await self.begin(kind, status, {"content-length": str(len(body)), **(headers or {})})
        await self.write(body, is_last=True)

    async def begin(self, kind: str, status: int, headers: Mapping[str, str]) -> None:
        self.has_begun = True
        lines: list[Any] = [(b"content-type", kind.encode()), (b"x-content-type-options", b"nosniff")]
        lines += [(name.encode(), value.encode()) for name, value in headers.items()]
        if self.request_id is not None:
            lines.append((b"x-request-id", self.request_id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": lines})

    async def write(self, body: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _too_slow(seconds: float | None) -> Exception:
    return Refusal(408, "SlowBody", f"The body did not arrive within {seconds:g} s.", _CLOSE)


class _Interruption:
    """A block in a task. After so many seconds ``cause`` is awaited, and its error then ends the block."""

    _error: Exception | None = None
    _watcher: "asyncio.Task[None] | None" = None

    def __init__(self, seconds: float | None, cause: Callable[[], Awaitable[Exception]]) -> None:
        self._seconds, self._cause = seconds, cause

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._timer = (
            None if self._seconds is None else task.get_loop().call_later(self._seconds, self._watch)
        )

    def __exit__(self, kind: object, *_: object) -> None:
        for pending in (self._timer, self._watcher):
            if pending is not None:
                pending.cancel()
        self._timer = self._watcher = None
        if self._error is not None and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise vars(self).pop("_error") from None

    def _watch(self) -> None:
        self._watcher = self._task.get_loop().create_task(self._interrupt())

    async def _interrupt(self) -> None:
        self._error = await self._cause()
        self._task.cancel()
