"""``install(limit=...)``: other libraries keep ordinary memory, which is counted and held to the limit."""

import ctypes
import sys

import pytest

import oakum
from front.common import MIB, OUT_OF_MEMORY, ROUTES, foreign, holders, ok, on_gpu, take
from oakum.testing import contexts, simulator
from recovery.common import raises, record_events
from support import driver, isolated

POOL = "Oakum's pool"


@pytest.mark.parametrize("adopt", [False, True])
@pytest.mark.parametrize("per_thread", [0, 1])
@isolated
def test_every_route_is_counted_named_and_held_to_the_limit(adopt, per_thread):
    import os

    os.environ["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"] = str(per_thread)
    oakum.install(limit="100MiB", adopt=adopt)
    cuda = foreign()
    for route in ROUTES:
        code, give_back = take(cuda, route, 64 * MIB)
        assert (route, code, holders().get("cuda-bindings")) == (route, 0, 64 * MIB)
        assert {take(cuda, other, 64 * MIB)[0] for other in ROUTES} == {OUT_OF_MEMORY}, route
        with raises(oakum.OutOfMemory, "100.0 MiB"):
            oakum.allocate(64 * MIB)
        give_back()
        assert "cuda-bindings" not in holders(), route
    oakum.empty_cache()
    assert simulator.live("bytes") == 0


@isolated
def test_counted_memory_is_the_drivers_own():
    oakum.install(limit="100MiB")
    cuda = foreign()
    address = ok(cuda.cuMemAlloc(8 * MIB))
    ok(cuda.cuIpcGetMemHandle(address))
    assert (simulator.live("allocations"), oakum.gpu().memory().used) == (1, 0)


@isolated(gpus=2)
def test_free_and_total_are_clamped_to_each_gpus_limit():
    oakum.install(limit="25%")
    oakum.configure(1, limit="32MiB")
    cuda = foreign(0)
    ok(cuda.cuMemAlloc(24 * MIB))
    assert ok(cuda.cuMemGetInfo()) == [40 * MIB, 64 * MIB]
    assert [ok(cuda.cuDeviceTotalMem(index)) for index in (0, 1)] == [64 * MIB, 32 * MIB]
    assert contexts() == [0]
    assert ok(foreign(1).cuMemGetInfo()) == [32 * MIB, 32 * MIB]
    assert oakum.gpu(0).memory().total == 256 * MIB
    oakum.configure(limit=None)
    assert ok(foreign(0).cuMemGetInfo()) == [232 * MIB, 256 * MIB]


@isolated
def test_the_pools_cache_goes_before_a_library_is_refused():
    oakum.install(limit="64MiB")
    cuda, kept = foreign(), oakum.allocate(16 * MIB)
    for route in ROUTES:
        oakum.allocate(48 * MIB).free()
        assert oakum.gpu().memory().cached == 48 * MIB
        code, give_back = take(cuda, route, 32 * MIB)
        assert (route, code) == (route, 0)
        assert simulator.live("bytes") <= 64 * MIB
        give_back()
    assert take(cuda, "plain", 50 * MIB)[0] == OUT_OF_MEMORY
    kept.free()


@isolated
def test_what_the_driver_refuses_is_not_counted():
    oakum.install(limit="64MiB")
    cuda = foreign()
    names = (
        "cuMemAlloc",
        "cuMemAllocPitch",
        "cuMemAllocManaged",
        "cuMemAllocAsync",
        "cuMemAllocFromPoolAsync",
    )
    for route, name in zip(ROUTES, (*names, "cuMemCreate"), strict=True):
        simulator.fail(name, error=999)
        assert take(cuda, route, 64 * MIB)[0] == 999
    assert cuda.cuMemAlloc(0)[0] == 1
    assert cuda.cuMemAlloc(2**64 - 1)[0] == OUT_OF_MEMORY
    assert ok(cuda.cuMemGetInfo()) == [64 * MIB] * 2


@isolated
def test_pages_count_until_their_last_handle_and_mapping_have_gone():
    oakum.install(limit="64MiB")
    cuda, size = foreign(), 32 * MIB
    pages = ok(cuda.cuMemCreate(size, on_gpu(cuda, cuda.CUmemAllocationProp()), 0))
    address = ok(cuda.cuMemAddressReserve(size, 0, 0, 0))
    ok(cuda.cuMemMap(address, size, 0, pages, 0))
    ok(cuda.cuMemRelease(pages))
    assert holders()["cuda-bindings"] == size
    pages = ok(cuda.cuMemRetainAllocationHandle(int(address)))
    ok(cuda.cuMemUnmap(address, size))
    assert holders()["cuda-bindings"] == size
    ok(cuda.cuMemRelease(pages))
    assert holders() == {}
    assert (
        driver.refusal("cuMemCreate", ..., 128 * MIB, (ctypes.c_int * 8)(1, 0, 3, 0), 0) == 0
    )  # On the host.


@isolated
def test_what_a_drivers_pool_keeps_idle_stays_within_the_limit():
    oakum.install(limit="96MiB")
    cuda = foreign()
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ok(cuda.cuMemPoolSetAttribute(ok(cuda.cuDeviceGetMemPool(0)), threshold, cuda.cuuint64_t(2**64 - 1)))
    for _ in range(3):
        code, give_back = take(cuda, "ordered", 64 * MIB)
        assert code == 0
        give_back()
    take(cuda, "plain", 64 * MIB)
    assert simulator.live("bytes") <= 96 * MIB


@pytest.mark.parametrize("adopt", [False, True])
@isolated
def test_memory_that_went_with_its_context_stops_counting(adopt):
    oakum.install(limit="64MiB", adopt=adopt)
    cuda = foreign()
    ok(cuda.cuMemAlloc(48 * MIB))
    ok(cuda.cuDevicePrimaryCtxReset(0))
    code, give_back = take(foreign(), "plain", 48 * MIB)
    assert code == 0
    give_back()

    context = ok(cuda.cuCtxCreate(None, 0, 0))
    ok(cuda.cuMemAlloc(48 * MIB))
    assert take(cuda, "plain", 48 * MIB)[0] == OUT_OF_MEMORY
    ok(cuda.cuCtxDestroy(context))
    assert take(cuda, "plain", 48 * MIB)[0] == 0


@pytest.mark.parametrize("adopt", [False, True])
@isolated
def test_racing_threads_never_pass_the_limit_together(adopt):
    import random
    from concurrent.futures import ThreadPoolExecutor

    oakum.install(limit="64MiB", adopt=adopt)
    foreign()

    def churn(seed):
        cuda, choose, codes = foreign(), random.Random(seed), set()
        for _ in range(150):
            code, give_back = take(
                cuda, choose.choice(["plain", "pitched", "pages"]), choose.choice([2, 40]) * MIB
            )
            codes.add(code)
            assert simulator.live("bytes") <= 64 * MIB
            if code == 0:
                give_back()
        return codes

    with ThreadPoolExecutor(4) as threads:
        assert {0} <= set().union(*threads.map(churn, range(4))) <= {0, OUT_OF_MEMORY}
    assert holders() == {}


@pytest.mark.parametrize("adopt", [False, True])
@isolated
def test_the_guard_and_the_report_blame_the_library_that_holds_the_limit(adopt):
    oakum.install(limit="64MiB", adopt=adopt)
    ok(foreign().cuMemAlloc(48 * MIB))
    kept = oakum.allocate(4 * MIB)
    assert holders() == {"cuda-bindings": 48 * MIB, POOL: kept.size}
    with raises(oakum.OutOfMemory, "leaves the pool 12.0 MiB", "cuda-bindings holds 48.0 MiB"):
        oakum.guard(oakum.allocate)(32 * MIB)


@isolated
def test_installing_after_oakums_own_first_use_counts_what_came_before():
    oakum.configure(limit="64MiB")
    oakum.allocate(MIB).free()
    cuda = foreign()
    code, give_back = take(cuda, "plain", 100 * MIB)  # Nothing binds it yet.
    assert code == 0
    oakum.install()
    assert take(cuda, "plain", 2 * MIB)[0] == OUT_OF_MEMORY
    give_back()
    assert take(cuda, "plain", 2 * MIB)[0] == 0


@isolated
def test_installing_starts_nothing_and_leaves_fork_usable():
    import os

    oakum.install(limit="64MiB")
    assert simulator.calls("cuInit") == 0
    if (child := os.fork()) == 0:
        os._exit(take(foreign(), "plain", 100 * MIB)[0])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == OUT_OF_MEMORY


@isolated
def test_coming_too_late_says_what_to_do_and_changes_nothing():
    cuda, finders = foreign(), list(sys.meta_path)
    for settings in ({"limit": "64MiB"}, {"adopt": True}, {"spill": "1GiB", "limit": "64MiB"}):
        with raises(oakum.Unavailable, "too late", "cuda-bindings", "before importing", "oakum run"):
            oakum.install(**settings)
    assert (sys.meta_path, oakum.gpu().memory().limit) == (finders, None)
    events = record_events()
    oakum.install()
    oakum.install(limit=None, spill=0)
    assert (take(cuda, "plain", 100 * MIB)[0], events) == (0, [])


@isolated
def test_with_only_cupy_imported_a_late_limit_holds_cupy_and_says_so_once():
    import cupy

    driver.library()  # As importing CuPy does where its libraries need the driver.
    events = record_events()
    with raises(oakum.Unavailable, "too late", "CuPy"):
        oakum.install(adopt=True)
    oakum.install(limit="64MiB")
    oakum.install(limit="32MiB")
    assert cupy.cuda.get_allocator().__name__ == "oakum_allocator"
    assert oakum.gpu().memory().limit == 32 * MIB
    [event] = events
    assert (event.kind, event.reason) == ("partial_limit", "too_late")


@isolated(on="none")
def test_with_no_gpu_every_option_is_accepted():
    oakum.install(limit="1GiB", adopt=True, spill="1GiB")
    assert (oakum.sleep().parked, oakum.wake(), oakum.allocate(8).device) == (0, 0, oakum.cpu())


@isolated
def test_a_services_limit_binds_other_libraries_even_when_they_are_preloaded(tmp_path):
    (tmp_path / "eager.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1')")
    sys.path.append(str(tmp_path))

    def load(device):
        cuda = foreign()
        ok(cuda.cuMemAlloc(8 * MIB))
        take(cuda, "plain", 8 * MIB)[1]()  # The standby will need room for this too.

        def try_for(size):
            code, give_back = take(cuda, "plain", size)
            return code or give_back() or 0

        return try_for

    with oakum.Service(load, standby=1, limit="100MiB", preload=["eager"]) as service:
        service.wait_ready(60)
        # The standby has 18 MiB to load in, and the worker's own model takes 8.
        assert [service(size * MIB) for size in (74, 76)] == [0, OUT_OF_MEMORY]
