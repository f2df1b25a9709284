"""The stand-ins for cuBLAS and its kin."""

import ctypes

import pytest

from oakum.testing import simulator
from support import driver, isolated

# The file, how its functions are named, a handle's MiB, and the status for a failed allocation.
LIBRARIES = {
    "cublas": ("libcublas.so.13", "cublas{}_v2", 64, 3),
    "cublaslt": ("libcublasLt.so.13", "cublasLt{}", 1, 3),
    "cudnn": ("libcudnn.so.9", "cudnn{}", 9, 4004),
    "cusolver": ("libcusolver.so.12", "cusolverDn{}", 1, 2),
    "cusparse": ("libcusparse.so.12", "cusparse{}", 1, 2),
}


@pytest.mark.parametrize("kind", LIBRARIES)
@isolated(gpus=2)
def test_a_handle_takes_memory_keeps_its_stream_and_pins_the_context(kind):
    file, pattern, mib, allocation_failed = LIBRARIES[kind]
    library, handle, bound = ctypes.CDLL(file), ctypes.c_void_p(), ctypes.c_void_p()

    def call(action, *arguments):
        return getattr(library, pattern.format(action))(*arguments)

    with driver.context(1):
        everything = driver.allocate(driver.free_memory())
        assert call("Create", ctypes.byref(handle)) == allocation_failed
        driver.free(everything)
        simulator.fail(pattern.format("Create"), error=13)
        assert [call("Create", ctypes.byref(handle)) for _ in range(2)] == [13, 0]
        assert (simulator.live(kind, 1), simulator.live("bytes", 1)) == (1, mib << 20)
        if kind != "cublaslt":
            stream = driver.create_stream()
            assert call("SetStream", handle, ctypes.c_void_p(stream)) == 0
            assert (call("GetStream", handle, ctypes.byref(bound)), bound.value) == (0, stream)
        assert call("Destroy", handle) == 0
    assert (simulator.live(kind), simulator.live("bytes")) == (0, 0)
    assert [simulator.live("contexts", index) for index in (0, 1)] == [0, 1]


@isolated
def test_cusolver_starts_deterministic_and_refuses_a_mode_that_it_lacks():
    library, handle, mode = ctypes.CDLL("libcusolver.so.12"), ctypes.c_void_p(), ctypes.c_int()
    with driver.context(0):
        assert library.cusolverDnCreate(ctypes.byref(handle)) == 0
        assert (library.cusolverDnGetDeterministicMode(handle, ctypes.byref(mode)), mode.value) == (0, 1)
        assert [library.cusolverDnSetDeterministicMode(handle, each) for each in range(4)] == [3, 0, 0, 3]
