"""Memory is reused on another stream, or unmapped, only when the work queued on it has finished."""

import concurrent.futures
import gc
import types
import unittest.mock

import pytest

import oakum
from oakum import _native
from oakum.testing import simulator
from support import driver, isolated

MiB = 1 << 20
BOTH = ("simulator", "gpu")


def in_thread(function, *arguments, **options):
    return concurrent.futures.ThreadPoolExecutor(1).submit(function, *arguments, **options)


def leave_busy(stream, size=8 * MiB):
    """Frees a block with work queued on it, and returns its address."""
    buffer = oakum.allocate(size, stream=stream)
    driver.fill(buffer.ptr, 0xEE, size, stream)
    return buffer.ptr


@isolated(on=BOTH)
def test_a_stream_gets_its_own_block_back_at_once():
    driver.use()
    for stream in (0, driver.LEGACY, driver.PER_THREAD, driver.create_stream()):
        leave_busy(stream)
        with driver.held(stream):
            assert leave_busy(stream) == leave_busy(stream)


@isolated
def test_at_the_limit_another_stream_waits_for_the_work_and_holds_nobody_up():
    driver.use()
    oakum.configure(limit="10MiB")
    first, second = driver.create_stream(), driver.create_stream()
    small = oakum.allocate(512)
    with simulator.hold(first):
        leave_busy(first)
        waiting = in_thread(oakum.allocate, 8 * MiB, stream=second)
        driver.wait_until(simulator.waiters)
        assert oakum.allocate(512).ptr != small.ptr
        assert oakum.gpu().memory().used == 512
        assert not waiting.done()
    assert waiting.result().size == 8 * MiB


@isolated
def test_emptying_the_cache_waits_for_the_work_while_others_allocate():
    driver.use()
    stream = driver.create_stream()
    with simulator.hold(stream):
        leave_busy(stream)
        emptying = in_thread(oakum.gpu().empty_cache)
        driver.wait_until(simulator.waiters)
        kept = oakum.allocate(16 * MiB)
    assert emptying.result() == 8 * MiB
    assert simulator.live("bytes") == kept.size


@isolated
def test_a_new_stream_with_a_dead_ones_handle_does_not_get_its_busy_blocks():
    driver.use()
    old = driver.create_stream()
    with simulator.hold(old):
        address = leave_busy(old)
        driver.destroy_stream(old)
        new = driver.create_stream()
        assert new == old
        assert oakum.allocate(8 * MiB, stream=new).ptr != address


@isolated
def test_each_thread_has_its_own_per_thread_stream():
    def address_here():
        driver.use()
        return oakum.allocate(8 * MiB, stream=driver.PER_THREAD).ptr

    driver.use()
    with simulator.hold(driver.PER_THREAD):
        assert leave_busy(driver.PER_THREAD) != in_thread(address_here).result()


@isolated(on=BOTH)
def test_a_recorded_block_is_reused_only_after_the_other_streams_work():
    driver.use()
    oakum.configure(limit="16MiB")
    other = driver.create_stream()
    [oakum.allocate(8 * MiB) for _ in range(2)]
    buffer = oakum.allocate(8 * MiB)
    address = buffer.ptr
    with driver.held(other):
        buffer.record_stream(other)
        driver.fill(address, 0xEE, buffer.size, other)
        del buffer
        second = oakum.allocate(8 * MiB)
        assert second.ptr != address
    assert oakum.allocate(8 * MiB).ptr == address


@isolated
def test_the_collector_may_free_in_any_thread():
    driver.use()
    stream = driver.create_stream()
    gc.disable()
    cycle = [oakum.allocate(MiB, stream=stream)]
    cycle.append(cycle)
    address = cycle[0].ptr
    del cycle
    in_thread(gc.collect).result()
    assert oakum.allocate(MiB, stream=stream).ptr == address


@isolated(on=BOTH, memory="1GiB")
def test_many_streams_live_or_short_lived_hold_bounded_memory():
    driver.use()
    streams = [driver.create_stream() for _ in range(200)]
    for stream in streams * 2:
        leave_busy(stream, 4096)
    for _ in range(500):
        stream = driver.create_stream()
        leave_busy(stream, 4096)
        driver.destroy_stream(stream)
    assert oakum.gpu().memory().cached <= 160 * MiB
    _native.check_pool(0)


@isolated(gpus=2)
def test_streams_come_in_any_librarys_form_and_wrong_ones_are_refused():
    with driver.context(1):
        driver.retain(1)
        foreign = driver.create_stream()
    driver.use(0)
    stream = driver.create_stream()
    from cuda.bindings.driver import CUstream

    forms = [type("Stream", (), {name: stream})() for name in ("ptr", "cuda_stream", "handle")]
    forms += [types.SimpleNamespace(__cuda_stream__=lambda: (0, stream)), CUstream(stream), stream]
    with simulator.hold(stream):
        assert len({oakum.allocate(MiB, stream=form).ptr for form in forms}) == 1

    for wrong, message in [
        (foreign, "does not belong to cuda:0"),
        (7, "not the handle"),
        (-1, "not the handle"),
    ]:
        with pytest.raises(ValueError, match=message):
            oakum.allocate(1, stream=wrong)
        with pytest.raises(ValueError, match=message):
            oakum.allocate(1).record_stream(wrong)
    for wrong in ("default", oakum.allocate(1), unittest.mock.Mock(), type("Stream", (), {"ptr": "0"})()):
        with pytest.raises(TypeError, match="stream must be"):
            oakum.allocate(1, stream=wrong)
    with pytest.raises(ValueError, match="CPU has no streams"):
        oakum.allocate(1, "cpu", stream=stream)


@isolated(on=BOTH)
def test_pinned_memory_is_pooled_and_not_reused_under_a_copy():
    driver.use()
    stream = driver.create_stream()
    target, source = oakum.allocate(MiB), oakum.allocate(MiB, pinned=True)
    spare = oakum.allocate(MiB, pinned=True)
    assert (source.device, source.pinned) == (oakum.cpu(), True)
    source.write(b"\x07" * MiB)
    addresses = {source.ptr, spare.ptr}
    del spare
    oakum.allocate(MiB).read(1)
    _native.synchronize(0)
    with driver.held(stream):
        driver.call("cuMemcpyHtoDAsync_v2", target.ptr, source.ptr, MiB, stream)
        busy = source.ptr
        del source
        other = oakum.allocate(MiB, pinned=True)
        assert other.ptr != busy
        memoryview(other)[:] = bytes(MiB)
    _native.synchronize(0)
    assert set(target.read()) == {7}
    assert {other.ptr, oakum.allocate(MiB, pinned=True).ptr} == addresses
    del other
    assert oakum.cpu().empty_cache() == 2 * MiB


@isolated
def test_pinned_memory_is_pinned_while_the_cpu_is_chosen():
    with oakum.cpu():
        assert oakum.allocate(16, pinned=True).pinned


@isolated(on="none")
def test_without_a_gpu_pinned_memory_is_ordinary_memory():
    buffer = oakum.allocate(16, pinned=True)
    assert (buffer.device, buffer.pinned) == (oakum.cpu(), False)
