"""A captured graph writes its temporaries again at every replay, so they stay its own while it lives."""

import concurrent.futures
import threading

import pytest

import oakum
from oakum import _native
from support import driver, isolated

MiB = 1 << 20
BOTH = ("simulator", "gpu")


def churn(stream):
    """Buffers of 0x11 that take all the memory that the pool will give."""
    oakum.empty_cache()
    buffers = []
    with pytest.raises(oakum.OutOfMemory):  # noqa: PT012
        while True:
            buffers.append(oakum.allocate(4 * MiB, stream=stream))
            driver.fill(buffers[-1].ptr, 0x11, 4 * MiB, stream)
    return buffers


def wait_for_release():
    driver.wait_until(lambda: oakum.empty_cache() >= 0 and _native.pool_memory(0)[:2] == (0, 0))


@isolated(on=BOTH)
def test_a_graphs_memory_is_its_own_until_it_is_destroyed():
    driver.use()
    stream, side = driver.create_stream(), driver.create_stream()
    for kind in ("paged", "naive", "none"):
        oakum.configure(pool=kind, limit="48MiB")
        result, earlier, recorded = (oakum.allocate(4 * MiB, stream=s) for s in (stream, stream, side))
        with driver.Graph(stream) as graph:
            temporary = oakum.allocate(4 * MiB, stream=stream)
            recorded.record_stream(stream)
            driver.fill(temporary.ptr, 0x5A, 4 * MiB, stream)
            for source, target in [(temporary, earlier), (earlier, recorded), (recorded, result)]:
                driver.copy(target.ptr, source.ptr, 4 * MiB, stream)
            del temporary, earlier, source, target
        del recorded

        others = churn(stream)
        assert len(others) == 8
        graph.launch()
        assert set(result.read()) == {0x5A}
        assert all(set(other.read()) == {0x11} for other in others)
        _native.check_pool(0)
        del result, others
        graph.destroy()
        wait_for_release()


@isolated(on=BOTH)
def test_temporaries_are_reused_within_one_capture():
    driver.use()
    stream = driver.create_stream()
    with driver.Graph(stream) as graph:
        addresses = {oakum.allocate(8 * MiB, stream=stream).ptr for _ in range(50)}
    assert len(addresses) == 1
    assert oakum.allocate(8 * MiB, stream=stream).ptr not in addresses
    graph.destroy()
    wait_for_release()


@isolated(on=BOTH)
def test_nothing_that_the_pool_does_spoils_a_capture():
    driver.use()
    oakum.configure(limit="16MiB")
    stream = driver.create_stream()
    result = oakum.allocate(4 * MiB)
    oakum.allocate(8 * MiB)
    _native.synchronize(0)
    with driver.Graph(stream) as graph:
        temporary = oakum.allocate(10 * MiB, stream=stream)  # Takes pages from the legacy stream.
        driver.fill(temporary.ptr, 3, 4 * MiB, stream)
        oakum.empty_cache()
        concurrent.futures.ThreadPoolExecutor(1).submit(oakum.empty_cache).result()
        with pytest.raises(oakum.OutOfMemory, match="graph is being captured"):
            oakum.allocate(8 * MiB, stream=stream)
        with pytest.raises(oakum.InUse, match="graph is being captured"):
            result.read()
        driver.copy(result.ptr, temporary.ptr, 4 * MiB, stream)
    graph.launch()
    driver.synchronize()
    assert set(result.read()) == {3}


@pytest.mark.parametrize("kind", ["paged", "naive"])
@isolated
def test_a_thread_that_needs_a_fence_waits_for_another_threads_capture(kind):
    driver.use()
    oakum.configure(pool=kind, limit="12MiB")
    stream, other = driver.create_stream(), driver.create_stream()
    started = threading.Event()

    def allocate():
        started.set()
        return oakum.allocate(8 * MiB, stream=other)

    with driver.Graph(stream, driver.THREAD_LOCAL):
        oakum.allocate(MiB, stream=stream)
        concurrent.futures.ThreadPoolExecutor(1).submit(lambda: oakum.allocate(10 * MiB).size).result()
        waiting = concurrent.futures.ThreadPoolExecutor(1).submit(allocate)
        started.wait()
        assert concurrent.futures.wait([waiting], timeout=0.05).not_done
    assert waiting.result().size == 8 * MiB


@isolated(on=BOTH)
def test_an_older_block_stays_the_graphs_whoever_frees_it():
    driver.use()
    stream = driver.create_stream()
    older = oakum.allocate(4 * MiB)
    address = older.ptr

    def free_and_churn():
        older.free()
        return {oakum.allocate(4 * MiB).ptr for _ in range(100)}

    with driver.Graph(stream):
        oakum.allocate(0, stream=stream)
        driver.fill(address, 1, 4 * MiB, stream)
        (reused,) = concurrent.futures.ThreadPoolExecutor(1).submit(free_and_churn).result()
    assert address not in (reused, *(buffer.ptr for buffer in [oakum.allocate(4 * MiB) for _ in range(3)]))


@isolated
def test_handles_that_a_capture_needs_or_outlasts_are_destroyed_later():
    from oakum.testing import simulator

    driver.use()
    stream, destroyed = driver.create_stream(), []
    plans = oakum.HandlePool(object, destroyed.append)
    with oakum.handle("cublas"), plans.borrow() as plan:
        pass
    with driver.Graph(stream) as graph, oakum.handle("cublas", stream):
        del plans
        assert destroyed == []
    oakum.empty_cache()
    assert (destroyed, simulator.live("cublas")) == ([plan], 1)
    graph.destroy()
    driver.wait_until(lambda: oakum.empty_cache() == 64 * MiB)


@isolated(memory="80GiB")
def test_many_live_graphs_take_few_addresses():
    def virtual_size():
        with open("/proc/self/statm") as figures:
            return int(figures.read().split()[0]) * 4096

    driver.use()
    stream, before = driver.create_stream(), virtual_size()
    for _ in range(100):
        with driver.Graph(stream):
            oakum.allocate(2 * MiB, stream=stream)
    assert virtual_size() - before < 100 * 512 * MiB


@isolated
def test_capturing_again_and_again_holds_bounded_memory():
    from oakum.testing import simulator

    driver.use()
    stream = driver.create_stream()
    for _ in range(100):
        with driver.Graph(stream) as graph:
            oakum.allocate(4 * MiB, stream=stream)
        graph.destroy()
        driver.wait_until(lambda: simulator.live("user_objects") == 0)
    assert oakum.gpu().memory().cached <= 8 * MiB
    assert simulator.live("streams") <= 2


@isolated(on="gpu")
def test_a_cupy_graph_with_temporaries_replays_after_heavy_allocation():
    import cupy
    import numpy

    oakum.install(pool="paged", limit="512MiB")
    stream = cupy.cuda.Stream(non_blocking=True)

    def compute(x):
        return (cupy.sin(x * 2) + cupy.cos(x + 1) * 3).cumsum(axis=1)

    rng = numpy.random.default_rng(0)
    with stream:
        x = cupy.zeros((2048, 512))
        compute(x)
        stream.begin_capture()
        y = compute(x)
        graph = stream.end_capture()
        for _ in range(5):
            oakum.empty_cache()
            for size in rng.integers(1, 100 * MiB, 200):
                cupy.full(size, 7, "uint8")
            others = [cupy.full(8 * MiB, 7, "uint8") for _ in range(40)]
            values = rng.random(x.shape)
            x.set(values)
            graph.launch(stream)
            expected = (numpy.sin(values * 2) + numpy.cos(values + 1) * 3).cumsum(axis=1)
            numpy.testing.assert_allclose(y.get(), expected)
            assert all(other.min() == other.max() == 7 for other in others)
            del others
    del graph, x, y
    wait_for_release()
