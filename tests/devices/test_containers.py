"""``to`` and the containers that it looks inside.

With no GPU a real tensor still moves: one that claims to be on no device of Oakum's is copied to the CPU.
"""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping, MutableMapping, Sequence

import pytest

import oakum
from oakum.devices.containers import parts, rebuild

Pair = collections.namedtuple("Pair", ["array", "label"])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    array: object
    label: str = dataclasses.field(init=False, default="cat")


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Both a mapping and a dataclass, like a Hugging Face model's output."""

    array: object

    def __post_init__(self):
        self["array"] = self.array

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)

    def __reduce__(self):
        return type(self), (self.array,)


class Batch(collections.UserDict):
    def __init__(self, data, language):
        super().__init__(data)
        self.language = language


class ReadOnly(Mapping):
    def __init__(self, origin, **items):
        self.origin, self.store = origin, items

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Writable(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]


class Frames(Sequence):
    def __init__(self, *frames):
        self.frames = frames

    def __getitem__(self, index):
        return self.frames[index]

    def __len__(self):
        return len(self.frames)


@functools.cache
def away_type():
    import torch

    class Away(torch.Tensor):
        device = torch.device("meta")

        def cpu(self):
            return self.as_subclass(torch.Tensor).clone()

    return Away


def away():
    import torch

    return torch.arange(3).as_subclass(away_type())


CONTAINERS = {
    "list": lambda array: [array, "cat"],
    "tuple": lambda array: (array, "cat"),
    "named tuple": lambda array: Pair(array, "cat"),
    "deque": lambda array: collections.deque([array, "cat"], maxlen=2),
    "own sequence": lambda array: Frames(array, "cat"),
    "dict": lambda array: {"array": array, 1: "cat"},
    "defaultdict": lambda array: collections.defaultdict(list, array=array),
    "mapping proxy": lambda array: types.MappingProxyType({"array": array}),
    "batch": lambda array: Batch({"array": array}, "fr"),
    "own mapping": lambda array: ReadOnly("disk", array=array),
    "own mutable mapping": lambda array: Writable("disk", array=array),
    "frozen dataclass": Frozen,
    "model output": Output,
}


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_keeps_its_type_and_attributes_and_the_original_is_unchanged(wrap):
    import torch

    array = away()
    original = wrap(array)
    [moved] = oakum.to([original], "cpu")

    assert type(moved) is type(original)
    (_, first), *rest = parts(moved).items()
    assert (type(first), first.tolist()) == (torch.Tensor, [0, 1, 2])
    assert getattr(moved, "array", first) is first
    assert rest == list(parts(original).items())[1:]
    for attribute in ("maxlen", "default_factory", "language", "origin"):
        assert getattr(moved, attribute, None) == getattr(original, attribute, None)
    assert next(iter(parts(original).values())) is array


def test_pytorchs_own_result_tuples_keep_their_type():
    import torch

    result = torch.return_types.max((away(), away()))
    moved = oakum.to(result, "cpu")
    assert (type(moved), type(moved.values)) == (type(result), torch.Tensor)


def test_what_needs_no_moving_is_returned_as_it_is():
    import numpy as np
    import torch

    values = [np.ones(2), torch.ones(2), torch.nn.ReLU(), "text", b"bytes", range(10**12), None, Frozen, {1}]
    for value in [*values, values]:
        assert oakum.to(value, "cpu") is value


def test_an_array_that_appears_twice_is_moved_once():
    tied = away()
    moved = oakum.to({"input": tied, "output": [tied]}, "cpu")
    assert moved["input"] is moved["output"][0] is not tied


def test_a_container_that_contains_itself_is_refused_only_if_it_must_change():
    loop = [1]
    loop.append(loop)
    assert oakum.to(loop, "cpu") is loop
    loop.append(away())
    with pytest.raises(ValueError, match="list that contains itself"):
        oakum.to(loop, "cpu")


def test_a_container_that_cannot_be_rebuilt_says_so():
    class Lazy(ReadOnly):
        def __getitem__(self, key):
            return away()

    with pytest.raises(TypeError, match=r"Lazy cannot be rebuilt.*dict\(value\)"):
        oakum.to(Lazy("disk", array=None), "cpu")


def test_a_rebuilt_sequence_may_be_shorter():
    for original in ([1, 2, 3], (1, 2, 3), collections.deque([1, 2, 3]), collections.UserList([1, 2, 3])):
        assert rebuild(original, {0: 3}) == type(original)([3])
        assert len(original) == 3
