"""Batches: cutting them, joining their results, and remembering what fitted."""

import collections
import dataclasses

import numpy as np
import pytest

import oakum
from oakum.recovery.batches import Splitter
from oakum.recovery.joining import join
from oakum.recovery.sizing import Fit, fit_key
from oakum.testing import hog
from recovery.common import MIB, cuda_out_of_memory, raises, record_events
from support import isolated

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: object
    note: object


def plain(value):
    """With arrays as lists and types spelled out, so that == compares everything."""
    if isinstance(value, np.ndarray):
        return "array", value.tolist()
    if isinstance(value, Record):
        return Record, plain(vars(value))
    if isinstance(value, collections.abc.Mapping):
        return type(value), {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [plain(child) for child in value]
    return value


ROWS = np.arange(12).reshape(6, 2)
BATCHES = {
    "list": list("abcdef"),
    "tuple": tuple(range(6)),
    "deque": collections.deque(range(6)),
    "array": ROWS,
    "list of arrays": list(ROWS),
    "mapping": {"ids": ROWS, "names": list("abcdef"), "mask": None, "language": "en"},
    "nested": collections.UserDict(inner=collections.OrderedDict(ids=ROWS)),
    "named tuple": Pair(ROWS, list(range(6))),
    "dataclass": Record(ROWS, None),
}


@pytest.mark.parametrize("sizes", [(2, 2, 1, 1), (3, 3), (4, 2), (1,) * 6])
@pytest.mark.parametrize("kind", BATCHES)
def test_the_pieces_of_a_batch_join_into_the_same_batch(kind, sizes):
    batch = Splitter(lambda batch: None, "f", ("batch",)).find((BATCHES[kind],), {})
    stops = np.cumsum(sizes).tolist()
    pieces = [batch.piece(stop - size, stop)[0][0] for stop, size in zip(stops, sizes, strict=True)]
    assert batch.length == 6
    assert plain(join("f", pieces, sizes)) == plain(BATCHES[kind])


@pytest.mark.parametrize("sizes", [(2, 2, 2), (3, 3), (4, 2)])
@pytest.mark.parametrize(
    "function",
    [
        lambda rows: (rows * 2, rows.sum(1)),
        lambda rows: (rows, rows.tolist(), None),
        lambda rows: {"layers": (rows, rows + 1), "loss": None},
        lambda rows: [row for row in rows.tolist() if row[0] > 4],
        lambda rows: None,
    ],
)
def test_joined_results_equal_the_whole_batchs(function, sizes):
    pieces = np.split(ROWS, np.cumsum(sizes)[:-1])
    assert plain(join("f", [function(piece) for piece in pieces], sizes)) == plain(function(ROWS))


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        ([3, 3], "one int"),
        (["ab", "ab"], "one str"),
        ([np.zeros(5), np.zeros(5)], r"shape \(5,\) for a piece of 3"),
        ([np.zeros((3, 1)), np.zeros((3, 2))], r"\(3, 1\) and also \(3, 2\)"),
        ([{"loss": np.array(1.0)}] * 2, r"result\['loss'\] has shape \(\)"),
        ([{"a": [1]}, {"b": [1]}], "holds"),
        ([(np.zeros(3), 0.5, 0.5)] * 2, r"result\[1\] is one float"),
        ([[1], None], "list and also NoneType"),
    ],
)
def test_results_that_cannot_be_joined_are_refused_with_the_reason(results, reason):
    with pytest.raises((TypeError, ValueError), match=f"cannot be joined: .*{reason}"):
        join("f", results, [3, 3])


def test_batches_are_found_however_they_are_passed():
    def function(scale, first, /, *more, mask=None, **columns): ...

    splitter = Splitter(function, "f", ("first", "more", "mask", "columns"))
    batch = splitter.find(([0], [1, 2], range(2)), {"mask": None, "ids": [5, 6], "beams": 4})
    assert batch.piece(1, 2) == (([0], [2], range(1, 2)), {"mask": None, "ids": [6], "beams": 4})


@isolated
def test_a_bad_batch_is_refused_before_anything_runs():
    work = oakum.guard(lambda images, labels: 1 / 0, split=("images", "labels"))
    with raises(ValueError, "equal length", "images has 3", "labels['y'] has 2"):
        work([1, 2, 3], labels={"y": [1, 2]})
    for bad in (iter([1]), "text", 7, {1, 2}):
        with raises(TypeError, "splits images", type(bad).__name__):
            work(bad, [1])


@pytest.mark.parametrize("kind", BATCHES)
def test_a_glance_passes_no_batch_that_is_longer_than_what_fitted(kind):
    splitter, arguments = Splitter(lambda batch: None, "f", ("batch",)), ((BATCHES[kind],), {})
    key = fit_key(oakum.cpu(), splitter.find(*arguments).width)
    plain_enough = kind in ("list", "tuple", "array", "list of arrays")
    assert splitter.goes_whole(*arguments, {}, oakum.cpu()) == plain_enough
    assert splitter.goes_whole(*arguments, {key: Fit(6, 0)}, oakum.cpu()) == plain_enough
    assert not splitter.goes_whole(*arguments, {key: Fit(5, 0)}, oakum.cpu())


@isolated
def test_later_calls_check_and_split_their_batches_as_the_first_does():
    @oakum.guard(split=("columns", "mask"))
    def work(columns, *, mask=None):
        if len(columns["x"]) > 2:
            raise cuda_out_of_memory()
        return columns["x"]

    work({"x": ROWS[:2], "y": [1, 2]}, mask=ROWS[:2])
    with raises(ValueError, "equal length"):
        work({"x": ROWS[:2], "y": [1]})
    with raises(ValueError, "equal length"):
        work(mask=ROWS, columns={"x": ROWS[:2]})
    with raises(TypeError, "splits mask"):
        work({"x": ROWS[:2]}, mask=np.array(1))
    for _ in range(2):
        assert work({"x": ROWS}).tolist() == ROWS.tolist()
        assert work.stats().splits == 2


def limited(most):
    """A guarded function, and the sizes that it has been given. ``most[0]`` elements fit."""
    sizes = []

    @oakum.guard(split="rows")
    def double(rows):
        sizes.append(len(rows))
        if rows.size > most[0]:
            raise cuda_out_of_memory()
        return rows * 2

    def run(rows):
        sizes.clear()
        assert (double(rows) == rows * 2).all()
        return list(sizes)

    return run


@isolated
def test_the_size_that_fitted_is_remembered_and_probed_less_and_less_often():
    run, rows = limited([10]), np.arange(64)
    assert run(np.arange(0)) == [0]
    assert run(rows) == [64, 64, 32, 16] + [8] * 8
    later = [run(rows) for _ in range(100)]
    assert later[0] == [8] * 8
    assert [at for at, sizes in enumerate(later) if sizes != [8] * 8] == [8, 25, 58, 91]
    assert later[8] == [16] + [8] * 8


@isolated
def test_the_size_grows_back_to_the_whole_batch():
    most = [10]
    run, rows = limited(most), np.arange(64)
    run(rows)
    most[0] = 64
    assert [run(rows) for _ in range(12)][-4:] == [[16, 32, 16], [64], [64], [64]]


@isolated
def test_long_items_do_not_shrink_batches_of_short_ones():
    run = limited([1000])
    assert run(np.zeros((64, 500)))[-1] == 2
    assert run(np.zeros((64, 10))) == [64]


@isolated
def test_the_size_grows_at_once_when_memory_comes_free():
    sizes = []

    @oakum.guard(split="items")
    def work(items):
        oakum.allocate(len(items) * 2 * MIB)
        sizes.append(len(items))
        return items

    items = list(range(100))
    with hog(leave="30MiB"):
        assert work(items) == items
    assert max(sizes) == 13
    sizes.clear()
    assert [work(items), work(items)] == [items, items]
    assert sizes == [26, 52, 22, 100]


@isolated
def test_a_batch_whose_cost_cannot_fit_is_split_without_failing():
    events = record_events()
    work = oakum.guard(lambda items: [len(items)], split="items", cost=lambda items: len(items) * 100 * MIB)
    assert work([0] * 7) == [2, 2, 2, 1]
    assert [(event.kind, event.reason) for event in events] == [("split", "cost")]


@isolated
def test_real_pytorch_is_split_moved_and_its_host_errors_pass_through():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)

    @oakum.guard(split="batch", fallback=True, result_device="cpu")
    def infer(batch):
        if len(batch["x"]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        with torch.no_grad():
            scores = model(oakum.to(batch, "cpu")["x"])
        return {"scores": scores, "best": scores.max(1)}

    batch = collections.UserDict(x=torch.randn(11, 4))
    result, expected = infer(batch), model(batch["x"]).detach()
    torch.testing.assert_close(result["scores"], expected)
    assert type(result["best"]) is type(expected.max(1))
    assert result["best"].indices.tolist() == expected.argmax(1).tolist()
    assert (infer.stats().gpu_calls, infer.stats().splits) == (1, 2)

    greedy = oakum.guard(lambda size: torch.empty(size, dtype=torch.uint8), fallback=True)
    with raises(RuntimeError) as caught:
        greedy(1 << 60)
    assert oakum.classify(caught[0]) == "host_memory"
    assert greedy.stats() == oakum.recovery.GuardStats(failures=1)
