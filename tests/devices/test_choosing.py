"""The current device: the default, ``with device:`` and ``use``, in threads and in tasks."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import oakum
from oakum import cpu, current, gpu
from support import driver, isolated


def in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def where():
    """Oakum's device, the one that an allocation lands on, and CUDA's."""
    return str(current()), str(oakum.allocate(1).device), driver.current_device()


@pytest.mark.parametrize(("text", "name"), [(" CPU ", "cpu"), ("gpu:1", "cuda:1"), ("", "cuda:0")])
@isolated(gpus=2)
def test_oakum_device_sets_the_default(text, name):
    os.environ["OAKUM_DEVICE"] = text
    assert where()[:2] == (name, name)


@isolated
def test_a_wrong_oakum_device_is_named_and_never_means_the_cpu():
    os.environ["OAKUM_DEVICE"] = "fastest"
    with pytest.raises(ValueError, match=r"OAKUM_DEVICE.*fastest"):
        current()
    os.environ["OAKUM_DEVICE"] = "cuda:7"
    with pytest.raises(oakum.NoDevice, match=r"cuda:7.*OAKUM_DEVICE"):
        oakum.allocate(1)
    oakum.set_default("cpu")
    assert oakum.allocate(1).device == cpu()


@isolated(gpus=2)
def test_the_default_reaches_every_thread_and_a_choice_only_its_own():
    assert where()[:2] == ("cuda:0", "cuda:0")
    oakum.set_default(gpu(1))
    assert where()[:2] == in_a_thread(where)[:2] == ("cuda:1", "cuda:1")
    oakum.use("gpu:0")
    assert where() == ("cuda:0", "cuda:0", 0)
    assert in_a_thread(where) == ("cuda:1", "cuda:1", None)


@isolated(gpus=2)
def test_blocks_nest_and_restore_also_after_an_error():
    with gpu(1) as entered:
        assert entered == gpu(1)
        with cpu():
            assert where() == ("cpu", "cpu", 1)
            with pytest.raises(KeyError), gpu(0):  # noqa: PT012
                assert where() == ("cuda:0", "cuda:0", 0)
                raise KeyError
            assert where() == ("cpu", "cpu", 1)
        assert where() == ("cuda:1", "cuda:1", 1)
    assert where() == ("cuda:0", "cuda:0", None)


@isolated(gpus=2)
def test_leaving_gpu_1_makes_no_context_on_gpu_0():
    from oakum.testing import simulator

    with gpu(1):
        buffer = oakum.allocate("1MiB")
    assert driver.current_device() is None
    in_a_thread(buffer.free)
    assert oakum.report().as_dict().keys() == {"cuda:1"}
    assert in_a_thread(oakum.empty_cache) >= 1 << 20
    assert gpu(0).empty_cache() == 0
    assert simulator.live("contexts_made", 0) == 0


@isolated(gpus=2)
def test_a_thread_that_may_have_run_cupy_on_gpu_0_keeps_that_context():
    import cupy  # noqa: F401

    from oakum.testing import contexts

    def after(block):
        block()
        return driver.current_device()

    def nest(*devices):
        if devices:
            with devices[0]:
                nest(*devices[1:])

    assert (after(lambda: nest(gpu(1))), contexts()) == (None, [1])
    for block in (lambda: nest(gpu(0)), lambda: nest(gpu(1), gpu(0)), oakum.guard(lambda: None)):
        assert in_a_thread(lambda block=block: after(block)) == 0


@isolated(gpus=2)
def test_leaving_restores_the_device_that_another_library_chose():
    driver.use(1)
    with gpu(0):
        assert driver.current_device() == 0
    assert driver.current_device() == 1


@isolated(gpus=2)
def test_use_inside_a_block_ends_with_the_block():
    with cpu():
        oakum.use(0)
        oakum.use(1)
        assert where() == ("cuda:1", "cuda:1", 1)
    assert where() == ("cuda:0", "cuda:0", None)


@isolated(gpus=2)
def test_two_tasks_cannot_hold_different_gpus_at_once():
    import asyncio

    async def visit(device):
        with device:
            await asyncio.sleep(0)
            return where()

    async def main():
        first, second = await asyncio.gather(visit(gpu(1)), visit(gpu(0)), return_exceptions=True)
        assert first == ("cuda:1", "cuda:1", 1)
        assert isinstance(second, oakum.InUse)
        assert "cannot choose cuda:0 while another task on its thread holds cuda:1" in str(second)
        assert await asyncio.create_task(visit(gpu(0))) == ("cuda:0", "cuda:0", 0)

    asyncio.run(main())
    assert driver.current_device() is None


@isolated(gpus=2)
def test_tasks_may_leave_their_blocks_in_any_order():
    import asyncio

    chance = random.Random(7)

    async def pause():
        for _ in range(chance.randrange(6)):
            await asyncio.sleep(0)

    async def visit(depth):
        before, device = current(), chance.choice([cpu(), gpu(1)])
        await pause()
        with device:
            if depth:
                await visit(depth - 1)
            await pause()
            assert current() == oakum.allocate(1).device == device
            assert device == cpu() or driver.current_device() == 1
        assert current() == before

    async def main():
        await asyncio.gather(*(visit(depth=2) for _ in range(100)))

    with gpu(0):
        asyncio.run(main())
        assert where() == ("cuda:0", "cuda:0", 0)
    assert driver.current_device() is None


@isolated(gpus=2)
def test_use_in_a_task_lasts_as_long_as_the_task():
    import asyncio

    async def settle(*devices):
        for device in devices:
            oakum.use(device)
        await asyncio.sleep(0)
        return where()

    async def main():
        assert await asyncio.create_task(settle(0, 1)) == ("cuda:1", "cuda:1", 1)
        assert await asyncio.create_task(settle(0)) == ("cuda:0", "cuda:0", 0)
        with pytest.raises(oakum.InUse):
            await asyncio.gather(settle(0), settle(1))

    asyncio.run(main())
    assert where() == ("cuda:0", "cuda:0", None)


@isolated
def test_a_block_that_ends_in_another_thread_says_so():
    def steps():
        with cpu():
            yield

    running = steps()
    in_a_thread(running.__next__)
    with pytest.raises(RuntimeError, match="must end in the thread where it began"):
        running.close()
    assert current() == gpu(0)


@isolated(on="gpu")
def test_pytorch_and_cupy_work_inside_a_block_and_after_it():
    import cupy
    import torch

    last = oakum.gpus()[-1]
    with last:
        assert last.xp is cupy
        assert cupy.cuda.Device().id == torch.cuda.current_device() == driver.current_device() == last.index
        array, tensor = cupy.ones(4), torch.ones(4, device="cuda")
        assert oakum.device(array.device) == oakum.device(tensor.device) == last
    assert oakum.to(array, "cpu").sum() == oakum.to(tensor, "cpu").sum() == 4
    assert oakum.report().as_dict().keys() == {str(last)}

    def inside_and_then_outside():
        with gpu(0):
            array = cupy.ones(4)
            array += 1
        array += 1  # The kernel is cached and nothing is allocated, so only the launch reaches CUDA.
        return array.get().tolist(), float((tensor + 1).sum())

    assert in_a_thread(inside_and_then_outside) == ([3] * 4, 8)
