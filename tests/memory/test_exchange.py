"""A Buffer goes to other libraries without a copy, and lives as long as their view does."""

import concurrent.futures
import ctypes
import gc

import pytest

import oakum
from support import driver, isolated

SIZE = 1 << 20


def check_view(device, make_view, address_of, fill=None):
    for let_go in (lambda buffer: None, oakum.Buffer.free):
        buffer = oakum.allocate(SIZE, device)
        buffer.write(b"\x05" * SIZE)
        view = make_view(buffer)
        assert address_of(view) == buffer.ptr
        assert view.shape == (SIZE,)
        if fill:
            fill(view)
            assert set(buffer.read()) == {9}
        let_go(buffer)
        del buffer
        assert device.memory().used == SIZE
        oakum.allocate(SIZE, device).write(bytes(SIZE))
        assert int(view[SIZE - 1]) == (9 if fill else 5)
        del view
        driver.wait_until(lambda: gc.collect() >= 0 and device.memory().used == 0)


@isolated(on="none")
def test_numpy_and_pytorch_view_host_memory():
    import numpy
    import torch

    for view in (numpy.asarray, numpy.from_dlpack, lambda buffer: numpy.frombuffer(buffer, "u1")):
        check_view(oakum.cpu(), view, lambda array: array.ctypes.data, lambda array: array.fill(9))
    for view in (torch.from_dlpack, lambda buffer: torch.from_dlpack(buffer.__dlpack__())):
        check_view(oakum.cpu(), view, torch.Tensor.data_ptr, lambda tensor: tensor.fill_(9))
    assert numpy.asarray(oakum.allocate(0)).shape == (0,)


@isolated(on="gpu", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
def test_cupy_pytorch_numba_and_jax_view_gpu_memory():
    import cupy
    import jax
    import torch
    from numba import cuda

    gpu = oakum.gpu()
    for view in (cupy.asarray, cupy.from_dlpack):
        check_view(gpu, view, lambda array: array.data.ptr, lambda array: array.fill(9))
    for view in (torch.from_dlpack, lambda buffer: torch.as_tensor(buffer, device="cuda")):
        check_view(gpu, view, torch.Tensor.data_ptr, lambda tensor: tensor.fill_(9))
    check_view(gpu, cuda.as_cuda_array, lambda array: array.__cuda_array_interface__["data"][0])
    check_view(gpu, jax.dlpack.from_dlpack, lambda array: array.unsafe_buffer_pointer())

    streams = [
        torch.cuda.Stream(),
        cupy.cuda.Stream(),
        cuda.stream(),
        cuda.default_stream(),
        cupy.cuda.Stream.null,
    ]
    assert all(oakum.allocate(1, stream=stream).size == 1 for stream in streams)
    assert torch.from_dlpack(oakum.allocate(SIZE, pinned=True)).is_pinned()


@isolated
def test_each_protocol_is_offered_only_where_it_is_true():
    host, card = oakum.allocate(8, "cpu"), oakum.allocate(8)
    assert (host.__dlpack_device__(), card.__dlpack_device__()) == ((1, 0), (2, 0))
    assert not hasattr(host, "__cuda_array_interface__")
    assert card.__cuda_array_interface__["data"] == (card.ptr, False)
    with pytest.raises(BufferError, match="cuda:0"):
        memoryview(card)
    with pytest.raises(BufferError, match="lent where it is"):
        card.__dlpack__(dl_device=(2, 1))
    with pytest.raises(BufferError, match="copy=False"):
        card.__dlpack__(dl_device=(1, 0), copy=False)
    assert oakum.allocate(0).__cuda_array_interface__["data"] == (0, False)
    with pytest.raises(TypeError):
        oakum.Buffer()


def versioned_tensor(capsule):
    """The flags and the address, which follow the version, the owner and the deleter."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return tuple((ctypes.c_uint64 * 2).from_address(start + 24))


@isolated(on=("simulator", "gpu"))
def test_dlpack_copies_when_it_is_asked_to_or_must():
    import numpy

    driver.use()
    stream = driver.create_stream()
    card = oakum.allocate(SIZE, stream=stream)
    driver.fill(card.ptr, 7, SIZE, stream)
    assert set(numpy.from_dlpack(card, device="cpu")) == {7}

    lent, copied = (card.__dlpack__(max_version=(1, 0), copy=copy) for copy in (False, True))
    assert versioned_tensor(lent) == (0, card.ptr)
    flags, address = versioned_tensor(copied)
    card.write(b"\1")
    assert (flags, set(driver.read(address, SIZE))) == (2, {7})

    for host in (oakum.allocate(3, "cpu"), oakum.allocate(3, pinned=True)):
        host.write(b"abc")
        copy = numpy.from_dlpack(host, copy=True)
        host.write(b"xyz")
        assert copy.tobytes() == b"abc"
    assert numpy.from_dlpack(oakum.allocate(0), device="cpu").shape == (0,)
    del lent, copied, card
    assert oakum.gpu().memory().used == 0


@isolated
def test_a_capsule_that_nobody_takes_lets_go_of_the_buffer():
    capsules = [oakum.allocate(SIZE).__dlpack__(max_version=version) for version in (None, (1, 1))]
    assert oakum.gpu().memory().used == 2 * SIZE
    capsules.clear()
    assert oakum.gpu().memory().used == 0


@isolated
def test_a_views_stream_follows_the_queued_work_and_is_waited_for():
    from oakum.testing import simulator

    driver.use()
    producer, consumer = driver.create_stream(), driver.create_stream()
    buffer, copy = oakum.allocate(SIZE, stream=producer), driver.allocate(SIZE)
    address = buffer.ptr
    with simulator.hold(producer):
        driver.fill(address, 4, SIZE, producer)
        buffer.__dlpack__(stream=consumer)
        driver.copy(copy, address, SIZE, consumer)
        del buffer
        assert oakum.allocate(SIZE, stream=producer).ptr != address
    driver.synchronize()
    assert set(driver.read(copy, SIZE)) == {4}


@isolated
def test_lending_waits_for_another_threads_capture_rather_than_skip_the_order():
    driver.use()
    producer, consumer, capturing = (driver.create_stream() for _ in range(3))
    buffer = oakum.allocate(SIZE, stream=producer)
    threads = concurrent.futures.ThreadPoolExecutor(2)
    with driver.Graph(capturing, driver.THREAD_LOCAL):
        oakum.allocate(1, stream=capturing)
        loans = [
            threads.submit(buffer.__dlpack__, stream=consumer),
            threads.submit(getattr, buffer, "__cuda_array_interface__"),
        ]
        assert not concurrent.futures.wait(loans, timeout=0.05).done
    assert all(loan.result() for loan in loans)


@isolated(on="none")
def test_writing_takes_any_host_array():
    import numpy

    buffer = oakum.allocate(8)
    buffer.write(numpy.arange(16, dtype="u1").reshape(4, 4)[::2, ::2], offset=2)
    assert buffer.read(4, 2) == bytes([0, 2, 8, 10])
    with pytest.raises(TypeError, match="bytes-like"):
        buffer.write("text")
