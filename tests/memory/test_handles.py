import ctypes
import gc
import itertools
import statistics
import subprocess
import threading

import pytest

import oakum
from oakum.testing import hog, simulator
from support import driver, isolated, run_python

MiB = 1 << 20
LIBRARIES = ["cublas", "cublaslt", "cudnn", "cusolver", "cusparse"]


def in_waves(function, waves, width=4):
    for _ in range(waves):
        threads = [threading.Thread(target=function) for _ in range(width)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


@isolated(on=("simulator", "gpu"))
def test_a_handle_has_one_borrower_and_is_then_reused():
    for library in LIBRARIES:
        with oakum.handle(library) as first, oakum.handle(f" {library.upper()} ") as second:
            # cuBLASLt's handle holds no stream or workspace, and the real library gives all callers one.
            assert first != second or library == "cublaslt", library
        with oakum.handle(library) as again:
            assert again in (first, second)


def test_the_simulator_keeps_its_stand_ins_where_nvidias_libraries_are_installed(tmp_path):
    (tmp_path / "lib").mkdir()
    build = ["cc", "-shared", "-x", "c", "-", "-Wl,-soname,libcublas.so.13"]
    subprocess.run([*build, "-o", tmp_path / "lib" / "libcublas.so.13"], input=b"int unusable;", check=True)
    code = "import oakum\nwith oakum.handle('cublas'): print(oakum.gpu(0).memory().free >> 20)"
    assert run_python(code, gpus=1, env={"CONDA_PREFIX": tmp_path}).stdout == "192\n"


@isolated
def test_making_and_destroying_handles_leaves_nothing_on_the_heap():
    class Heap(ctypes.Structure):
        _fields_ = [
            ("before", ctypes.c_size_t * 7),
            ("used", ctypes.c_size_t),
            ("after", ctypes.c_size_t * 2),
        ]

    mallinfo2 = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.CDLL(None)))

    def used_after(count):
        for _ in range(count):
            with oakum.handle("cusparse"):
                pass
            oakum.empty_cache()
        return mallinfo2().used

    # A leak shows in every round. The thread that listens for neighbours takes its buffer in any one.
    readings = [used_after(count) for count in (100, *[3000] * 5)]
    assert statistics.median(after - before for before, after in itertools.pairwise(readings)) < 32_000


@isolated
def test_cudnns_handles_which_leak_when_destroyed_are_kept_until_a_reset():
    for _ in range(3):
        with oakum.handle("cudnn"):
            pass
        assert oakum.empty_cache() == 0
        with hog(), pytest.raises(oakum.OutOfMemory):
            oakum.allocate(4 * MiB)
    assert (simulator.calls("cudnnCreate"), simulator.calls("cudnnDestroy")) == (1, 0)
    oakum.gpu().reset(force=True)
    assert simulator.calls("cudnnDestroy") == 1


@isolated
def test_handles_outlive_their_threads():
    together = threading.Barrier(4)

    def borrow():
        with oakum.handle("cublas"):
            together.wait()

    in_waves(borrow, 25)
    assert (simulator.calls("cublasCreate"), simulator.calls("cublasDestroy")) == (4, 0)


@isolated(on=("simulator", "gpu"))
def test_a_handle_is_bound_to_its_borrowers_stream():
    driver.use()
    for stream in (driver.create_stream(), None, driver.create_stream()):
        with oakum.handle("cublas", stream) as handle:
            bound = ctypes.c_void_p()
            ctypes.CDLL("libcublas.so.13").cublasGetStream_v2(ctypes.c_void_p(handle), ctypes.byref(bound))
            assert bound.value == stream


@isolated(gpus=2)
def test_each_gpu_has_its_own_handles_and_emptying_frees_only_idle_ones():
    with oakum.gpu(1), oakum.handle("cublas") as idle:
        pass
    assert simulator.live("contexts_made", 0) == 0
    with oakum.handle("cublas") as borrowed:
        assert borrowed != idle
        assert oakum.empty_cache() == 64 * MiB
        assert (simulator.live("cublas", 0), simulator.live("cublas", 1)) == (1, 0)


@isolated
def test_handles_and_the_pool_make_room_for_each_other():
    oakum.allocate(220 * MiB)
    with oakum.handle("cublas"):
        assert oakum.gpu().memory().cached == 0
    kept = oakum.allocate(220 * MiB)
    assert simulator.live("cublas") == 0
    with (
        pytest.raises(oakum.OutOfMemory, match=r"cublas handle on cuda:0: only 36\.0 MiB"),
        oakum.handle("cublas"),
    ):
        pass
    assert kept.size == oakum.gpu().memory().used


@isolated
def test_a_request_above_the_limit_costs_no_handle():
    oakum.configure(limit="8MiB")
    with oakum.handle("cublas"):
        pass
    with pytest.raises(oakum.TooLarge):
        oakum.allocate(16 * MiB)
    assert simulator.live("cublas") == 1


@isolated
def test_a_reset_drops_idle_handles_that_own_buffers():
    workspaces = oakum.HandlePool(lambda: oakum.allocate(MiB), oakum.Buffer.free)
    with workspaces.borrow():
        pass
    oakum.gpu().reset()
    assert simulator.live("contexts") == 0


@isolated
def test_a_wrong_library_or_device_is_refused():
    with pytest.raises(ValueError, match='Unknown library "cufft"'), oakum.handle("cufft"):
        pass
    with oakum.cpu(), pytest.raises(oakum.NoDevice, match="needs a GPU"), oakum.handle("cublas"):
        pass


@isolated(gpus=2)
def test_a_users_handles_are_made_and_destroyed_on_their_own_device():
    numbers, destroyed = itertools.count(), []
    pool = oakum.HandlePool(
        lambda: (next(numbers), driver.current_device()),
        lambda handle: destroyed.append((handle, driver.current_device())),
    )
    with pool.borrow(1) as first, pool.borrow(1) as second, pool.borrow(0) as third:
        assert [first, second, third] == [(0, 1), (1, 1), (2, 0)]
    with pytest.raises(KeyError), pool.borrow(1) as again:
        raise KeyError
    assert again is first

    oakum.gpu(1).empty_cache()
    assert sorted(destroyed) == [(first, 1), (second, 1)]
    del pool
    assert destroyed[2:] == [(third, 0)]


@isolated
def test_a_pool_that_its_own_functions_refer_to_is_collected():
    destroyed = []

    class Owner:
        def __init__(self):
            self.pool = oakum.HandlePool(self.create, self.destroy)

        def create(self):
            return "handle"

        def destroy(self, handle):
            destroyed.append(handle)

    with Owner().pool.borrow():
        pass
    gc.collect()
    assert destroyed == ["handle"]


@isolated
def test_a_users_creation_that_runs_out_of_memory_is_tried_again_after_emptying():
    def create():
        try:
            return driver.allocate(64 * MiB)
        except driver.DriverError:
            raise RuntimeError("CUDA error: out of memory") from None

    oakum.allocate(100 * MiB)
    with hog(leave=0), oakum.HandlePool(create, driver.free).borrow() as address:
        assert address
        assert oakum.gpu().memory().cached == 0


@pytest.mark.whole_card
@isolated(on="gpu")
def test_a_thousand_short_threads_share_four_real_handles():
    import numpy

    with oakum.handle("cublas"), oakum.handle("cudnn"):
        cublas, cudnn = ctypes.CDLL("libcublas.so.13"), ctypes.CDLL("libcudnn.so.9")
    pointer, two, three = ctypes.c_void_p, ctypes.c_float(2), ctypes.c_float(3)
    shape = pointer()
    assert cudnn.cudnnCreateTensorDescriptor(ctypes.byref(shape)) == 0
    assert cudnn.cudnnSetTensor4dDescriptor(shape, 0, 0, 1, 1, 1, 256) == 0
    values = numpy.arange(256, dtype="float32")
    seen, answers, together = {"cublas": set(), "cudnn": set()}, [], threading.Barrier(4)

    def work():
        with oakum.gpu(), oakum.handle("cublas") as blas, oakum.handle("cudnn") as dnn:
            together.wait(30)
            buffer = oakum.allocate(values.nbytes)
            buffer.write(values)
            assert cublas.cublasSscal_v2(pointer(blas), 256, ctypes.byref(two), pointer(buffer.ptr), 1) == 0
            assert cudnn.cudnnScaleTensor(pointer(dnn), shape, pointer(buffer.ptr), ctypes.byref(three)) == 0
            answers.append(buffer.read() == (values * 6).tobytes())
            seen["cublas"].add(blas)
            seen["cudnn"].add(dnn)

    in_waves(work, 5)
    early = oakum.gpu().memory().free
    in_waves(work, 245)
    drift = early - oakum.gpu().memory().free
    released = oakum.empty_cache()
    print(f"{len(answers)} threads, {[len(made) for made in seen.values()]} handles, {drift=}, {released=}")
    assert answers == [True] * 1000
    assert [len(handles) for handles in seen.values()] == [4, 4]
    assert drift == 0
    assert released >= 4 * 8 * MiB


@isolated(on="gpu")
def test_a_kept_cudnn_handle_whose_memory_was_adopted_works_after_a_sleep():
    import numpy

    oakum.install(adopt=True)
    values, shape = numpy.arange(256, dtype="float32"), ctypes.c_void_p()
    buffer = oakum.allocate(values.nbytes)
    buffer.write(values)
    for _ in range(3):
        with oakum.handle("cudnn") as handle:
            cudnn, two = ctypes.CDLL("libcudnn.so.9"), ctypes.byref(ctypes.c_float(2))
            assert cudnn.cudnnCreateTensorDescriptor(ctypes.byref(shape)) == 0
            assert cudnn.cudnnSetTensor4dDescriptor(shape, 0, 0, 1, 1, 1, 256) == 0
            assert (
                cudnn.cudnnScaleTensor(ctypes.c_void_p(handle), shape, ctypes.c_void_p(buffer.ptr), two) == 0
            )
        assert oakum.sleep().parked > 0
    assert buffer.read() == (values * 8).tobytes()
    oakum.sleep()
    buffer.free()
    oakum.gpu().reset(force=True)
