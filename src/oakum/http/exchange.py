"""One request and its response, in ASGI's terms."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.types import Receive, Scope, Send

from oakum.core.sizes import format_size
from oakum.http.errors import JSON, Refusal

# The rest of the body is still to come, and must not be read as the next request.
_CLOSE = {"connection": "close"}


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
        try:
            async with asyncio.timeout(seconds):
                while max(size, int(length[:20]) if length.isdecimal() else 0) <= most_bytes:
                    if (message := await self._receive())["type"] != "http.request":
                        raise Disconnected
                    pieces.append(message.get("body", b""))
                    size += len(pieces[-1])
                    if not message.get("more_body") and size <= most_bytes:
                        return b"".join(pieces)
        except TimeoutError:
            raise Refusal(408, "SlowBody", f"The body did not arrive within {seconds:g} s.", _CLOSE) from None
        raise Refusal(413, "TooLarge", f"The body is above {format_size(most_bytes)}.", _CLOSE)

    @contextlib.contextmanager
    def until_disconnected(self) -> Iterator[None]:
        """After ``read``. If the client leaves, the block is cancelled and raises ``Disconnected``."""
        task, has_left = asyncio.current_task(), False
        assert task is not None

        async def watch() -> None:
            nonlocal has_left
            while (await self._receive())["type"] != "http.disconnect":
                pass
            has_left = True
            task.cancel()

        watcher = asyncio.create_task(watch())
        try:
            yield
        except asyncio.CancelledError:
            if has_left and not task.uncancel():
                raise Disconnected from None
            raise
        finally:
            watcher.cancel()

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
