"""``install()`` and CuPy."""

import gc
import pickle
import sys
from types import SimpleNamespace

import pytest

import oakum
from support import driver, isolated

MIB = 1 << 20


def import_cupy(machine):
    """CuPy's runtime cannot start on the simulator, so there the hook's questions are answered for it."""
    import cupy

    if machine == "simulator":
        cupy.cuda.runtime.getDevice = lambda: driver.current_device() or 0
        cupy.cuda.get_current_stream = lambda index: cupy.cuda.Stream.null
        own_pool = SimpleNamespace(get_limit=lambda: own_pool.limit, used_bytes=lambda: 0, limit=0)
        own_pool.set_limit = lambda size: setattr(own_pool, "limit", size)
        cupy.cuda.set_allocator(None)
        cupy.get_default_memory_pool = lambda: own_pool
    return cupy


@isolated(on="none")
def test_cupy_is_routed_when_it_is_imported_later():
    import importlib.machinery
    import importlib.util

    oakum.install(pool="paged")
    oakum.install(pool="paged")
    assert importlib.util.find_spec("cupy").origin
    assert "cupy" not in sys.modules
    import cupy

    assert cupy.cuda.get_allocator().__name__ == "oakum_allocator"
    assert type(cupy.__loader__) is type(cupy.__spec__.loader) is importlib.machinery.SourceFileLoader


@isolated(on="none")
def test_an_import_that_failed_leaves_the_routing_due(tmp_path):
    from oakum.frameworks.imports import when_imported

    seen = []
    sys.path.append(str(tmp_path))
    when_imported("flaky", seen.append)
    (tmp_path / "flaky.py").write_text("import sys; sys.ready")
    with pytest.raises(AttributeError):
        import flaky
    sys.ready = True
    import flaky

    assert seen == [flaky]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"adopt": "no"}, ValueError, "adopt"),
        ({"spill": "lots"}, ValueError, "spill"),
        ({"limt": "1GiB"}, ValueError, "limt"),
        ({"reserve": "plenty"}, ValueError, "reserve"),
    ],
)
@isolated(on="none")
def test_what_cannot_be_done_is_refused_and_changes_nothing(settings, error, message):
    finders = list(sys.meta_path)
    with pytest.raises(error, match=message):
        oakum.install(limit="64MiB", **settings)
    assert sys.meta_path == finders
    assert oakum.cpu().memory().limit is None


@isolated(on=("simulator", "gpu"))
def test_cupys_arrays_live_in_the_pool_as_long_as_any_view(machine):
    cupy = import_cupy(machine)
    oakum.install(pool="paged")
    array = cupy.empty(4 * MIB, cupy.uint8)
    view = array[MIB:]
    with oakum.gpu(0):
        driver.write(view.data.ptr, b"view")
        del array
        assert oakum.gpu(0).memory().used == 4 * MIB
        assert driver.read(view.data.ptr, 4) == b"view"
    del view
    assert cupy.empty(0).data.ptr == oakum.gpu(0).memory().used == 0


@isolated(on=("simulator", "gpu"))
def test_out_of_memory_is_both_oakums_error_and_cupys(machine):
    cupy = import_cupy(machine)
    oakum.install(pool="paged", limit="64MiB")
    kept = cupy.empty(40 * MIB, cupy.uint8)
    for size, kind in {40 * MIB: oakum.OutOfMemory, 65 * MIB: oakum.TooLarge}.items():
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r"64\.0 MiB") as caught:
            cupy.empty(size, cupy.uint8)
        assert isinstance(caught.value, kind)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy), copy.device) == (kind, str(caught.value), "cuda:0")

    gc.disable()
    cycle = [kept]
    cycle.append(cycle)
    del kept, cycle
    assert cupy.empty(40 * MIB, cupy.uint8).size == 40 * MIB


@isolated(on=("simulator", "gpu"))
def test_cupys_own_limit_holds_on_the_pool(machine):
    cupy = import_cupy(machine)
    oakum.install(pool="paged")
    cupy.get_default_memory_pool().set_limit(size=32 * MIB)
    kept = cupy.empty(20 * MIB, cupy.uint8)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="CuPy's own limit of 32"):
        cupy.empty(20 * MIB, cupy.uint8)
    del kept
    assert cupy.empty(20 * MIB, cupy.uint8).size == 20 * MIB


@isolated(on=("none", "gpu"))
def test_cupy_keeps_its_allocator_unless_a_setting_asks_for_the_pool(machine):
    oakum.install(limit="512MiB")
    import cupy

    assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
    if machine == "gpu":
        assert cupy.cuda.runtime.ipcGetMemHandle(cupy.ones(MIB).data.ptr)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(600 * MIB, cupy.uint8)


@isolated(on="gpu")
def test_cupy_computes_on_the_pool_from_any_thread_and_stream():
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    oakum.install(pool="paged")
    import cupy

    values = np.random.default_rng(0).random((300, 300))

    def work(xp):
        array = xp.asarray(values)
        return float(xp.abs(xp.fft.rfft2(xp.sort(array @ array))).sum())

    def on_a_stream(_):
        with cupy.cuda.Stream(non_blocking=True):
            return work(cupy)

    with ThreadPoolExecutor(4) as threads:
        assert [work(cupy), *threads.map(on_a_stream, range(16))] == pytest.approx([work(np)] * 17)
        print(oakum.report())
        assert oakum.empty_cache() > 0
        memory = oakum.gpu(0).memory()
    print(memory)
    assert memory.peak > values.nbytes
    assert memory.used == memory.cached == cupy.get_default_memory_pool().total_bytes() == 0


@isolated(on="gpu")
def test_installing_late_keeps_cupys_arrays_and_frees_its_cache():
    import cupy

    earlier = cupy.full(MIB, 7, cupy.uint8)
    cupy.empty(64 * MIB, cupy.uint8)
    oakum.install(pool="paged")
    assert cupy.get_default_memory_pool().total_bytes() == MIB
    later = earlier + 1
    assert oakum.gpu(0).memory().used == MIB
    assert (later.get() == 8).all()


@isolated(on="gpu")
def test_the_pool_hears_of_cupys_captures_from_the_start():
    import cupy

    oakum.install(pool="paged")
    source, result = cupy.arange(MIB, dtype=cupy.float32), cupy.zeros(MIB, cupy.float32)
    cupy.add(source * 2, 1, out=result)  # Compiles the kernels, and leaves a freed block behind.
    result.fill(0)
    cupy.cuda.Device().synchronize()
    with pytest.raises(RuntimeError, match="default"):
        cupy.cuda.Stream.null.begin_capture()

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cupy.add(source * 2, 1, out=result)
        graph = stream.end_capture()
        oakum.empty_cache()
        graph.launch()
        assert (result.get() == source.get() * 2 + 1).all()
