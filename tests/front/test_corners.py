"""Where the limit, sleep and resets meet."""

import resource

import oakum
from front.common import MIB, OUT_OF_MEMORY, foreign, holders, marked, ok, take
from oakum.testing import simulator
from recovery.common import raises
from support import driver, isolated


@isolated
def test_memory_that_the_drivers_pool_keeps_counts_until_somebody_needs_it():
    oakum.install(limit="64MiB")
    cuda = foreign()
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ok(cuda.cuMemPoolSetAttribute(ok(cuda.cuDeviceGetDefaultMemPool(0)), threshold, cuda.cuuint64_t(1 << 63)))
    for _ in range(2):
        take(cuda, "ordered", 64 * MIB)[1]()
        assert holders()["Idle in the driver's pools"] == 64 * MIB
    ok(cuda.cuMemPoolTrimTo(ok(cuda.cuDeviceGetDefaultMemPool(0)), 0))
    assert "Idle in the driver's pools" not in holders()
    take(cuda, "ordered", 64 * MIB)[1]()
    kept = oakum.allocate(64 * MIB)
    assert simulator.live("bytes") == kept.size


@isolated(gpus=2)
def test_a_pools_memory_counts_on_its_own_gpu_whatever_the_stream():
    oakum.install(limit="64MiB")
    cuda = foreign(1)
    assert take(cuda, "plain", 64 * MIB)[0] == 0
    pool = ok(cuda.cuDeviceGetDefaultMemPool(1))
    foreign(0)
    assert cuda.cuMemAllocFromPoolAsync(64 * MIB, pool, 0)[0] == OUT_OF_MEMORY


@isolated
def test_a_forced_reset_frees_the_limit_too():
    oakum.install(limit="64MiB")
    assert take(foreign(), "plain", 60 * MIB)[0] == 0
    oakum.gpu().reset(force=True)
    assert oakum.allocate(32 * MIB).size == 32 * MIB


@isolated
def test_what_is_freed_during_a_sleep_needs_no_room_to_wake():
    dropped, kept = oakum.allocate(200 * MIB), oakum.allocate(4 * MIB)
    kept.write(b"kept")
    oakum.sleep()
    dropped.free()
    oakum.configure(limit="64MiB")
    assert oakum.wake() == 4 * MIB
    assert kept.read(4) == b"kept"
    oakum._native.check_pool(0)


@isolated
def test_a_sleep_that_fails_half_way_leaves_the_gpu_awake():
    oakum.install(limit="16MiB", spill="1GiB")
    cuda = foreign()
    first = marked(cuda, 14 * MIB, b"a")
    oakum.sleep(), oakum.wake()  # So that its threads and pinned buffer exist.
    marked(cuda, 900 * MIB, b"b")
    with open("/proc/self/statm") as figures:
        addresses = int(figures.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (addresses + 400 * MIB, resource.RLIM_INFINITY))
    with raises(oakum.OutOfMemory, "Nothing was changed"):
        oakum.sleep()
    assert driver.read(first, 1) == b"a"
