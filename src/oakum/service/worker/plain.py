"""For a client that knows none of the model's classes, as over HTTP. It sends and gets only plain data.

That is None, booleans, numbers, text, bytes, NumPy arrays, lists and dicts.
"""

import collections.abc
import dataclasses
import enum
import functools
import inspect
import os
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from oakum.core.errors import BadRequest
from oakum.frameworks import adapter_for
from oakum.frameworks.numpy import NUMPY
from oakum.frameworks.sending import Row, to_numpy
from oakum.recovery.batches import Arguments
from oakum.service.conversion import array_adapter, convert, members_of, parameters_of, resolved, signature_of

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_BASES: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (str, lambda text: "".join(text)),
    (int, int),
    (float, float),
    (bytes | bytearray | memoryview, bytes),
    (os.PathLike, os.fsdecode),
)
_ITERATORS = {
    getattr(collections.abc, name) for name in ("Iterator", "Generator", "AsyncIterator", "AsyncGenerator")
}
_EMPTY = inspect.Parameter.empty


class Interface:
    """One request's parameters. For a batched function those are the entries of its lists."""

    def __init__(self, function: Callable[..., Any], *, is_batched: bool) -> None:
        self._function, self._is_batched = function, is_batched
        self._find_parameters = functools.lru_cache(256)(self._bind)

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        found = parameters_of(self._function)
        if not self._is_batched:
            return found
        return {name: each.replace(annotation=_entry_of(each.annotation)) for name, each in found.items()}

    def fit(self, arguments: Arguments, is_form: bool) -> Arguments:
        """Raises ``BadRequest``."""
        args, kwargs = arguments
        values = [*args, *kwargs.values()]
        for at, name, kind in self._find_parameters(len(args), *kwargs):
            if values[at] is None and self.parameters[name].default is None:
                continue
            try:
                values[at] = convert(values[at], kind, is_text=is_form)
            except ValueError as error:
                raise BadRequest(
                    f"The argument {name} does not fit: {str(error).rstrip('.'):.500}."
                ) from None
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def describe(self) -> dict[str, Any]:
        """Its docstring, and JSON schemas for its keyword arguments and its result."""
        named = [
            each
            for each in self.parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        result = result_of(self._function)
        result = _entry_of(result) if self._is_batched or typing.get_origin(result) in _ITERATORS else result
        definitions: dict[str, Any] = {}
        arguments = {
            "type": "object",
            "properties": {each.name: _schema(each.annotation, definitions) for each in named},
            "required": [each.name for each in named if each.default is _EMPTY],
        }
        own = self._function if inspect.isroutine(self._function) else type(self._function).__call__
        text = inspect.cleandoc(own.__doc__ or self._function.__doc__ or "")
        return {
            "text": text,
            "arguments": arguments,
            "result": _schema(result, definitions),
            "definitions": definitions,
        }

    def _bind(self, count: int, *names: str) -> list[tuple[int, str, Any]]:
        """The place, name and annotation of each argument that has one."""
        if self._is_batched and not (count or names):
            raise BadRequest("The request has no arguments.")
        if (signature := signature_of(self._function)) is None:
            return []
        try:
            if inspect.ismethod(self._function) and (whole := signature_of(self._function.__func__)):
                # A keyword may be named as `self` is.
                whole.bind(None, *range(count), **dict.fromkeys(names))
            bound = signature.bind(*range(count), **{name: at for at, name in enumerate(names, count)})
        except TypeError as error:
            taken = ", ".join(signature.parameters) or "none"
            raise BadRequest(
                f"The arguments do not fit: {error!s:.200}. The parameters are: {taken}."
            ) from None
        return [
            (at, name, self.parameters[name].annotation)
            for name, places in bound.arguments.items()
            for at in (
                places.values() if type(places) is dict else places if type(places) is tuple else [places]
            )
            if self.parameters[name].annotation is not _EMPTY
        ]


def result_of(function: Any) -> Any:
    return resolved(getattr(signature_of(function), "return_annotation", _EMPTY), function)


def promises_items(function: Any) -> bool:
    """Whether its annotation says that it returns an iterator."""
    return (typing.get_origin(result := result_of(function)) or result) in _ITERATORS


def flatten(value: Any) -> Any:
    """Raises ``TypeError`` for what has no plain form."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is Row:
        return value.for_numpy()
    if isinstance(value, list | tuple | set | frozenset):
        return list(value if _SCALARS.issuperset(map(type, value)) else map(flatten, value))
    if isinstance(value, Mapping):
        return {_key(key): flatten(each) for key, each in value.items()}
    if adapter_for(value) or (NUMPY.loaded() and isinstance(value, NUMPY.module.generic)):
        array = to_numpy(value)
        is_plain = type(array) is NUMPY.module.ndarray and array.dtype.kind in "biuf"
        return (
            array
            if is_plain
            else flatten((array.astype(str) if array.dtype.kind in "Mm" else array).tolist())
        )
    if isinstance(value, enum.Enum):
        return flatten(value.value)
    for base, strip in _BASES:
        if isinstance(value, base):
            return strip(value)
    if isinstance(value, msgspec.Struct):
        return flatten(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: flatten(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(kind, "model_dump"):
        return flatten(value.model_dump(by_alias=True))
    return msgspec.to_builtins(value, enc_hook=_refuse)


def tensors_of(named: Mapping[str, Any]) -> dict[str, Any]:
    """For a model's metadata: the dtype and the shape of each value that could be a tensor."""
    numpy, found = NUMPY.load(), {}
    for name, value in named.items():
        try:
            array = numpy.asarray(flatten(value))
        except (TypeError, ValueError):
            continue
        if array.dtype.kind in "biufSU":
            found[str(name)] = [array.dtype.str, list(array.shape or (1,))]
    return found


def _key(key: Any) -> Any:
    key = key.item() if NUMPY.loaded() and isinstance(key, NUMPY.module.generic) else flatten(key)
    return msgspec.json.encode(key).decode() if key is None or type(key) is bool else key


def _refuse(value: Any) -> Any:
    raise TypeError(
        f"A {type(value).__name__} cannot be sent over HTTP. Return numbers, text, bytes, arrays, "
        "dataclasses, and lists or dicts of them."
    )


def _entry_of(kind: Any) -> Any:
    lists = [each for each in members_of(kind) or (kind,) if each is not type(None)]
    entries = typing.get_args(lists[0]) if len(lists) == 1 and not array_adapter(lists[0]) else ()
    is_sequence = len(entries) == 1 or (entries and typing.get_origin(lists[0]) in _ITERATORS)
    return entries[0] if is_sequence else lists[0] if array_adapter(lists[0]) else _EMPTY


def _schema(kind: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    place = "#/components/schemas/"

    def of_other(kind: Any) -> dict[str, Any]:
        if hasattr(kind, "model_json_schema"):
            schema: dict[str, Any] = kind.model_json_schema(ref_template=place + "{model}")
            definitions.update(schema.pop("$defs", {}))
            return schema
        return {"type": "array"} if array_adapter(kind) else {"title": getattr(kind, "__name__", "")}

    if kind is _EMPTY or array_adapter(kind):
        return {} if kind is _EMPTY else of_other(kind)
    try:
        [schema], more = msgspec.json.schema_components(
            [kind], schema_hook=of_other, ref_template=place + "{name}"
        )
    except (TypeError, NameError):
        return (
            {"anyOf": [_schema(each, definitions) for each in members_of(kind)]} if members_of(kind) else {}
        )
    definitions.update(more)
    return schema
