"""What the pool and the handles do when their context is reset, by anyone, or faults."""

import pytest

import oakum
from oakum import _native, testing
from support import driver, isolated

MiB = 1 << 20
BOTH = ("simulator", "gpu")


@isolated(on=BOTH)
def test_everything_works_again_after_a_reset():
    gpu = oakum.gpu()
    for kind in ("paged", "naive"):
        oakum.configure(pool=kind)
        oakum.allocate(MiB, pinned=True)
        oakum.allocate(MiB).write(b"old")
        gpu.reset()
        assert testing.contexts() == []
        buffer = oakum.allocate(MiB)
        buffer.write(b"new")
        assert buffer.read(3) == b"new"
        with pytest.raises(oakum.InUse, match=r"1\.0 MiB of buffers are live"):
            gpu.reset(force=True)
        del buffer


@isolated(on=BOTH)
def test_a_borrowed_handle_stops_a_reset_and_idle_ones_do_not():
    with oakum.handle("cublas"), pytest.raises(oakum.InUse, match="1 handle is still borrowed"):
        oakum.gpu().reset(force=True)
    with pytest.raises(oakum.InUse, match="another library holds its context"):
        oakum.gpu().reset()
    oakum.gpu().reset(force=True)
    assert testing.contexts() == []
    with oakum.handle("cublas") as handle:
        assert handle


@isolated(on=BOTH)
def test_after_another_librarys_reset_pages_survive_and_the_rest_raises():
    destroyed = []
    plans = oakum.HandlePool(object, destroyed.append)
    paged, pinned = oakum.allocate(MiB), oakum.allocate(MiB, pinned=True)
    paged.write(b"kept")
    oakum.configure(pool="naive")
    plain = oakum.allocate(MiB)
    oakum.allocate(MiB)
    with oakum.handle("cublas"), plans.borrow() as old_plan:
        pass

    driver.call("cuDevicePrimaryCtxReset_v2", 0)
    assert paged.read(4) == b"kept"
    for use in (plain.read, plain.__dlpack__, pinned.read, lambda: memoryview(pinned)):
        with pytest.raises(oakum.ContextLost, match="another library reset cuda:0"):
            use()
    oakum.allocate(MiB).write(bytes(MiB))
    with oakum.handle("cublas"), plans.borrow() as plan:
        assert plan is not old_plan
    for buffer in (paged, pinned, plain):
        buffer.free()
    oakum.empty_cache()
    assert destroyed == [plan]
    assert _native.pool_memory(0)[:2] == _native.pool_memory(_native.CPU)[:2] == (0, 0)
    _native.check_pool(0)


@isolated(on=BOTH)
def test_after_a_fault_use_raises_and_freeing_does_not():
    buffer = oakum.allocate(MiB)
    with oakum.handle("cublas"), pytest.raises(oakum.ContextLost):
        testing.fault()
    for use in (buffer.read, lambda: oakum.allocate(1), oakum.handle("cublas").__enter__, oakum.gpu().reset):
        with pytest.raises(oakum.ContextLost, match="ILLEGAL_ADDRESS"):
            use()
    buffer.free()
    assert oakum.empty_cache() == 0
    assert oakum.allocate(1, "cpu").size == 1
