"""Packing and unpacking, with both ends in one process unless a promise is about processes."""

import gc
import os
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oakum
from oakum.service.transport import outbox
from oakum.service.transport.blocks import INLINE, size_of
from oakum.service.transport.inbox import Inbox
from oakum.service.transport.pickling import dumps
from support import isolated

MiB = 1 << 20
GiB = 1 << 30


class Pipe:
    def __init__(self, replies):
        self.outbox, self.inbox = outbox.Outbox(replies=replies), Inbox()

    def pack(self, value, limit=GiB):
        return self.outbox.pack(value, limit, "The value")

    def borrow(self, parcel):
        is_inline = isinstance(parcel, bytes)
        return (
            pickle.loads(parcel)
            if is_inline
            else self.inbox.borrow(parcel, self.outbox.file, "The value", None)
        )

    def take(self, parcel):
        if isinstance(parcel, bytes):
            return pickle.loads(parcel)
        value = self.inbox.take(parcel, self.outbox.file, "The value")
        self.release(parcel)
        return value

    def release(self, parcel):
        if not isinstance(parcel, bytes):
            self.outbox.release(parcel)

    def resident(self):
        self.outbox.trim()
        return os.fstat(self.outbox.file.fd).st_blocks * 512 if self.outbox.file else 0


@pytest.fixture
def requests():
    return Pipe(replies=False)


@pytest.fixture
def replies():
    return Pipe(replies=True)


def each_way(value):
    """The value as a worker would get it, as the caller would, and inside an exception."""
    requests, replies = Pipe(False), Pipe(True)
    parcels = requests.pack(value), replies.pack(value)
    assert all(len(parcel) <= INLINE for parcel in parcels if isinstance(parcel, bytes))
    return requests.borrow(parcels[0]), replies.take(parcels[1]), pickle.loads(dumps(value))


def grid(side):
    return np.arange(side * side, dtype=np.float32).reshape(side, side)


ARRAYS = {
    "plain": grid,
    "fortran": lambda side: grid(side).T,
    "strided": lambda side: grid(side)[::-1, 1::2],
    "broadcast": lambda side: np.broadcast_to(grid(side)[0], (side, side)),
    "read-only": lambda side: np.frombuffer(grid(side).tobytes(), ">u2"),
    "dates": lambda side: np.arange(side * side).astype("M8[s]"),
    "records": lambda side: np.array([(1, 2.5, "é")] * side * 8, dtype="i1,f8,U3"),
    "objects": lambda side: np.array([None, "text"] * side),
    "masked": lambda side: np.ma.masked_less(grid(side), 9),
    "empty": lambda side: np.zeros((side, 0)),
    "scalar": np.array,
}


@pytest.mark.parametrize("side", [4, 400])
@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays_arrive_equal_and_writable(kind, side):
    sent = ARRAYS[kind](side)
    for first, second in each_way([sent, sent]):
        assert first is second
        assert (type(first), first.dtype, first.shape) == (type(sent), sent.dtype, sent.shape)
        assert first.tolist() == sent.tolist()
        assert first.flags.writeable
        assert first.flags.f_contiguous if kind == "fortran" else first.flags.c_contiguous


class Blob:
    """Like the buffers of Arrow and others, which pickle out of band."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Blob, (pickle.PickleBuffer(self.data),)


@pytest.mark.parametrize("size", [0, 100, INLINE - 20, INLINE, 70_000, 9 * MiB + 1])
def test_other_values_arrive_equal(size):
    data = random.Random(size).randbytes(size)
    for value in data, bytearray(data), data.hex(), list(data[:100_000]):
        assert each_way(value) == (value, value, value)
    assert [bytes(each.data) for each in each_way(Blob(data))] == [data] * 3
    assert [each() for each in each_way(lambda: data)] == [data] * 3


def test_packing_takes_a_snapshot_and_keeps_no_reference(requests):
    for size in 10, MiB:
        array, data = np.ones(size), bytearray(size)
        parcel, watch = requests.pack((array, data)), weakref.ref(array)
        array[:], data[0] = 2, 2
        del array
        assert watch() is None
        array, data = requests.borrow(parcel)
        assert (array.max(), data[0]) == (1, 0)


def test_results_own_their_memory_and_one_block_serves_them_all(replies):
    sent = [(np.full(MiB, n, "u1"), Blob(bytearray([n]) * MiB)) for n in range(9)]
    results = [replies.take(replies.pack(value)) for value in sent]
    replies.pack(sent[0])
    assert [(array.flags.owndata, array[-1], blob.data[-1]) for array, blob in results] == [
        (True, n, n) for n in range(9)
    ]
    assert replies.resident() < 3 * MiB


def test_an_argument_that_is_kept_is_never_overwritten_and_pins_nothing_else(requests):
    kept = []
    for n in range(40):
        parcel = requests.pack([np.full(size, n, "u1") for size in (2 * MiB, MiB, 20_000)])
        kept += [array[5:][::2] for array in requests.borrow(parcel)[1:]]
        requests.inbox.end_loans(None)
        requests.release(parcel)
    requests.outbox.trim(0)
    assert [(view.min(), view.max()) for view in kept] == [(n // 2, n // 2) for n in range(80)]
    assert requests.resident() == 0


def test_a_write_to_an_argument_reaches_neither_the_block_nor_a_later_request(requests):
    for n in range(3):
        parcel = requests.pack(np.full(2 * MiB, n, "u1"))
        for _ in range(2):
            array = requests.borrow(parcel)
            assert (array.min(), array.max()) == (n, n)
            array[MiB] = 99
        del array
        requests.inbox.end_loans(None)
        requests.inbox.recycle()
        requests.release(parcel)


def test_a_block_is_reused_only_once_released(requests):
    waiting = requests.pack(np.full(MiB, 1, "u1"))
    for _ in range(9):
        parcel = requests.pack(np.zeros(MiB, "u1"))
        requests.borrow(parcel)
        requests.release(parcel)
    assert requests.borrow(waiting).min() == 1
    assert requests.resident() < 3 * MiB


def test_a_burst_needs_no_descriptors_and_leaves_little_behind(requests, monkeypatch):
    monkeypatch.setattr(outbox, "IDLE_BYTES", MiB)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(2):
        parcels = [requests.pack(np.full(5000, n)) for n in range(1100)]
        assert [requests.borrow(parcel)[-1] for parcel in parcels] == list(range(1100))
        assert len(os.listdir("/proc/self/fd")) <= before + 1
        for parcel in parcels:
            requests.release(parcel)
        assert requests.resident() < 1.1 * MiB
    assert os.fstat(requests.outbox.file.fd).st_size == 1100 * 65536


def test_threads_never_see_each_others_values(requests, replies):
    def echo(seed):
        chance = random.Random(seed)
        for _ in range(100):
            sent = np.full(chance.choice([3, 5000, 40_000]), chance.random())
            parcel = requests.pack(sent)
            reply = replies.pack(requests.take(parcel))
            assert np.array_equal(replies.take(reply), sent)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(echo, range(8)))


class Raises:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        raise self.error


def nested():
    value = []
    for _ in range(100_000):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (threading.Lock, TypeError, "The value cannot be pickled.*_thread.lock"),
        (lambda: (n for n in ()), TypeError, "generator"),
        (nested, TypeError, "nested too deeply"),
        (lambda: Raises(oakum.ContextLost("gone")), oakum.ContextLost, "gone"),
        (lambda: np.broadcast_to(0.0, 1 << 40), oakum.TooLarge, r"8.0 TiB, and queue_bytes is 1.0 MiB"),
        (lambda: bytes(MiB), oakum.TooLarge, "raise queue_bytes"),
        (lambda: Blob(bytes(MiB)), oakum.TooLarge, "raise queue_bytes"),
    ],
)
def test_a_value_that_cannot_go_fails_alone_and_takes_no_memory(requests, make, error, words):
    with pytest.raises(error, match=words):
        requests.pack([grid(100), make()], limit=MiB)
    assert requests.resident() == 0
    assert requests.borrow(requests.pack([1])) == [1]


def test_sizes_count_against_the_limit_exactly(requests):
    for value in "small", grid(400):
        size = size_of(requests.pack(value))
        assert size > getattr(value, "nbytes", 5)
        requests.pack(value, limit=size)
        with pytest.raises(oakum.TooLarge):
            requests.pack(value, limit=size - 1)


@isolated(on="none")
def test_a_class_of_main_comes_back_as_itself_and_unharmed():
    import __main__

    exec("class Point:\n    def scale(self): return factor", vars(__main__))
    method = __main__.Point.scale
    assert type(pickle.loads(dumps(__main__.Point()))) is __main__.Point
    assert __main__.Point.scale is method
    pickled = dumps(__main__.Point)
    __main__.Point = 3
    assert pickle.loads(pickled).__name__ == "Point"


def check_tensors(device):
    import torch

    class Boxes(torch.Tensor):
        pass

    for side in 4, 200:
        base = torch.arange(side * side * 4.0, device=device).reshape(2, 2, side, side)
        tensors = [
            base,
            base[1, :, ::2, 1:],
            base[0, 0, 0].expand(side, side),
            base.contiguous(memory_format=torch.channels_last),
            base.bfloat16(),
            base > 9,
            torch.complex(base, base).conj(),
            base.sum(),
            base[:0],
            base.clone().requires_grad_() * 2,
        ]
        for received in each_way(tensors):
            for ours, theirs in zip(received, tensors, strict=True):
                assert (ours.is_cpu, ours.dtype, ours.requires_grad) == (True, theirs.dtype, False)
                assert torch.equal(ours, theirs.cpu())
                assert ours.untyped_storage().nbytes() == ours.numel() * ours.element_size()
            assert received[3].is_contiguous(memory_format=torch.channels_last)

        boxes = base.as_subclass(Boxes)
        boxes.format = "xyxy"
        for ours, sparse, layer in each_way(
            [boxes, base.to_sparse(), torch.nn.Linear(side, side).to(device)]
        ):
            assert (type(ours), ours.format, ours.is_cpu) == (Boxes, "xyxy", True)
            assert torch.equal(sparse.to_dense(), base.cpu())
            assert (type(layer.weight), layer.weight.is_cpu) == (torch.nn.Parameter, True)
        assert [each.requires_grad for each in each_way(base.requires_grad_())] == [True, False, False]

    view = torch.zeros(256, 65536, device=device)[7]
    assert size_of(Pipe(True).pack(view)) < view.nbytes + 1024


@isolated(on=("none", "gpu"))
def test_tensors_arrive_on_the_host_detached_and_compact(machine):
    check_tensors("cuda" if machine == "gpu" else "cpu")


@isolated(on=("simulator", "gpu"))
def test_cupy_arrays_arrive_as_numpy_arrays(machine):
    import cupy

    for side in 4, 400:
        buffer = oakum.allocate(side * side * 4)
        buffer.write(grid(side))
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(buffer.ptr, buffer.size, buffer, 0), 0)
        array = cupy.ndarray((side, side), "f4", memory)
        views = [lambda a: a, lambda a: a.T, lambda a: a[2:], lambda a: a[:0]]
        for view in views + [lambda a: a[::-2, 1:]] * (machine == "gpu"):  # Making it compact needs a kernel.
            for received in each_way(view(array)):
                assert type(received) is np.ndarray
                assert np.array_equal(received, view(grid(side)))


@isolated(on="gpu", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
def test_jax_results_arrive_as_numpy_arrays():
    jax = pytest.importorskip("jax")
    _, *results = each_way(jax.device_put(grid(400)))
    assert all(type(each) is np.ndarray and np.array_equal(each, grid(400)) for each in results)
