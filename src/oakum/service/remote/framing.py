"""The frames on a service's socket: a header, then a JSON object that has a ``kind``."""

import json
import struct
import zlib
from typing import Any

#: Raise it with any change to these frames, or to what callers exchange with the supervisor and workers.
PROTOCOL = 1
LARGEST = 1 << 20

MAGIC = b"OAKM"
#: The magic and the protocol, which every version must keep in this place; the body's length and CRC-32.
HEADER = struct.Struct("<4sHII")

Message = dict[str, Any]


class BadFrame(Exception):
    """Its text is a clause about the sender. Nothing after a bad frame can be trusted."""


class WrongProtocol(BadFrame):
    def __init__(self, theirs: int) -> None:
        super().__init__(
            f"it speaks protocol {theirs}, and this process speaks {PROTOCOL}; "
            "install the same version of Oakum for both"
        )


def encode(kind: str, **fields: object) -> bytes:
    body = json.dumps({"kind": kind, **fields}).encode()
    if len(body) > LARGEST:
        raise ValueError(f"A {kind} frame of {len(body)} bytes is above the limit of {LARGEST}.")
    return HEADER.pack(MAGIC, PROTOCOL, len(body), zlib.crc32(body)) + body


class Parser:
    """A bad header is refused as soon as it has come, so a length costs no memory until it is believed."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> None:
        self._pending += data

    def next(self) -> Message | None:
        """The next message, or None until all of it has been fed."""
        pending = self._pending
        if not MAGIC.startswith(pending[: len(MAGIC)]):
            raise BadFrame("it does not speak Oakum's protocol")
        if len(pending) < HEADER.size:
            return None
        _, protocol, length, checksum = HEADER.unpack_from(pending)
        if protocol != PROTOCOL:
            raise WrongProtocol(protocol)
        if length > LARGEST:
            raise BadFrame(f"it began a frame of {length} bytes, and the limit is {LARGEST}")
        end = HEADER.size + length
        if len(pending) < end:
            return None
        message = _decode(bytes(pending[HEADER.size : end]), checksum)
        del pending[:end]
        return message

    def end(self) -> None:
        """For when the sender has hung up, and ``next`` has given None."""
        if self._pending:
            raise BadFrame("it hung up in the middle of a frame")


def _decode(body: bytes, checksum: int) -> Message:
    try:
        message = json.loads(body.decode()) if zlib.crc32(body) == checksum else None
    except (ValueError, RecursionError):
        message = None
    if not (isinstance(message, dict) and isinstance(message.get("kind"), str)):
        raise BadFrame("it sent a garbled frame")
    return message
