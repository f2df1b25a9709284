"""``adopt`` and ``spill``: other libraries' plain allocations come from the pool, and seem no different."""

import ctypes
import os
import warnings

import pytest

import oakum
from front.common import MIB, OUT_OF_MEMORY, foreign, has_mark, holders, marked, ok, take
from oakum.testing import hog, simulator
from recovery.common import raises, record_events, start, wait_until
from support import driver, isolated, run_python

CONTEXT, RANGE_START, RANGE_SIZE = 1, 11, 12


@pytest.mark.parametrize("kind", [(), "old", "no-vmm"])
def test_freed_memory_is_reused_without_the_driver(kind):
    code = """
        import oakum
        from front.common import *
        from oakum.testing import simulator

        oakum.install(adopt=True)
        cuda = foreign()
        take(cuda, "plain", 8 * MIB)[1]()
        before = simulator.calls("cuMemAlloc") + simulator.calls("cuMemCreate")
        for route in ["plain", "pitched"] * 20:
            code, give_back = take(cuda, route, 8 * MIB)
            assert (code, oakum.gpu().memory().used) == (0, 8 * MIB)
            give_back()
        assert simulator.calls("cuMemAlloc") + simulator.calls("cuMemCreate") == before
        assert oakum.empty_cache() >= 8 * MIB
        assert simulator.live("bytes") == 0
    """
    run_python(code, gpus=1, driver=kind)


@isolated(on=("simulator", "gpu"), memory="80GiB")
def test_a_pointer_tells_its_own_range_and_context():
    oakum.install(adopt=True)
    context = driver.use()
    for size in (1000, 4096, 70 * MIB + 512):
        address = driver.allocate(size)
        inside = address + size - 1
        assert address % 256 == 0
        assert driver.get("cuMemGetAddressRange_v2", ..., ..., inside) == (address, size)
        names = (CONTEXT, RANGE_START, RANGE_SIZE)
        assert [driver.get("cuPointerGetAttribute", ..., name, inside) for name in names] == [
            context,
            address,
            size,
        ]
        values = (ctypes.c_uint64 * 3)()
        places = (ctypes.c_void_p * 3)(*(ctypes.addressof(values) + 8 * at for at in range(3)))
        driver.call("cuPointerGetAttributes", 3, (ctypes.c_int * 3)(*names), places, inside)
        assert list(values) == [context, address, size]
    assert oakum.gpu().memory().used > 70 * MIB


@isolated(gpus=2)
def test_a_peer_reaches_memory_from_before_and_after_it_was_let_in():
    oakum.install(adopt=True)
    cuda = foreign(0)
    owner, earlier = ok(cuda.cuCtxGetCurrent()), marked(cuda, 4 * MIB, b"old")
    ok(foreign(1).cuCtxEnablePeerAccess(owner, 0))
    later = marked(foreign(0), 100 * MIB, b"new")
    foreign(1)
    assert has_mark(earlier, 4 * MIB, b"old")
    assert has_mark(later, 100 * MIB, b"new")
    ok(cuda.cuMemFree(later))  # From the other GPU's context.
    assert [oakum.gpu(index).memory().used for index in (0, 1)] == [4 * MIB, 0]


@isolated
def test_a_free_waits_for_every_stream_of_its_context():
    oakum.install(adopt=True)
    cuda = foreign()
    address, stream = marked(cuda, 4 * MIB, b"x"), driver.create_stream()
    with simulator.hold(stream):
        driver.fill(address, 1, 4 * MIB, stream)
        freeing = start(lambda: foreign().cuMemFree(address))
        wait_until(simulator.waiters)
        assert not freeing.done()
    ok(freeing.result(30))
    assert oakum.gpu().memory().used == 0


@isolated
def test_pointers_that_are_not_the_pools_go_to_the_driver():
    oakum.install()
    cuda = foreign()
    earlier = ok(cuda.cuMemAlloc(4 * MIB))
    oakum.install(adopt=True)
    adopted, buffer = marked(cuda, 4 * MIB, b"x"), oakum.allocate(MIB)
    ok(cuda.cuMemFree(earlier))
    assert simulator.live("allocations") == 0
    assert [cuda.cuMemFree(address)[0] for address in (0, adopted + 512, buffer.ptr, adopted, adopted)] == [
        0,
        1,
        1,
        0,
        1,
    ]
    assert cuda.cuMemAlloc(0)[0] == 1
    ok(cuda.cuMemFreeAsync(marked(cuda, 4 * MIB, b"x"), 0))
    ok(cuda.cuStreamSynchronize(0))
    assert holders() == {"Oakum's pool": MIB}


@isolated(on=("simulator", "gpu"), memory="80GiB")
def test_the_pool_survives_another_librarys_reset():
    oakum.install(adopt=True)
    driver.use()
    buffer = oakum.allocate(4 * MIB)
    buffer.write(b"kept")
    for _ in range(2):
        driver.free(driver.allocate(8 * MIB))
        driver.allocate(8 * MIB)
        driver.call("cuDevicePrimaryCtxReset_v2", 0)
        driver.use()
        assert (buffer.read(4), oakum.gpu().memory().used) == (b"kept", 4 * MIB)


@isolated(on=("simulator", "gpu"), memory="80GiB")
def test_the_pool_spoils_no_capture_of_another_library():
    oakum.install(adopt=True)
    driver.use()
    stream, source, result = driver.create_stream(), driver.allocate(MIB), driver.allocate(MIB)
    driver.write(source, b"copy")
    oakum.allocate(64 * MIB).free()  # Giving this back would take a fence.
    with driver.Graph(stream, driver.RELAXED) as graph:
        scratch = driver.allocate(8 * MIB)
        driver.copy(scratch, source, 4, stream)
        start(oakum.empty_cache).result(30)
        driver.copy(result, scratch, 4, stream)
        driver.free(scratch)
    oakum.empty_cache()
    graph.launch()
    driver.synchronize()
    assert driver.read(result, 4) == b"copy"


@isolated
def test_a_hog_stands_outside_the_limit_and_the_pool():
    oakum.install(limit="32MiB", adopt=True)
    with hog(leave="8MiB"):
        assert (oakum.gpu().memory().used, oakum.gpu().memory().free) == (0, 8 * MIB)
        assert take(foreign(), "plain", 16 * MIB)[0] == OUT_OF_MEMORY


@isolated
def test_legacy_ipc_is_refused_with_an_explanation():
    oakum.install(adopt=True)
    cuda, events = foreign(), record_events()
    assert cuda.cuIpcGetMemHandle(marked(cuda, 4 * MIB, b"x"))[0] != 0
    wait_until(lambda: events)
    [event] = events
    assert (event.kind, event.device) == ("ipc_refused", "cuda:0")
    assert "adopt" in event.details["text"]


@isolated
def test_past_the_limit_host_pages_stand_in_up_to_their_budget():
    oakum.install(limit="32MiB", spill="64MiB")
    cuda, events = foreign(), record_events()
    first = marked(cuda, 24 * MIB, b"card")
    assert oakum.gpu().memory().spilled == 0
    second = marked(cuda, 64 * MIB, b"host")  # It is larger than the whole limit.
    spilled = oakum.gpu().memory().spilled
    assert 56 * MIB <= spilled == simulator.live("host_page_bytes") <= 64 * MIB
    assert simulator.live("bytes") <= 32 * MIB
    assert take(cuda, "plain", 16 * MIB)[0] == OUT_OF_MEMORY
    assert has_mark(first, 24 * MIB, b"card")
    assert has_mark(second, 64 * MIB, b"host")
    assert "spilled to the host" in str(oakum.report())
    wait_until(lambda: sum(event.details["bytes"] for event in events) >= spilled)
    assert {(event.kind, event.device) for event in events} == {("spill", "cuda:0")}

    ok(cuda.cuMemFree(second))
    marked(cuda, 4 * MIB, b"fast")  # There is room on the card again, so it does not get the slow pages.
    oakum.empty_cache()
    assert oakum.gpu().memory().spilled == simulator.live("host_page_bytes") == 0


@isolated
def test_oakums_own_buffers_spill_when_the_card_is_full():
    events = record_events()
    oakum.configure(spill="32MiB")
    with hog(leave="8MiB"):
        buffer = oakum.allocate(32 * MIB)
        buffer.write(b"end", 32 * MIB - 3)
        assert (buffer.read(3, 32 * MIB - 3), buffer.device) == (b"end", oakum.gpu())
        assert oakum.gpu().memory().spilled >= 24 * MIB
        with raises(oakum.OutOfMemory):
            oakum.allocate(16 * MIB)
    wait_until(lambda: events)
    assert events[0].kind == "spill"


def test_a_spill_just_before_exit_is_logged():
    code = "import oakum; oakum.install(limit='8MiB'); kept = oakum.allocate('16MiB')"
    assert "spill on cuda:0" in run_python(code, gpus=1, env={"OAKUM_SPILL": "1 gb"}).stderr


@isolated
def test_a_forked_childs_events_are_its_own():
    oakum.install(limit="8MiB", spill="64MiB")
    events = record_events()
    with warnings.catch_warnings(action="ignore"):  # Python warns of any fork beside a thread.
        child = os.fork()
    if child == 0:
        try:
            marked(foreign(), 16 * MIB, b"x")
            wait_until(lambda: events)
        finally:
            os._exit(0 if events else 1)
    assert (os.waitpid(child, 0)[1], events) == (0, [])
