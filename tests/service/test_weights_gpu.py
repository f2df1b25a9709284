"""Shared weights on a GPU. CuPy cannot compute on the simulator, but its arrays can lie in memory there."""

import contextlib
import ctypes
import itertools
import logging
import random
import signal
import time

import pytest

import oakum
from oakum import _native
from oakum.service import weights
from oakum.service.weights import channel, moving, shared_weights
from service.weights_rig import MiB, Rig, descriptors, die, never, watch_least_free
from support import driver, isolated

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
CARD = 256 * MiB


def content(size, seed=0):
    return (random.Random(seed).randbytes(4099) * (size // 4099 + 1))[:size]


def array_of(size, seed=0, device=None):
    import cupy

    buffer = oakum.allocate(size, device)
    buffer.write(content(size, seed))
    memory = cupy.cuda.UnownedMemory(buffer.ptr, size, buffer, buffer.device.index)
    return cupy.ndarray((size,), "u1", cupy.cuda.MemoryPointer(memory, 0))


def read(array):
    return driver.read(array.data.ptr, array.nbytes)


def free(rig):
    return rig.run(lambda: oakum.current().memory().free)


def small_rig(device="cuda:0", chunk=4 * MiB):
    import cupy  # noqa: F401  Once, rather than in each worker.

    moving.CHUNK, moving.HEADROOM = chunk, 7 * MiB
    return Rig(device)


def store(address):
    from oakum.testing.trouble import KERNELS

    kernel = driver.get(
        "cuModuleGetFunction", ..., driver.get("cuModuleLoadData", ..., KERNELS), b"oakum_store"
    )
    values = ctypes.c_uint64(address), ctypes.c_uint32(0)
    parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    driver.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)


@pytest.mark.whole_card
@isolated(on=("simulator", "gpu"), env=ONE_THREAD)
def test_weights_outlive_a_worker_that_writes_to_them_and_a_sleep(machine):
    size = 9 * MiB + 5

    def build():
        whole = array_of(size)
        return whole, whole[::-3], whole[100:200].view("f2").reshape(5, 10).T, whole[:0]

    def check(build):
        whole, backwards, grid, empty = shared_weights(build)
        assert read(whole) == content(size)
        assert (backwards.data.ptr - whole.data.ptr, backwards.strides) == (size - 1, (-3,))
        assert (grid.data.ptr - whole.data.ptr, grid.dtype, grid.strides) == (100, "f2", (2, 20))
        assert empty.shape == (0,)
        return whole

    def write():
        store(check(never).data.ptr)
        with pytest.raises(oakum.ContextLost) as caught:
            _native.synchronize(0)
        return weights.explain(caught.value)

    def park():
        check(never)
        weights.park()

    rig = small_rig()
    at_first, files = free(rig), descriptors()
    rig.run(lambda: check(build).size)
    assert "read-only" in rig.run(write)
    slack = 4 * MiB if machine == "gpu" else 0  # For the driver's own tables.
    for _ in range(1 if machine == "gpu" else 2):
        assert rig.store.shared_bytes("cuda:0") == 10 * MiB
        assert abs(at_first - free(rig) - 10 * MiB) <= slack
        rig.run(park)
        rig.store.vacate("cuda:0")
        assert rig.store.shared_bytes("cuda:0") == 0
        assert abs(at_first - free(rig)) <= slack
        for worker in [rig.start(lambda: check(never).size) for _ in range(2)]:
            worker.result()
    rig.store.close()
    assert abs(at_first - free(rig)) <= slack
    assert descriptors() == files


def views_of_one_allocation():
    whole = array_of(64 * MiB)
    return [whole[start : start + MiB] for start in range(0, 64 * MiB, MiB)]


@isolated(env=ONE_THREAD)
def test_sharing_needs_little_more_than_one_copy_however_the_model_lies():
    shapes = {
        "small arrays": lambda: [array_of(MiB // 2, seed) for seed in range(128)],
        "arrays above the headroom": lambda: [array_of(size * MiB, size) for size in (2, 30, 1, 20, 11)],
        "one allocation": views_of_one_allocation,
    }

    def load(name, room=None):
        expected, seen, hogs = [], watch_least_free(), contextlib.ExitStack()

        def build():
            from oakum.testing import hog

            arrays = shapes[name]()
            expected.extend(map(read, arrays))
            if room is not None:
                hogs.enter_context(hog(leave=room))
            return arrays

        with hogs:
            assert list(map(read, shared_weights(build))) == expected
        return CARD - min(seen), CARD - oakum.current().memory().free

    for name in shapes:
        rig = small_rig()
        peak, after = rig.run(lambda name=name: load(name))
        assert peak <= 64 * MiB + moving.HEADROOM, name
        assert after == 64 * MiB, name
        rig.store.close()
        assert rig.run(lambda name=name: load(name, room=0))[1] == 64 * MiB, "on a full card"
        rig.store.close()


@isolated(env=ONE_THREAD, memory="2GiB")
def test_a_share_may_have_more_descriptors_than_one_message():
    size = 2 * MiB * (channel.MOST_DESCRIPTORS + 3)

    def build():
        import cupy

        buffer = oakum.allocate(size)
        buffer.write(b"last", size - 4)
        memory = cupy.cuda.UnownedMemory(buffer.ptr, size, buffer, 0)
        return cupy.ndarray((size,), "u1", cupy.cuda.MemoryPointer(memory, 0))

    def die_between_packets():
        class Dying:
            def __getattr__(self, name):
                return getattr(channel, name)

            def sendmsg(self, *arguments):
                channel.sendmsg(*arguments)
                die()

        sender = weights.worker._session.channel._channel
        channel, sender.socket = sender.socket, Dying()
        shared_weights(build)

    rig = small_rig(chunk=2 * MiB)
    moving.HEADROOM = size
    moving.copy_bytes = lambda _, to, __, source, size: ctypes.memmove(to + size - 4, source + size - 4, 4)
    at_first, files = free(rig), descriptors()
    assert rig.start(die_between_packets).wait().code == -signal.SIGKILL
    assert (free(rig), descriptors()) == (at_first, files)
    for builder in (build, never):
        assert rig.run(lambda builder=builder: read(shared_weights(builder)[-4:])) == b"last"
    assert descriptors() - files > channel.MOST_DESCRIPTORS


@isolated(env=ONE_THREAD)
def test_a_death_or_a_driver_error_while_sharing_leaves_nothing():
    from oakum.testing import simulator

    def build():
        return [array_of(3 * MiB), array_of(8 * MiB)]

    def die_in(owner, name):
        setattr(owner, name, die)
        shared_weights(build)

    def fail_every_call(function):
        def arm_and_build():
            arrays = build()
            simulator.fail(function, nth=nth, error=999)
            return arrays

        build()  # The simulator opens a file of its own for the first pages.
        files = descriptors()
        # The first call of the others is the trial of whether this GPU can share at all.
        for nth in itertools.count(1 if function in ("cuMemMap", "cuMemSetAccess") else 2):
            try:
                arrays = shared_weights(arm_and_build, name="weights")
            except oakum.OakumError as error:
                assert function in str(error)  # noqa: PT017
            else:
                assert read(arrays[1]) == content(8 * MiB)
                return nth
            oakum.empty_cache()
            assert (oakum.current().memory().free, descriptors()) == (CARD, files)

    from oakum.service.weights import opening

    rig = small_rig()
    files = descriptors()
    for place in (moving.Mover, "_unstage"), (moving.Mover, "finish"), (opening.Mapped, "unpickle"):
        assert rig.start(lambda place=place: die_in(*place)).wait().code == -signal.SIGKILL
        assert (free(rig), descriptors()) == (CARD, files)
    for function in "Create", "ExportToShareableHandle", "ImportFromShareableHandle", "Map", "SetAccess":
        assert rig.run(lambda function=function: fail_every_call(f"cuMem{function}")) > 3
        rig.store.close()


@isolated(env=ONE_THREAD)
def test_a_failed_wake_keeps_the_host_copy_and_an_unparked_share_is_built_again():
    from oakum.testing import hog

    def wake_on_a_full_card():
        with hog(leave="6MiB"), pytest.raises(oakum.OutOfMemory):
            shared_weights(never)

    rig = small_rig()
    rig.run(lambda: (shared_weights(lambda: array_of(9 * MiB)).size, weights.park()))
    rig.run(lambda: shared_weights(lambda: array_of(MiB), name="not parked").size)
    rig.store.vacate("cuda:0")
    rig.run(wake_on_a_full_card)
    assert free(rig) == CARD
    assert rig.run(lambda: read(shared_weights(never))) == content(9 * MiB)
    assert rig.run(lambda: shared_weights(lambda: "anew", name="not parked")) == "anew"


@isolated(env=ONE_THREAD, gpus=2)
def test_each_gpu_has_its_own_weights_and_touches_no_other():
    from oakum.testing import contexts

    def load(seed):
        array = shared_weights(lambda: array_of(MiB, seed))
        weights.park()
        return read(array) == content(MiB, seed), array.data.device_id, contexts()

    def misplace():
        with pytest.raises(TypeError, match="array on cuda:0, and this worker runs on cuda:1"):
            shared_weights(lambda: array_of(MiB, device=0), name="misplaced")

    rig = small_rig()
    assert rig.run(lambda: load(0)) == (True, 0, [0])
    rig.device = "cuda:1"
    assert rig.run(lambda: load(1)) == (True, 1, [1])
    rig.run(misplace)
    rig.store.vacate("cuda:1")
    assert [rig.store.shared_bytes(f"cuda:{index}") for index in (0, 1)] == [2 * MiB, 0]


def warnings_of(function):
    messages = []
    logging.getLogger("oakum").addFilter(lambda record: messages.append(record.getMessage()))
    function()
    return messages


@isolated(env=ONE_THREAD, driver=["no-vmm"])
def test_a_gpu_that_cannot_share_gives_each_worker_a_copy_and_says_so():
    rig = small_rig()
    (message,) = rig.run(lambda: warnings_of(lambda: shared_weights(lambda: array_of(3 * MiB + 1))))
    assert "each worker gets a copy" in message
    rig.store.vacate("cuda:0")
    assert rig.run(lambda: read(shared_weights(never))) == content(3 * MiB + 1)


@isolated(env=ONE_THREAD)
def test_a_model_that_is_kept_elsewhere_stays_valid_and_is_reported():
    def load():
        kept = array_of(64 * MiB)
        messages = warnings_of(lambda: shared_weights(lambda: kept))
        assert read(kept) == content(64 * MiB)
        return messages + warnings_of(lambda: shared_weights(lambda: array_of(64 * MiB)))

    (message,) = small_rig().run(load)
    assert "holds that twice" in message


@isolated(on="gpu")
def test_pytorch_and_cupy_compute_on_shared_weights():
    import cupy
    import torch

    from service.weights_models import check_models, models

    def check(build):
        found, table = shared_weights(build)
        memory = weights.worker._session.mapped[1].gpu
        check_models(found, "cuda:0", lambda tensor: 0 <= tensor.data_ptr() - memory.ptr < memory.mapped)
        assert 0 <= table.data.ptr - memory.ptr < memory.mapped
        assert int(table.sum()) == sum(range(1000)[::-3])
        weights.park()

    def renormalise():
        embedding = shared_weights(lambda: torch.nn.Embedding(4, 4, max_norm=0.01).cuda(), name="bad")
        with pytest.raises(RuntimeError) as caught:
            embedding(torch.tensor([1], device="cuda")).cpu()
        return weights.explain(caught.value) or repr(caught.value)

    rig = Rig("cuda:0")
    rig.run(lambda: check(lambda: (models("cuda:0"), cupy.arange(1000)[::-3])))
    rig.store.vacate("cuda:0")
    rig.run(lambda: check(never))
    assert "max_norm" in rig.run(renormalise)


@pytest.mark.whole_card
@isolated(on="gpu")
def test_sharing_pytorch_tensors_peaks_at_the_model_plus_512_mib():
    import torch

    sizes = [1000 * MiB] + [112 * MiB, 32 * MiB, 8192] * 12

    def load(in_one_allocation):
        def build():
            if in_one_allocation:  # As transformers does before it loads a model.
                torch.empty(sum(sizes) + 2 * MiB, dtype=torch.uint8, device="cuda")
            return [torch.full((size,), n, dtype=torch.uint8, device="cuda") for n, size in enumerate(sizes)]

        torch.full((9,), 1, dtype=torch.uint8, device="cuda")  # Loading a kernel takes memory too.
        oakum.empty_cache()
        at_first, seen, start = oakum.current().memory().free, watch_least_free(), time.perf_counter()
        tensors = shared_weights(build)
        seconds, after = time.perf_counter() - start, at_first - oakum.current().memory().free
        assert [(int(each.min()), int(each.max())) for each in tensors] == [(n, n) for n in range(len(sizes))]
        return (at_first - min(seen) - sum(sizes)) / MiB, (after - sum(sizes)) / MiB, seconds

    for in_one_allocation in (False, True):
        rig = Rig("cuda:0")
        peak, after, seconds = rig.run(lambda choice=in_one_allocation: load(choice))
        rig.store.close()
        print(f"{in_one_allocation=}: {seconds:.2f} s; MiB above the model: {peak:.0f}, then {after:.0f}")
        assert peak <= 512
        assert after <= 16


@isolated(on="gpu", env={"JAX_PLATFORMS": "cpu"})
def test_a_jax_array_is_refused():
    def load():
        import jax

        with pytest.raises(TypeError, match="share them as NumPy arrays"):
            shared_weights(lambda: jax.numpy.ones(3))

    pytest.importorskip("jax")
    Rig().run(load)
