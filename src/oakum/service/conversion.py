"""Makes text, JSON's values and arrays into what an annotation asks for."""

import contextlib
import dataclasses
import inspect
import itertools
import os
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from oakum.frameworks.adapter import Adapter
from oakum.frameworks.numpy import NUMPY
from oakum.frameworks.torch import TORCH

_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
    "none": None,
    "null": None,
}


def signature_of(function: Any) -> inspect.Signature | None:
    """A model's ``__call__`` often takes anything, and hands it to ``forward``."""
    try:
        signature = inspect.signature(function)
        if list(signature.parameters) == ["args", "kwargs"] and hasattr(function, "forward"):
            return inspect.signature(function.forward)
    except ValueError:  # A native function may have none.
        return None
    return signature


def resolved(annotation: Any, function: Any) -> Any:
    """With any text in it looked up. One that names what its module lacks counts as absent."""
    if annotation is inspect.Parameter.empty:
        return annotation
    try:
        body = inspect.unwrap(getattr(function, "func", function))
        home = getattr(body, "__globals__", None) or vars(sys.modules.get(body.__module__, types))
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, dict(home), include_extras=True)["it"]
    except Exception:
        return inspect.Parameter.empty


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    found = getattr(signature_of(function), "parameters", {})
    return {
        name: each.replace(annotation=resolved(each.annotation, function)) for name, each in found.items()
    }


def convert(value: Any, kind: Any, *, is_text: bool) -> Any:
    """Raises ``ValueError``, with a sentence that is fit for whoever sent the value.

    ``is_text`` says that it was typed, as a flag or in a form, where JSON would give bytes in base64.
    """
    if kind is inspect.Parameter.empty or kind is Any or type(value) is kind:
        return value
    first: Exception | None = None
    is_raw = is_text and _holds_bytes(kind) and str not in members_of(kind)
    for candidate in itertools.chain(_encoded(value) if is_raw else (), _readings(value)):
        for member in (kind, *members_of(kind)):
            try:
                return _convert(candidate, member)
            except (ValueError, TypeError, OverflowError) as error:
                first = first or error
    raise ValueError(str(first))


def members_of(kind: Any) -> tuple[Any, ...]:
    """Of a union. msgspec takes only those whose members look different in JSON."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else ()


def array_adapter(kind: Any) -> Adapter | None:
    base = typing.get_origin(getattr(kind, "__value__", kind)) or kind
    base = typing.get_origin(getattr(base, "__value__", base)) or base
    if NUMPY.loaded() and base is NUMPY.module.ndarray:
        return NUMPY
    return TORCH if TORCH.loaded() and base is TORCH.module.Tensor else None


def _readings(value: Any) -> typing.Iterator[Any]:
    """A flag, a form's field and a file may each hold text, a word or JSON. A tensor may hold one value."""
    yield (sent := value)
    if NUMPY.loaded() and NUMPY.owns(value):
        yield value.tolist()
        with contextlib.suppress(UnicodeDecodeError, AttributeError):
            yield (
                NUMPY.module.vectorize(bytes.decode, [object])(value).tolist()
                if value.dtype.hasobject
                else value
            )
        if value.size != 1:
            return
        yield (value := value.item())
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            yield (value := value.decode("utf-8-sig"))
    if isinstance(value, str):
        yield _WORDS.get(value.strip().lower(), value.strip())
        with contextlib.suppress(ValueError, RecursionError):
            yield msgspec.json.decode(value)
    if isinstance(sent, str | bytes):  # A field that could have come several times.
        yield from ([sent], [value])


def _holds_bytes(kind: Any) -> bool:
    return kind in (bytes, bytearray) or any(map(_holds_bytes, typing.get_args(kind)))


def _encoded(value: Any) -> typing.Iterator[Any]:
    parts = [
        each.encode() if isinstance(each, str) else each
        for each in (value if type(value) is list else [value])
    ]
    yield from (parts,) if type(value) is list else (parts[0], parts)


def _convert(value: Any, kind: Any) -> Any:
    if adapter := array_adapter(kind):
        return _array(value, kind, adapter)
    result = msgspec.convert(value, kind, strict=False, dec_hook=_make)
    _refuse_unknown_fields(value, result)
    return result


def _refuse_unknown_fields(value: Any, result: Any) -> None:
    """msgspec drops them from a dataclass, so a misspelt one would get its default."""
    pairs: Any = ()
    if dataclasses.is_dataclass(result) and type(value) is dict:
        if unknown := value.keys() - {field.name for field in dataclasses.fields(result)}:
            raise ValueError(f"{type(result).__name__} has no field {min(unknown)!r}")
        pairs = ((each, getattr(result, name, None)) for name, each in value.items())
    elif type(value) is dict and type(result) is dict:
        pairs = zip(value.values(), result.values(), strict=False)
    elif (
        type(value) is list
        and type(result) in (list, tuple)
        and not {list, dict}.isdisjoint(map(type, value))
    ):
        pairs = zip(value, result, strict=False)
    for pair in pairs:
        _refuse_unknown_fields(*pair)


def _make(kind: Any, value: Any) -> Any:
    if adapter := array_adapter(kind):
        return _array(value, kind, adapter)
    if hasattr(kind, "model_validate"):  # Pydantic's own message quotes the value, and links to its site.
        try:
            return kind.model_validate(value)
        except ValueError as error:
            found = error.errors()  # type: ignore[attr-defined]
            raise ValueError(
                "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in found)
            ) from None
    base = typing.get_origin(kind) or kind
    if isinstance(value, base):
        return value
    if NUMPY.loaded() and issubclass(base, NUMPY.module.number | NUMPY.module.bool_):
        return cast(
            NUMPY.module.asarray(msgspec.convert(value, int | float | bool, strict=False)),
            NUMPY.module.dtype(base),
        )[()]
    if isinstance(value, str) and issubclass(base, os.PathLike):
        return base(value)
    raise ValueError(f"A {base.__name__} cannot be made from {type(value).__name__}")


def _array(value: Any, kind: Any, adapter: Adapter) -> Any:
    numpy = NUMPY.load()
    array = as_array(value)
    is_from_json = array is not value
    if array.dtype.kind not in "biuf" and (is_from_json or adapter is TORCH):
        raise ValueError("Expected an array of numbers")
    if adapter is TORCH:
        tensor = TORCH.module.from_numpy(array)
        return (
            tensor.to(TORCH.module.get_default_dtype())
            if is_from_json and array.dtype.kind == "f"
            else tensor
        )
    wanted = [each for hint in typing.get_args(kind) for each in (hint, *typing.get_args(hint))]
    for dtype in wanted:
        if isinstance(dtype, type) and issubclass(dtype, numpy.generic):
            with contextlib.suppress(TypeError):  # An abstract one, such as numpy.floating.
                return cast(array, numpy.dtype(dtype))
    return array


def as_array(value: Any) -> Any:
    """NumPy alone would make floats of whole numbers on both sides of 2**63."""
    numpy = NUMPY.load()
    array = numpy.asarray(value)
    is_doubtful = array is not value and array.dtype.kind == "f" and array.size and array.max() >= 2**63
    if is_doubtful and all(type(each) is int for each in numpy.array(value, object).flat):
        if array.min() < 0:
            raise ValueError("No dtype can hold those whole numbers")
        return numpy.array(value, "uint64")
    return array


def cast(array: Any, dtype: Any) -> Any:
    """Only a float's last digits may be lost."""
    numpy = NUMPY.module
    with numpy.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    is_same = numpy.isfinite(result) == numpy.isfinite(array) if dtype.kind == "f" else result == array
    if not numpy.all(is_same):
        raise ValueError(f"Some values do not fit {dtype}")
    return result
