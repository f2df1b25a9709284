"""``/call``: a body as arguments, and a result as a body."""

import codecs
import math
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
import numpy
import orjson
import python_multipart  # noqa: F401 - Starlette would miss it only at the first form.
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from oakum.core.errors import BadRequest
from oakum.http.errors import JSON, Refusal
from oakum.recovery.batches import Arguments

FORM = "multipart/form-data"
DEEPEST = 64
MOST_FIELDS = 1000


async def read_arguments(body: bytes, content_type: str) -> Arguments:
    kind = content_type.partition(";")[0].strip().lower()
    if kind == FORM:
        return (), await _read_form(body, content_type)
    is_json = kind == JSON or kind.endswith("+json")
    if not body and (is_json or not kind):
        return (), {}
    if not is_json:
        return (body,), {}
    value = read_json(body)
    return ((), value) if type(value) is dict else (tuple(value) if type(value) is list else (value,), {})


def read_json(body: bytes) -> Any:
    too_deep = f"The body is nested more than {DEEPEST} deep."
    try:
        value = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise BadRequest(too_deep) from None
    except ValueError as error:
        raise BadRequest(
            f"The body is not JSON in UTF-8: {str(error).removeprefix('JSON is malformed: '):.200}."
        ) from None
    level = [value] if body.count(b"[") + body.count(b"{") > DEEPEST else []
    for _ in range(DEEPEST):
        if not level:
            break
        members = (each.values() if type(each) is dict else each for each in level if type(each) in _NESTED)
        level = [
            each
            for some in members
            if not _NESTED.isdisjoint(map(type, some))
            for each in some
            if type(each) in _NESTED
        ]
    if level:
        raise BadRequest(too_deep)
    return value


def write_result(result: Any) -> tuple[bytes, str]:
    return (result, "application/octet-stream") if type(result) is bytes else (write_json(result), JSON)


def write_json(value: Any) -> bytes:
    try:
        body = _encode(value)
    except (TypeError, UnicodeEncodeError) as error:
        raise TypeError(f"The result cannot be written as JSON: {error}.") from None
    # The encoders write null for NaN and infinity.
    if (type(value) is numpy.ndarray or b"null" in body) and not _is_finite(value):
        text = "The result holds NaN or infinity, which JSON lacks. Binary tensors on /v2 can carry them."
        raise Refusal(500, "NotFinite", text)
    return body


def _write_array(array: Any) -> Any:
    """orjson gives a float32 only the digits that it has, and makes no Python object of it."""
    is_direct = array.ndim and array.flags.c_contiguous and array.dtype == numpy.float32
    return (
        msgspec.Raw(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)) if is_direct else array.tolist()
    )


_NESTED = frozenset({list, dict})
_encode = msgspec.json.Encoder(enc_hook=_write_array).encode


def _is_finite(value: Any) -> bool:
    if type(value) in _NESTED:
        return all(map(_is_finite, value.values() if type(value) is dict else value))
    if type(value) is numpy.ndarray:
        return bool(numpy.isfinite(value).all())
    return type(value) is not float or math.isfinite(value)


async def _read_form(body: bytes, content_type: str) -> dict[str, Any]:
    """A name that comes more than once gives a list."""

    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    limits = {"max_files": MOST_FIELDS, "max_fields": MOST_FIELDS, "max_part_size": len(body)}
    parser = _Parser(Headers({"content-type": content_type}), whole(), **limits)
    parser.spool_max_size = len(body) + 1  # It is in memory already.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise BadRequest(
            f"The body is not a multipart form: {getattr(error, 'message', error)!s:.200}"
        ) from None
    try:
        if not parser.has_ended:
            raise BadRequest("The form is cut short.")
        values: dict[str, list[Any]] = {}
        for name, value in form.multi_items():
            values.setdefault(name, []).append(value if isinstance(value, str) else await value.read())
        return {name: each[0] if len(each) == 1 else each for name, each in values.items()}
    finally:
        await form.close()


class _Parser(MultiPartParser):
    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True
