"""``memory()``, ``empty_cache()`` and ``reset()`` of a device."""

import dataclasses

import pytest

import oakum
from oakum import gpu
from support import driver, isolated

MIB = 1 << 20


@isolated(gpus=2)
def test_memory_gives_the_pools_figures_and_the_devices():
    oakum.configure("gpu:1", limit="50%")
    before = gpu(1).memory()
    kept = oakum.allocate(8 * MIB, 1)
    oakum.allocate(16 * MIB, 1).free()
    after = gpu(1).memory()

    assert (after.used, after.peak, after.spilled) == (kept.size, 24 * MIB, 0)
    assert after.cached >= 16 * MIB
    assert before.free - after.free == after.used + after.cached
    assert (after.limit, after.total) == (128 * MIB, 256 * MIB)
    assert gpu(0).memory().limit is None
    assert str(after).startswith("8.0 MiB used")
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.used = 0


@isolated(gpus=2)
def test_emptying_returns_the_bytes_and_keeps_live_data():
    kept = oakum.allocate(4 * MIB, 0)
    kept.write(b"kept")
    devices = [gpu(0), gpu(1), oakum.cpu()]
    for device in devices:
        oakum.allocate(16 * MIB, device).free()
    cached = [device.memory().cached for device in devices]
    assert min(cached) >= 16 * MIB

    assert gpu(1).empty_cache() == cached[1]
    assert gpu(0).memory().cached == cached[0]
    assert oakum.empty_cache() == cached[0] + cached[2]
    assert oakum.empty_cache() == 0
    assert kept.read(4) == b"kept"


@isolated(on=("simulator", "gpu"))
def test_reset_drops_models_and_the_context_and_the_next_use_makes_new_ones():
    from oakum.testing import contexts

    model = oakum.per_device(lambda device: oakum.allocate(MIB))
    with oakum.cpu():
        on_cpu = model()
    model().write(b"old")
    gpu(0).reset()
    assert contexts() == []
    with oakum.cpu():
        assert model() is on_cpu

    model().write(b"new")
    assert (model().read(3), contexts(), gpu(0).memory().used) == (b"new", [0], MIB)


@isolated
def test_resetting_what_was_never_used_starts_nothing():
    from oakum.testing import simulator

    gpu(0).reset()
    oakum.cpu().reset()
    assert simulator.live("contexts_made") == 0


@isolated
def test_reset_refuses_while_a_buffer_is_live_even_when_forced():
    buffer = oakum.allocate(4)
    buffer.write(b"live")
    with pytest.raises(oakum.InUse, match=r"(?s)buffer.*Service\.restart"):
        gpu(0).reset(force=True)
    assert buffer.read() == b"live"


@isolated
def test_only_force_takes_the_context_from_another_library():
    from oakum.testing import contexts

    oakum.allocate(1)
    driver.retain(0)
    with pytest.raises(oakum.InUse, match=r"(?s)library.*Service\.restart"):
        gpu(0).reset()
    assert contexts() == [0]
    gpu(0).reset(force=True)
    assert contexts() == []


@isolated
def test_a_faulted_context_cannot_be_reset():
    from oakum.testing import simulator

    oakum.allocate(1)
    simulator.kill_context(0)
    with pytest.raises(oakum.ContextLost, match=r"ILLEGAL_ADDRESS.*Service\.restart"):
        gpu(0).reset(force=True)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("PyTorch", "import torch; array = torch.ones(2, device='cuda')"),
        ("CuPy", "import cupy; array = cupy.ones(2)"),
    ],
    ids=["torch", "cupy"],
)
@isolated(on="gpu")
def test_reset_refuses_under_a_framework_that_would_crash(name, start):
    scope = {}
    exec(start, scope)
    model = oakum.per_device(lambda device: object())
    built = model()
    with pytest.raises(oakum.InUse, match=rf"{name}.*Service\.restart"):
        gpu(0).reset(force=True)
    assert model() is built
    assert float(scope["array"].sum()) == 2


@isolated(gpus=2)
def test_a_handle_pool_lends_for_the_current_device():
    by_device = oakum.HandlePool(lambda device: [device], list.clear)
    plain = oakum.HandlePool(lambda: [driver.current_device()], list.clear)
    with oakum.gpu(1), by_device.borrow() as first, plain.borrow() as second, by_device.borrow(0) as third:
        assert (first, second, third) == ([gpu(1)], [1], [gpu(0)])
    with pytest.raises(TypeError, match="two functions"):
        oakum.HandlePool(list, None)
