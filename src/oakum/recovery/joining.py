"""Joins the results of a batch's pieces into what one call would have returned, or says why it cannot."""

from collections.abc import Sequence
from typing import Any

from oakum.devices.containers import parts, rebuild
from oakum.frameworks import Adapter, adapter_for
from oakum.recovery.batches import is_record


def join(name: str, results: Sequence[Any], sizes: Sequence[int]) -> Any:
    """``results[i]`` is what the function ``name`` returned for a piece of ``sizes[i]`` items."""
    return _Join(name, list(sizes)).visit(results, "result")


class _Join:
    def __init__(self, name: str, sizes: list[int]) -> None:
        self._name, self._sizes = name, sizes

    def visit(self, values: Sequence[Any], label: str) -> Any:
        first = values[0]
        if odd := [type(value) for value in values if type(value) is not type(first)]:
            raise TypeError(self._refusal(f"{label} is {type(first).__name__} and also {odd[0].__name__}"))
        if first is None:
            return None
        if adapter := adapter_for(first):
            return self._arrays(values, label, adapter)
        if isinstance(first, str) and label != "result" and len(set(values)) == 1:
            return first
        if parts(first) is None:
            raise TypeError(self._refusal(f"{label} is one {type(first).__name__} for the whole piece"))
        if is_record(first) or self._holds_columns(values, label):
            return self._columns(values, label)
        return rebuild(first, dict(enumerate(item for value in values for item in value)))

    def _arrays(self, arrays: Sequence[Any], label: str, adapter: Adapter) -> Any:
        # A mean or a sum over the batch would concatenate without complaint, into a wrong answer.
        for array, size in zip(arrays, self._sizes, strict=True):
            shape = tuple(array.shape)
            if shape[:1] != (size,):
                raise ValueError(self._refusal(f"{label} has shape {shape} for a piece of {size} items"))
            if shape[1:] != tuple(arrays[0].shape[1:]):
                raise ValueError(
                    self._refusal(f"{label} has shape {tuple(arrays[0].shape)} and also {shape}")
                )
        return adapter.join(arrays)

    def _holds_columns(self, values: Sequence[Any], label: str) -> bool:
        """Whether these sequences are like ``(logits, labels)``, rather than one entry for each item."""
        lengths = [len(value) for value in values]
        is_tuple = isinstance(values[0], tuple)
        if len(set(lengths)) > 1 or not lengths[0]:
            return False
        if not is_tuple:
            return self._holds_outputs(values, label)
        if lengths != self._sizes:
            return True
        mixed = len({type(entry) for entry in values[0] if entry is not None}) > 1
        if mixed and any(_has_rows(entry, self._sizes[0], or_list=False) for entry in values[0]):
            return True
        return all(
            _has_rows(entry, size, or_list=True)
            for value, size in zip(values, self._sizes, strict=True)
            for entry in value
        )

    def _holds_outputs(self, lists: Sequence[Any], label: str) -> bool:
        """For lists of one length, as from ONNX Runtime. An output's shape follows the piece's size."""
        count = len(lists[0])
        columns = ([each[at] for each in lists] for at in range(count))
        if set(self._sizes) != {count}:
            return any(all(map(_has_axis, column, self._sizes)) for column in columns)
        if any(all(_has_rows(entry, count, or_list=False) for entry in column) for column in columns):
            reason = f"{label} could hold one array for each item, or one for each output of the model"
            raise ValueError(self._refusal(reason))
        return False

    def _columns(self, values: Sequence[Any], label: str) -> Any:
        records = [parts(value) or {} for value in values]
        for record in records:
            if record.keys() != records[0].keys():
                raise ValueError(self._refusal(f"{label} holds {list(records[0])} and also {list(record)}"))
        joined = {
            key: self.visit([record[key] for record in records], f"{label}[{key!r}]") for key in records[0]
        }
        whole = rebuild(values[0], joined)
        if isinstance(getattr(values[0], "_encodings", None), list):
            whole._encodings = [encoding for value in values for encoding in value._encodings]
        return whole

    def _refusal(self, reason: str) -> str:
        return (
            f"{self._name} ran in {len(self._sizes)} pieces whose results cannot be joined: {reason}. "
            "Return a list with one entry for each item, an array with one row for each, or a tuple or "
            "mapping of those."
        )


def looks_like_outputs(result: Any, size: int) -> bool:
    """Whether some list in one piece's result holds an array with an axis as long as the piece."""
    if isinstance(result, list):
        return any(_has_axis(entry, size) for entry in result)
    is_nested = is_record(result) or isinstance(result, tuple)
    return is_nested and any(looks_like_outputs(each, size) for each in (parts(result) or {}).values())


def _has_axis(entry: Any, size: int) -> bool:
    return adapter_for(entry) is not None and size in entry.shape


def _has_rows(entry: Any, size: int, *, or_list: bool) -> bool:
    if adapter_for(entry):
        return tuple(entry.shape[:1]) == (size,)
    if not or_list:
        return False
    if is_record(entry) or isinstance(entry, tuple):
        return all(_has_rows(child, size, or_list=True) for child in (parts(entry) or {}).values())
    return entry is None or (isinstance(entry, list) and len(entry) == size)
