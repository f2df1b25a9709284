import csv
import pathlib
import pickle

import pytest

import oakum
from oakum import Fault, classify
from oakum.core.classification import needed_bytes, summarize
from support import run_python

BASES = {kind.__name__: kind for kind in (Exception, RuntimeError, MemoryError, ValueError)}
DATA = pathlib.Path(__file__).parents[1] / "data"


def rows(name):
    with open(DATA / name, newline="") as file:
        return list(csv.DictReader(file))


def error_of(kind, base, message):
    module, _, name = kind.rpartition(".")
    return (type(name, (BASES[base],), {"__module__": module}) if module else BASES[base])(message)


@pytest.mark.parametrize(
    "row", rows("errors.csv") + rows("more_errors.csv"), ids=lambda row: f"{row['library']}-{row['fault']}"
)
def test_each_librarys_wording_is_recognised(row):
    assert classify(error_of(row["type"], row["base"], row["message"])) == row["fault"], row["message"]


@pytest.mark.parametrize("code", [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911])
def test_every_fatal_code_is_known_by_number_and_by_both_names(code):
    from cuda.bindings import driver, runtime

    forms = [f"CUDA failure {code}: ?", driver.CUresult(code).name, runtime.cudaError_t(code).name]
    assert [classify(RuntimeError(form)) for form in forms] == [Fault.context_lost] * 3


def test_a_code_outranks_the_text():
    error = error_of("torch.AcceleratorError", "RuntimeError", "CUDA error: out of memory")
    error.error_code = 700
    assert classify(error) is Fault.context_lost


def test_cupys_real_errors_are_recognised():
    import cupy

    assert classify(cupy.cuda.memory.OutOfMemoryError(1 << 30, 0)) is Fault.out_of_memory
    faults = [classify(cupy.cuda.runtime.CUDARuntimeError(code)) for code in (2, 700, 1)]
    assert faults == [Fault.out_of_memory, Fault.context_lost, Fault.suspect]


def test_pinning_is_told_from_gpu_memory_by_the_call_that_failed():
    def fail():
        raise RuntimeError("CUDA error: out of memory")

    def hostAlloc():
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")

    def pin():
        raise RuntimeError("CUDA error: out of memory", dict(pin_memory=True))  # noqa: C408

    faults = []
    for function in (fail, hostAlloc, pin):
        with pytest.raises(RuntimeError) as caught:
            function()
        faults.append(classify(caught.value))
    assert faults == [Fault.out_of_memory, Fault.host_memory, Fault.host_memory]


def test_oakums_own_errors_are_judged_by_type():
    assert classify(oakum.TooLarge("", device="cuda:1")) is Fault.out_of_memory
    assert classify(oakum.OutOfMemory("CUDA out of memory", device="cpu")) is Fault.host_memory
    assert classify(oakum.ContextLost("")) is Fault.context_lost
    assert classify(oakum.WorkerDied("CUDA error: out of memory")) is Fault.other


def test_causes_and_groups_are_followed_and_the_gravest_wins():
    memory, fatal = RuntimeError("CUDA out of memory."), RuntimeError("cudaErrorIllegalAddress")
    wrapper = ValueError("inference failed")
    wrapper.__cause__ = memory
    assert classify(wrapper) is Fault.out_of_memory
    assert classify(ExceptionGroup("both", [wrapper, fatal])) is Fault.context_lost
    memory.__cause__ = wrapper
    assert classify(wrapper) is Fault.out_of_memory


def test_a_bug_in_a_handler_is_not_taken_for_the_error_it_was_handling():
    bug, vague = KeyError("size"), RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
    bug.__context__ = vague.__context__ = RuntimeError("CUDA out of memory.")
    assert (classify(bug), classify(vague)) == (Fault.other, Fault.out_of_memory)


def test_odd_exceptions_are_judged_and_other_values_refused():
    class Unprintable(RuntimeError):
        def __str__(self):
            raise ZeroDivisionError

    interrupt = KeyboardInterrupt("CUDA out of memory")
    interrupt.__cause__ = RuntimeError("CUDA out of memory")
    assert classify(Unprintable()) is classify(interrupt) is Fault.other
    assert classify(RuntimeError("x" * 10**7 + " CUDA_ERROR_OUT_OF_MEMORY")) is Fault.out_of_memory
    with pytest.raises(TypeError, match="needs an exception"):
        classify("CUDA out of memory")


def test_a_fault_is_a_string_that_pickles():
    assert pickle.loads(pickle.dumps(Fault.suspect)) == f"{Fault.suspect}" == "suspect"


@pytest.mark.parametrize(
    ("message", "size"),
    [
        ("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 3.81 GiB", 3 << 29),
        ("Out of memory allocating 2,147,483,648 bytes (allocated so far: 1,024 bytes).", 1 << 31),
        ("RESOURCE_EXHAUSTED: Failed to allocate request for 8.00MiB (8388608B)", 8 << 20),
        ("Failed to allocate memory for requested buffer of size 301989888", 301989888),
        ("CUDA error: out of memory", None),
    ],
)
def test_the_size_that_failed_is_read_from_the_message(message, size):
    assert needed_bytes(RuntimeError(message)) == size


def test_a_summary_is_one_line_that_a_terminal_will_not_obey():
    assert summarize(ValueError("\x1b[2Jred\nmore")) == r"ValueError: \x1b[2Jred"


def test_classifying_imports_no_framework():
    run_python("""
        import sys, oakum
        assert oakum.classify(RuntimeError("CUDA out of memory")) == "out_of_memory"
        assert not {"torch", "cupy", "numpy", "jax"} & set(sys.modules)
    """)
