"""Makes text, JSON's values and arrays into what an annotation asks for."""

import contextlib
import inspect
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
    """One that is text, and names what cannot be found from its module, counts as absent."""
    if isinstance(annotation, str):
        body = inspect.unwrap(getattr(function, "func", function))
        home = getattr(body, "__globals__", None) or vars(sys.modules.get(body.__module__, types))
        try:
            return eval(annotation, dict(home))
        except Exception:
            return inspect.Parameter.empty
    return annotation


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    found = getattr(signature_of(function), "parameters", {})
    return {
        name: each.replace(annotation=resolved(each.annotation, function)) for name, each in found.items()
    }


def convert(value: Any, kind: Any) -> Any:
    """Raises ``ValueError``, with a sentence that is fit for whoever sent the value."""
    if kind is inspect.Parameter.empty or kind is Any or type(value) is kind:
        return value
    first: Exception | None = None
    for candidate in _readings(value):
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


def _convert(value: Any, kind: Any) -> Any:
    if adapter := array_adapter(kind):
        return _array(value, kind, adapter)
    return msgspec.convert(value, kind, strict=False, dec_hook=_make)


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
    if isinstance(value, str) and issubclass(base, os.PathLike):
        return base(os.path.expanduser(value))
    raise ValueError(f"A {base.__name__} cannot be made from {type(value).__name__}")


def _array(value: Any, kind: Any, adapter: Adapter) -> Any:
    numpy = NUMPY.load()
    array = numpy.asarray(value)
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


def cast(array: Any, dtype: Any) -> Any:
    """Only a float's last digits may be lost."""
    numpy = NUMPY.module
    with numpy.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    is_same = numpy.isfinite(result) == numpy.isfinite(array) if dtype.kind == "f" else result == array
    if not numpy.all(is_same):
        raise ValueError(f"Some values do not fit {dtype}")
    return result
