"""A call that recovers gives what an untroubled one would, or says why it cannot."""

import asyncio
import io

import numpy as np
import pytest

import oakum
from recovery.common import cuda_out_of_memory, raises
from support import isolated


def fitting(most, function):
    @oakum.guard(split="batch")
    def run(batch):
        if len(batch) > most:
            raise cuda_out_of_memory()
        return function(batch)

    return run


ROWS = np.arange(32.0).reshape(8, 4)
RESULTS = {
    "one output": lambda batch: [batch * 2],
    "two outputs": lambda batch: [batch, batch.sum(1)],
    "four outputs": lambda batch: [batch + each for each in range(4)],
    "with a list of records": lambda batch: [batch.argmax(1), [{"first": row[0]} for row in batch]],
    "an array for each item": lambda batch: list(batch * 2),
    "in a mapping": lambda batch: {"outputs": [batch, batch + 1]},
}


@pytest.mark.parametrize("most", [2, 4])
@pytest.mark.parametrize("kind", RESULTS)
def test_a_list_of_outputs_is_joined_as_outputs_and_a_list_of_items_as_items(kind, most):
    run = fitting(most, RESULTS[kind])
    np.testing.assert_equal(run(ROWS), RESULTS[kind](ROWS))
    assert run.stats().splits


@pytest.mark.parametrize(
    ("most", "function", "words"),
    [
        (1, RESULTS["one output"], "one for each output"),
        (2, lambda batch: [batch, batch.mean(0, keepdims=True)], r"result\[1\] has shape"),
        (2, lambda batch: [batch.T], r"result\[0\] has shape"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(most, function, words):
    with pytest.raises(ValueError, match=words):
        fitting(most, function)(ROWS)


def failing_once(change, **options):
    failures = [cuda_out_of_memory()]

    @oakum.guard(**options)
    def run(value):
        result = change(value)
        if failures:
            raise failures.pop()
        return result

    return run


@pytest.mark.parametrize(
    ("make", "change", "expected"),
    [
        (lambda: np.ones(3), lambda x: x.__iadd__(1).tolist(), [2, 2, 2]),
        (lambda: {"x": np.ones(1)}, lambda d: d.pop("x").__iadd__(1).tolist(), [2]),
        (lambda: [1, 2], list.pop, 2),
        (lambda: io.BytesIO(b"photo"), io.BytesIO.read, b"photo"),
        (lambda: np.ones(1 << 20), np.sum, 1 << 20),
        (lambda: (each for each in "ab"), lambda _: "untouched", "untouched"),
    ],
)
def test_a_second_attempt_gets_small_arguments_as_they_were(make, change, expected):
    assert failing_once(change)(make()) == expected


@pytest.mark.parametrize("kind", ["ndarray", "Tensor", "inference Tensor", "generator", "list_iterator"])
@isolated
def test_a_call_that_has_spoiled_a_large_argument_does_not_run_again(kind):
    import torch

    value = {
        "ndarray": lambda: np.ones(1 << 20),
        "Tensor": lambda: torch.ones(3),
        "inference Tensor": torch.inference_mode()(lambda: torch.ones(3)),
        "generator": lambda: (each for each in "ab"),
        "list_iterator": lambda: iter([1, 2]),
    }[kind]()
    change = torch.inference_mode("inference" in kind)(
        lambda x: x.__iadd__(1) if hasattr(x, "shape") else next(x)
    )
    with raises(oakum.OutOfMemory, f"changed its {kind.split()[-1]} argument"):
        failing_once(change, fallback={"out_of_memory"})(value)


@isolated
def test_pieces_and_the_cpu_see_no_trace_of_failed_attempts():
    @oakum.guard(split="x", fallback={"out_of_memory"})
    def add(x):
        x += 1
        if oakum.current().type == "cuda" and (len(x) > 2 or x.max() > 9):
            raise cuda_out_of_memory()
        return x.copy()

    assert add(np.ones(8)).tolist() == [2] * 8
    assert add(np.array([1, 1, 1, 9])).tolist() == [2, 2, 2, 10]
    assert add.stats().cpu_calls == 1


@isolated(on="none")
def test_an_acall_runs_in_its_callers_modes_and_leaves_none_behind():
    import contextlib

    import torch

    layer = torch.nn.Linear(4, 2)
    x = torch.ones(1, 4)

    @oakum.guard
    def modes():
        y = layer(x)
        return y.dtype, y.requires_grad, y.is_inference(), torch.empty(1).device

    @oakum.guard
    def meddle():
        (
            torch.set_grad_enabled(False),
            torch.set_default_device("meta"),
            torch.set_autocast_enabled("cpu", True),
        )

    async def main():
        blocks = [
            torch.no_grad,
            torch.inference_mode,
            lambda: torch.autocast("cpu"),
            lambda: torch.device("meta"),
        ]
        for block in (*blocks, contextlib.nullcontext):
            await meddle.acall()
            with block():
                assert await modes.acall() == modes()

    asyncio.run(main())


@pytest.mark.parametrize("call", ["r", "DriverAPI::get()->nvmlInit_v2_()"])
def test_pytorchs_nvml_assert_is_out_of_memory(call):
    text = (
        f'NVML_SUCCESS == {call} INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1000, please'
    )
    assert oakum.classify(RuntimeError(text)) == "out_of_memory"


@isolated(on="gpu")
def test_the_guard_works_with_a_pluggable_allocator(tmp_path):
    import subprocess

    import torch

    source = """
        #include <dlfcn.h>
        #include <stddef.h>
        static void* find(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name); }
        void* take(size_t size) { void* at = 0; ((int (*)(void**, size_t))find("cuMemAlloc_v2"))(&at, size); return at; }
        void give(void* at) { ((int (*)(void*))find("cuMemFree_v2"))(at); }
    """  # noqa: E501
    library = tmp_path / "allocator.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    torch.cuda.memory.change_current_allocator(
        torch.cuda.memory.CUDAPluggableAllocator(str(library), "take", "give")
    )
    assert failing_once(lambda size: torch.ones(size, device="cuda").sum().item())(8) == 8
