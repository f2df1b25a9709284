"""Each framework's arrays: recognising, joining and moving them."""

import sys

import pytest

import oakum
from oakum.frameworks import adapter_for
from support import isolated


def test_arrays_are_recognised_and_joined_in_order():
    import numpy as np
    import torch

    for name, whole in {
        "NumPy": np.arange(10).reshape(5, 2),
        "PyTorch": torch.arange(10).reshape(5, 2),
    }.items():
        adapter = adapter_for(whole)
        joined = adapter.join([whole[:2], whole[2:]])
        assert (adapter.name, type(joined), joined.tolist()) == (name, type(whole), whole.tolist())
    masked = np.ma.masked_equal([1, 2, 3], 2)
    assert adapter_for(masked).join([masked[:1], masked[1:]]).tolist() == [1, None, 3]
    assert adapter_for([1]) is adapter_for(np.float32(1)) is None


@isolated
def test_nothing_imports_a_framework_for_the_user():
    with oakum.gpu(0):
        oakum.install()
        oakum.to({"size": [1, object()]})
        oakum.allocate(1)
        oakum.report()
        oakum.empty_cache()
    oakum.gpu(0).reset()
    assert not {"numpy", "cupy", "torch", "jax"} & sys.modules.keys()


@isolated
def test_a_missing_cupy_is_named_and_what_cannot_move_is_never_changed():
    import numpy as np

    sys.modules["cupy"] = None
    for use in (lambda: oakum.gpu(0).xp, lambda: oakum.to(np.ones(2))):
        with pytest.raises(oakum.Unavailable, match=r"need CuPy.*oakum doctor"):
            use()
    labels = [np.array(["cat"]), np.array([None]), np.array(["2020-01-01"], "M8[D]")]
    assert oakum.to(labels) is labels
    with pytest.raises(TypeError, match="lose its mask"):
        oakum.to(np.ma.masked_equal([1, 2], 2))


@isolated
def test_frameworks_that_are_imported_but_cannot_use_the_gpu_are_no_obstacle():
    import cupy  # noqa: F401
    import torch

    oakum.allocate(1)
    assert oakum.empty_cache() > 0
    assert not {"CuPy", "PyTorch"} & oakum.report().as_dict()["cuda:0"]["holders"].keys()
    oakum.gpu(0).reset(force=True)
    if not torch.backends.cuda.is_built():
        with pytest.raises(oakum.Unavailable, match="built without CUDA"):
            oakum.to(torch.ones(2))


@isolated(on="gpu", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
def test_every_frameworks_arrays_go_to_the_gpu_and_back():
    jax = pytest.importorskip("jax")
    pytest.importorskip("transformers")
    import cupy
    import numpy as np
    import torch
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    host = {
        "numpy": values.T,
        "big-endian": values.astype(">f4"),
        "torch": torch.tensor(values),
        "jax": jax.device_put(values, jax.devices("cpu")[0]),
        "batch": BatchEncoding({"input_ids": torch.tensor(values)}),
        "output": BaseModelOutput(last_hidden_state=torch.tensor(values)),
    }
    there = oakum.to(host)
    assert type(there["numpy"]) is type(there["big-endian"]) is cupy.ndarray
    assert (type(there["batch"]), type(there["output"])) == (BatchEncoding, BaseModelOutput)
    tensors = there["torch"], there["batch"].input_ids, there["output"].last_hidden_state
    for array in (there["numpy"], there["jax"], *tensors):
        assert oakum.device(array.device) == oakum.gpu(0)
    assert not host["batch"].input_ids.is_cuda
    assert oakum.to(there) is there

    back = oakum.to(there, "cpu")
    assert oakum.device(back["jax"].device) == oakum.device(back["torch"].device) == oakum.cpu()
    for name in ("numpy", "big-endian", "torch", "jax"):
        assert (type(back[name]), back[name].tolist()) == (type(host[name]), host[name].tolist())
        array = there[name]
        assert adapter_for(array).join([array[:1], array[1:]]).tolist() == host[name].tolist()


@isolated(on="gpu")
def test_empty_cache_reaches_pytorch_cupy_and_other_threads_fft_plans():
    from concurrent.futures import ThreadPoolExecutor

    import cupy
    import torch

    from oakum.memory.caches import live_bytes

    def plans():
        return cupy.fft.config.get_plan_cache().get_curr_size()

    kept = torch.full((1 << 22,), 7, device="cuda")
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    pool = cupy.get_default_memory_pool()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: cupy.fft.rfft2(cupy.ones((3000, 3001), cupy.float32)).shape).result()
        assert thread.submit(plans).result() > 0
        expected = pool.total_bytes() + (1 << 28)
        print(f"FFT plans hold {pool.used_bytes()} bytes", oakum.report(), sep="\n")
        assert oakum.report().as_dict()["cuda:0"]["holders"]["CuPy"]["live"] == 0

        assert oakum.empty_cache() == expected
        assert thread.submit(plans).result() == pool.total_bytes() == 0
        assert live_bytes(0) == torch.cuda.memory_reserved() == kept.nbytes
        assert thread.submit(lambda: cupy.fft.fft(cupy.ones(8))[0].item()).result() == 8
    assert kept.eq(7).all()
