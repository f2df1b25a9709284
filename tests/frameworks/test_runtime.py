"""The CUDA runtime's pending error."""

import pytest

from oakum.frameworks import clear_pending_error
from support import isolated


@isolated(on="none")
def test_clearing_loads_no_runtime():
    clear_pending_error()
    with open("/proc/self/maps") as maps:
        assert "libcudart" not in maps.read()


@isolated(on="gpu")
def test_another_librarys_failure_is_not_blamed_on_pytorch_once_cleared():
    import ctypes

    import torch

    ones = torch.ones(4, device="cuda")
    ones.add_(0)
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")

    def fail():
        assert runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 50)) == 2

    fail()
    with pytest.raises(RuntimeError, match="out of memory"):
        ones.add_(0)
    fail()
    clear_pending_error()
    assert ones.add_(0).sum() == 4
