"""Lets a call run again on its arguments as they were, or finds that a failed attempt has spoiled them.

Every call pays for this before its first attempt, so only small things are copied. Of a large one it keeps
enough to notice a change.
"""

import io
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any

from oakum.frameworks import HOST_ARRAYS
from oakum.frameworks.torch import TORCH

_COPIED_BYTES = 16 << 10
_COPIED_ENTRIES = 4096
_SAMPLES = 32
_ENTERED = 8
_DEEPEST = 2

#: A value, what has been kept of it, and the function that puts that back or says that it cannot.
Saved = list[tuple[Any, Any, Callable[[Any, Any], bool]]]
_Saver = Callable[[Any, Saved, int], None]


def save(values: Iterable[object], saved: Saved, depth: int = 0) -> Saved:
    for value in values:
        try:
            saver = _savers[type(value)]
        except KeyError:
            saver = _learn(value)
        if saver is not None:
            saver(value, saved, depth)
    return saved


def restore(saved: Saved) -> str | None:
    """Returns the type of an argument that has changed for good, if there is one."""
    return next((type(value).__name__ for value, kept, put in saved if not put(value, kept)), None)


def _save_array(array: Any, saved: Saved, depth: int) -> None:
    if array.nbytes <= _COPIED_BYTES:
        saved.append((array, array.copy(), _put_array))
    else:
        saved.append((array, _sample(array), _has_sample))


def _put_array(array: Any, copy: Any) -> bool:
    if array.shape != copy.shape:
        return False
    if array.flags.writeable and array.tobytes() != copy.tobytes():
        array[...] = copy
    return True


def _sample(array: Any) -> bytes:
    # An odd step, so that the samples do not all lie in one column or channel.
    return array.flat[:: array.size // _SAMPLES | 1].tobytes()  # type: ignore[no-any-return]


def _has_sample(array: Any, sample: bytes) -> bool:
    return _sample(array) == sample


def _save_tensor(tensor: Any, saved: Saved, depth: int) -> None:
    if not tensor.is_inference():
        saved.append((tensor, tensor._version, _has_version))
    elif tensor.is_cpu and tensor.layout is TORCH.module.strided and not tensor.is_nested and tensor.dim():
        # Such a tensor does not count its changes.
        saved.append((tensor, _sample_tensor(tensor), lambda tensor, kept: _sample_tensor(tensor) == kept))


def _sample_tensor(tensor: Any) -> str:
    corner = tensor[tuple(slice(None, None, max(1, length // 2)) for length in tensor.shape)]
    return repr(corner.tolist())  # As text, since NaN does not equal itself.


def _has_version(tensor: Any, version: int) -> bool:
    return bool(tensor._version == version)


def _save_container(container: Any, saved: Saved, depth: int) -> None:
    if isinstance(container, tuple):
        pass
    elif len(container) <= _COPIED_ENTRIES:
        saved.append(
            (container, dict(container) if isinstance(container, dict) else list(container), _refill)
        )
    else:
        saved.append((container, len(container), lambda container, length: len(container) == length))
    if depth < _DEEPEST and not isinstance(container, bytearray):
        entries = container.values() if isinstance(container, dict) else container
        save(list(itertools.islice(entries, _ENTERED)), saved, depth + 1)


def _refill(container: Any, entries: Any) -> bool:
    flat = (
        itertools.chain(*each.items()) if isinstance(each, dict) else each for each in (container, entries)
    )
    if len(container) != len(entries) or not all(map(operator.is_, *flat)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(entries)
    return True


def _save_file(file: Any, saved: Saved, depth: int) -> None:
    try:
        if not file.writable() or isinstance(file, io.BytesIO | io.StringIO | io.BufferedRandom):
            saved.append((file, file.tell() if file.seekable() else None, _seek))
    except (OSError, ValueError):  # It is closed, or in the middle of being iterated over.
        return


def _seek(file: Any, position: int | None) -> bool:
    if position is None or file.closed:
        return False
    file.seek(position)
    return True


def _save_iterator(iterator: Any, saved: Saved, depth: int) -> None:
    saved.append((iterator, _progress(iterator), lambda iterator, kept: _progress(iterator) == kept != -1))


def _progress(iterator: Any) -> int:
    """Something that changes when an item is taken, or -1 if there is no telling."""
    if isinstance(iterator, GeneratorType):
        return -1 if iterator.gi_suspended or iterator.gi_frame is None else 0
    return operator.length_hint(iterator, -1)


_savers: dict[type, _Saver | None] = {}
_MOST_TYPES = 1024


def _learn(value: object) -> _Saver | None:
    saver: _Saver | None = None
    if HOST_ARRAYS.loaded() and HOST_ARRAYS.owns(value):
        saver = _save_array
    elif TORCH.loaded() and TORCH.owns(value):
        saver = _save_tensor
    elif type(value).__module__ in ("builtins", "collections") and isinstance(value, _CONTAINERS):
        saver = _save_container
    elif isinstance(value, io.IOBase):
        saver = _save_file
    elif isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
        saver = _save_iterator
    if len(_savers) >= _MOST_TYPES:  # Classes that are made on the fly must not pile up.
        _savers.clear()
    _savers[type(value)] = saver
    return saver


_CONTAINERS = (list, tuple, dict, set, deque, bytearray)
