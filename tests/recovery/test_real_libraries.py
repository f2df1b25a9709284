"""The guard on a real GPU, with errors that the libraries really raise."""

import contextlib
import ctypes
import gc
import importlib.util
import pathlib
import time

import pytest

import oakum
from oakum.core.sizes import format_size
from oakum.testing import hog
from recovery.common import MIB, raises, record_events, steps, where
from support import isolated

GIB = 1 << 30


def needs(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@contextlib.contextmanager
def leaving(size, flush=lambda: None):
    """Fills the card down to ``size``. Gives a function that reads the live bytes, less that filling."""

    def taken():
        gc.collect()
        flush()
        oakum.empty_cache()
        memory = oakum.gpu().memory()
        return memory.total - memory.free

    gc.freeze()  # Hundreds of collections would otherwise spend seconds on the libraries' own objects.
    before = taken()
    with hog(leave=size):
        filling = taken() - before
        yield lambda: taken() - filling


def fail_a_hundred_times(work, ordinary, oversized, live):
    events = record_events()
    assert work(ordinary) == "cuda:0"
    before, start = live(), time.monotonic()
    assert work(oversized) == "cpu"
    print(*events, f"One failure took {time.monotonic() - start:.2f} s.", sep="\n", flush=True)
    assert work(ordinary) == "cuda:0"
    assert [work(oversized) for _ in range(99)] == ["cpu"] * 99
    assert work(ordinary) == "cuda:0"
    after = live()
    print(f"Live: {format_size(before)}, then {after - before:+} B, in {time.monotonic() - start:.1f} s.")
    print(work.stats())
    assert abs(after - before) <= before / 100
    assert (work.stats().cpu_calls, work.stats().failures) == (100, 0)
    return events


def pytorch_array(size):
    import torch

    array = torch.ones(size, dtype=torch.uint8, device="cuda")
    assert array[-1].item() == 1
    return array


def cupy_array(size):
    import cupy

    array = cupy.ones(size, cupy.uint8)
    assert array[-1].item() == 1
    return array


def numba_array(size):
    import numpy as np
    from numba import cuda

    array = cuda.device_array(size, np.uint8)
    array[size - 8 :].copy_to_device(np.ones(8, np.uint8))
    assert array[size - 8 :].copy_to_host().sum() == 8
    return array


def jax_array(size):
    import jax.numpy as jnp

    array = jnp.ones((size // MIB, MIB), jnp.uint8).block_until_ready()
    assert array.device.platform == "gpu"
    return array


def flush_numba():
    from numba import cuda

    cuda.current_context().memory_manager.deallocations.clear()


@pytest.mark.whole_card
@pytest.mark.parametrize(
    "library",
    [
        pytest.param("pytorch", marks=needs("torch")),
        pytest.param("cupy", marks=needs("cupy")),
        pytest.param("cupy on the pool", marks=needs("cupy")),
        pytest.param("numba", marks=needs("numba")),
        pytest.param("jax", marks=needs("jax")),
    ],
)
# JAX's usual allocator waits for seconds before each failure, so it has a shorter test of its own below.
@isolated(on="gpu", env={"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, timeout=45)
def test_a_librarys_out_of_memory_is_survived_a_hundred_times(library):
    if library == "cupy on the pool":
        oakum.install(pool="paged")
    make = globals()[f"{library.split()[0]}_array"]

    @oakum.guard(fallback={"out_of_memory"})
    def work(size):
        if where() != "cpu":
            _held_by_the_frame = make(64 * MIB)
            make(size)
        return where()

    @oakum.guard(split="items")
    def in_pieces(items):
        make(len(items) * 192 * MIB)
        return [where() for _ in items]

    assert [work(64 * MIB), work(3 * GIB // 2)] == ["cuda:0"] * 2  # Loads every kernel while there is room.
    work = oakum.guard(work.__wrapped__, **work.policy.options())
    with oakum.gpu(), leaving(GIB, flush_numba if library == "numba" else lambda: None) as live:
        fail_a_hundred_times(work, 64 * MIB, 3 * GIB // 2, live)
        assert in_pieces([0] * 8) == ["cuda:0"] * 8
        assert in_pieces.stats().splits >= 1


@needs("jax")
@isolated(
    on="gpu", env={"XLA_CLIENT_MEM_FRACTION": "0.01", "XLA_PYTHON_CLIENT_MEM_FRACTION": None}, timeout=60
)
def test_out_of_memory_in_jaxs_usual_allocator_is_recognised():
    work = oakum.guard(jax_array, retry=False)
    with raises(oakum.OutOfMemory, "cuda:0") as caught:
        work(oakum.gpu().memory().total // 40)
    print(caught[0], repr(caught[0].__cause__), sep="\n")
    assert work(MIB).shape == (1, MIB)


@pytest.mark.whole_card
@needs("dlib", "face_recognition_models", "skimage")
@isolated(on="gpu", timeout=75)
def test_dlibs_detector_survives_oversized_photos_and_gives_back_what_it_kept():
    import dlib
    import numpy as np
    from skimage import data

    if not dlib.DLIB_USE_CUDA:
        pytest.skip("needs dlib built for CUDA")
    package = pathlib.Path(importlib.util.find_spec("face_recognition_models").origin).parent
    model = str(package / "models" / "mmod_human_face_detector.dat")
    dlib.set_dnn_prefer_smallest_algorithms()

    @oakum.per_device
    def detector(device):
        return (
            dlib.get_frontal_face_detector()
            if device.type == "cpu"
            else dlib.cnn_face_detection_model_v1(model)
        )

    def find_face(photo):
        assert len(detector()(photo, 0)) >= 1
        return where()

    ordinary = data.astronaut()[20:220, 120:320].copy()
    oversized = np.pad(ordinary, ((348, 348), (348, 348), (0, 0)))
    assert [oakum.guard(find_face)(photo) for photo in (oversized, ordinary)] == ["cuda:0"] * 2
    detector.clear()
    with leaving(64 * MIB) as live:
        events = fail_a_hundred_times(oakum.guard(find_face, fallback=True), ordinary, oversized, live)
    assert "rebuild" in steps(events)


@pytest.mark.whole_card
@needs("torch", "cupy")
@isolated(on="gpu", timeout=45)
def test_one_librarys_cache_fills_the_card_and_the_others_call_runs_on_the_gpu():
    events = record_events()
    pytorch_array(MIB), cupy_array(MIB)
    with leaving(8 * GIB):
        for pool in ("its own pool", "Oakum's pool"):
            if pool == "Oakum's pool":
                oakum.install(pool="paged")
            for filler, caller in ((pytorch_array, cupy_array), (cupy_array, pytorch_array)):
                oakum.empty_cache()
                filler(15 * GIB // 2)
                free = oakum.gpu().memory().free
                guarded = oakum.guard(caller)
                guarded(2 * GIB)
                print(f"{caller.__name__}, CuPy on {pool}, {format_size(free)} free: {guarded.stats()}")
                assert free < GIB
                assert guarded.stats().gpu_calls == 1
    assert steps(events).count("empty_cache") >= 3


@pytest.mark.whole_card
@needs("torch", "transformers")
@isolated(on="gpu", timeout=75)
def test_a_batch_twenty_times_too_large_gives_the_same_results_and_the_size_grows_back():
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=4096
    )
    model = transformers.BertModel(config).eval().cuda()
    sizes = []

    def encode(batch):
        with torch.no_grad():
            output = model(**oakum.to(batch))
        sizes.append(len(batch["input_ids"]))
        return output

    def tokens(count):
        mask = torch.arange(128) < torch.randint(8, 129, (count, 1))
        return transformers.BatchEncoding(
            {"input_ids": torch.randint(1000, (count, 128)), "attention_mask": mask.long()}
        )

    encode(tokens(64))
    torch.cuda.reset_peak_memory_stats()
    encode(tokens(64))
    for_64_items = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    batch = tokens(20 * 64)
    small = [encode({key: rows[at : at + 16] for key, rows in batch.items()}) for at in range(0, 20 * 64, 16)]
    expected = {key: torch.cat([output[key].cpu() for output in small]) for key in small[0]}
    kind = type(small[0])
    del small

    guarded = oakum.guard(encode, split="batch", result_device="cpu")
    with leaving(for_64_items):
        sizes.clear()
        result = guarded(batch)
    print(f"With {format_size(for_64_items)} free: {len(sizes)} pieces of {max(sizes)}. {guarded.stats()}")
    assert max(sizes) <= 64
    assert type(result) is kind
    torch.testing.assert_close(dict(result), expected, atol=1e-3, rtol=1e-3)

    sizes.clear()
    for _ in range(3):
        guarded(batch)
    print("With the card free:", sizes)
    assert sizes[-1] == 20 * 64
    assert guarded.stats().gpu_calls == 4


@needs("torch", "cupy")
@isolated(on="gpu", timeout=45)
def test_pinned_memory_is_the_hosts_and_a_pending_error_is_cleared():
    import cupy
    import torch

    pytorch_array(MIB)
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")

    @oakum.guard
    def shares_pytorchs_runtime():
        if not shares_pytorchs_runtime.stats().retries:
            code = runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 40))
            raise RuntimeError(f"CUDA failure {code}")
        return pytorch_array(MIB)  # After a launch, PyTorch raises whatever error is pending.

    shares_pytorchs_runtime()
    assert shares_pytorchs_runtime.stats().retries == 1

    def pin_with_pytorch():
        torch.empty(1 << 50, dtype=torch.uint8, pin_memory=True)

    for pin in (pin_with_pytorch, lambda: cupy.cuda.runtime.hostAlloc(1 << 50, 0)):
        guarded = oakum.guard(pin, fallback=True)
        with raises(RuntimeError) as caught:
            guarded()
        print(oakum.classify(caught[0]), repr(caught[0]))
        assert guarded.stats().retries == 0


@needs("torch")
@isolated(on="gpu", timeout=45)
def test_a_device_side_assert_gives_context_lost_and_later_calls_can_run_on_the_cpu():
    import torch

    def look_up(index):
        table = torch.arange(4, device=where())
        return table[torch.tensor([index], device=where())].item(), where()

    strict, lenient = oakum.guard(look_up), oakum.guard(look_up, fallback={"context_lost"})
    assert strict(2) == lenient(2) == (2, "cuda:0")
    with raises(oakum.ContextLost, "cuda:0") as caught:
        strict(99)
    print(caught[0])
    assert "device-side assert" in str(caught[0].__cause__)
    with raises(oakum.ContextLost, "was not run"):
        strict(2)
    assert [lenient(1), lenient(3)] == [(1, "cpu"), (3, "cpu")]
