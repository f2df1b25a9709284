"""Shared weights on the CPU, between real processes."""

import dataclasses
import os
import resource
import signal
import threading
import weakref

import numpy as np
import pytest

from oakum.service import weights
from oakum.service.weights import files, shared_weights
from oakum.service.weights.hints import explain_death
from service.weights_rig import MiB, Rig, descriptors, die, never
from support import isolated

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
on_the_cpu = isolated(on="none", env=ONE_THREAD)


def is_shared(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < end:
                return "oakum-weights" in line and line.split()[1].startswith("r-")
    return False


def test_outside_a_service_it_just_builds():
    built = np.zeros(3)
    assert shared_weights(lambda: built, name="any") is built


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((np.zeros(3),), TypeError, "needs a function"),
        ((dict, 1), TypeError, "name must be text"),
        ((dict, "n" * 2000), ValueError, "2,000 characters"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        shared_weights(*arguments)


class Tagged(np.ndarray):
    pass


@dataclasses.dataclass
class Model:
    arrays: dict
    scale: object


def numpy_arrays():
    table = np.arange(4096, dtype=np.float32).reshape(64, 64)
    tagged = np.arange(5.0).view(Tagged)
    tagged.unit = "m"
    return {
        "table": table,
        "tied": table,
        "transposed": table.T,
        "backwards": table[::-2, 50:3:-3],
        "broadcast": np.broadcast_to(table[3], (100_000, 64)),
        "fortran": np.asfortranarray(table[:5, :7]),
        "unaligned": np.frombuffer(bytes(range(33)), ">u4", offset=1),
        "records": np.array([(1, 2.5, "é")], dtype="i1,f8,U3"),
        "dates": np.array(["2001-02-03"], dtype="M8[D]"),
        "scalar": np.array(3 + 4j),
        "masked": np.ma.masked_array([1, 2, 3], [0, 1, 0], fill_value=7),
        "tagged": tagged,
        "empty": np.zeros((0, 3)),
        "objects": np.array([None, "text"]),
    }


@on_the_cpu
def test_every_worker_gets_the_same_arrays_on_one_copy():
    def check(build):
        model = shared_weights(build)
        found = model.arrays
        for name, expected in numpy_arrays().items():
            array = found[name]
            assert (type(array), array.dtype, array.shape) == (type(expected), expected.dtype, expected.shape)
            assert np.array_equal(array, expected), name
            if name not in ("empty", "objects"):
                assert array.strides == expected.strides, name
                assert is_shared(array.ctypes.data), name
        assert found["tied"] is found["table"]
        assert np.shares_memory(found["table"], found["backwards"])
        assert found["masked"].filled().tolist() == [1, 7, 3]
        assert found["tagged"].unit == "m"
        assert model.scale(2) == 6

    rig = Rig()
    rig.run(lambda: check(lambda: Model(numpy_arrays(), lambda x: 3 * x)))
    rig.run(lambda: check(never))
    assert 16384 < rig.store.shared_bytes("cpu") < 16384 + 4096


@on_the_cpu
def test_a_thin_view_does_not_bring_all_that_lies_between():
    rig = Rig()
    assert rig.run(lambda: shared_weights(lambda: np.zeros((100, MiB), "u1")[:, 5]).shape) == (100,)
    assert rig.store.shared_bytes("cpu") < 1024


@on_the_cpu
def test_each_array_is_let_go_as_soon_as_it_has_moved():
    def load():
        originals, alive, write = [], [], files.write

        def build():
            arrays = [np.ones(MiB) for _ in range(4)]
            originals.extend(map(weakref.ref, arrays))
            arrays.append(arrays)  # Models have cycles.
            return arrays

        def counted(*arguments):
            alive.append(sum(original() is not None for original in originals))
            write(*arguments)

        files.write = counted
        shared_weights(build)
        return alive[-4:], [original() for original in originals]

    assert Rig().run(load) == ([4, 3, 2, 1], [None] * 4)


@on_the_cpu
def test_calls_are_matched_by_name_or_else_by_order():
    def first():
        outer = shared_weights(lambda: [shared_weights(lambda: "inner"), shared_weights(lambda: "x", "in")])
        named = shared_weights(lambda: ["named"], name="1")
        assert shared_weights(never, name="1") is named
        return outer, named, shared_weights(lambda: "second")

    def later():
        named = shared_weights(never, name="1")
        found = shared_weights(never), named, shared_weights(never)
        weights.loaded()
        assert shared_weights(lambda: "late", name="late") == "late"
        with pytest.raises(ValueError, match="needs a name"):
            shared_weights(never)
        return found

    rig = Rig()
    assert rig.run(first) == rig.run(later) == (["inner", "x"], ["named"], "second")


class OnlyPickles:
    def __reduce__(self):
        return int, ("not a number",)


@on_the_cpu
def test_what_cannot_be_shared_says_why_and_leaves_nothing():
    def load():
        before = descriptors()
        with pytest.raises(TypeError, match=r"Cannot share the weights named 'a'.*_thread.lock"):
            shared_weights(lambda: [np.ones(9), threading.Lock()], name="a")
        with pytest.raises(TypeError, match=r"unpickling it raises ValueError"):
            shared_weights(lambda: [np.ones(9), OnlyPickles()], name="a")
        with pytest.raises(ZeroDivisionError):
            shared_weights(lambda: 1 / 0, name="a")
        assert descriptors() == before

    rig, before = Rig(), descriptors()
    rig.run(load)
    assert descriptors() == before
    assert rig.run(lambda: shared_weights(lambda: "good", name="a")) == "good"


@on_the_cpu
def test_one_worker_builds_and_the_next_takes_over_if_it_dies(tmp_path):
    def build():
        (tmp_path / str(os.getpid())).touch()
        os.read(gate, 1)
        return np.full(10, os.getpid())

    def builders():
        return {int(path.name) for path in tmp_path.iterdir()}

    gate, opener = os.pipe()
    rig = Rig()
    workers = {w.pid: w for w in (rig.start(lambda: int(shared_weights(build)[0])) for _ in range(4))}
    rig.serve_until(lambda: builders() and len(rig.store._entries["cpu", 1].line) == 4)
    (first,) = builders()
    os.kill(first, signal.SIGKILL)
    workers.pop(first).wait()
    rig.serve_until(lambda: len(builders()) == 2)
    os.write(opener, b"x")
    (second,) = builders() - {first}
    assert [worker.result() for worker in workers.values()] == [second] * 3
    assert builders() == {first, second}


@on_the_cpu
def test_a_store_with_no_room_for_descriptors_says_so():
    def load():
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with pytest.raises(Exception, match="ulimit -n"):
            shared_weights(lambda: np.ones(9))

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    rig = Rig()
    worker = rig.start(load)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    worker.result()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert rig.store.shared_bytes("cpu") == 0


@on_the_cpu
def test_a_write_is_refused_and_explained():
    def write():
        array = shared_weights(lambda: np.ones(9))
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
        with pytest.raises(ValueError, match="read-only") as caught:
            array += 1
        assert "shared_weights" in weights.explain(caught.value)
        assert caught.value.__notes__ == [weights.explain(caught.value)]
        assert weights.explain(ValueError("wrong shape")) is None
        assert weights.explain(OSError("Read-only file system")) is None

    def store_at(address):
        import ctypes

        array = shared_weights(never)
        ctypes.memset(address(array), 0, 1)

    def be_killed():
        shared_weights(never)
        signal.raise_signal(signal.SIGSEGV)

    rig = Rig()
    rig.run(write)
    guilty = rig.start(lambda: store_at(lambda array: array.ctypes.data)).wait()
    assert guilty.code == -signal.SIGSEGV
    assert "wrote to shared_weights" in explain_death(guilty.stderr)
    assert "in store_at" in guilty.stderr  # The handler that was there before still runs.
    for innocent in rig.start(lambda: store_at(lambda array: 8)).wait(), rig.start(be_killed).wait():
        assert (innocent.code, explain_death(innocent.stderr)) == (-signal.SIGSEGV, None)
    assert rig.run(lambda: shared_weights(never).sum()) == 9
    assert rig.start(lambda: (shared_weights(never), die())).wait().code == -signal.SIGKILL


@on_the_cpu
def test_pytorch_shares_parameters_and_copies_buffers():
    import torch

    from service.weights_models import check_models, models

    def check(build):
        found = shared_weights(build)
        check_models(found, "cpu", lambda tensor: is_shared(tensor.data_ptr()))

    def renormalise():
        shared_weights(lambda: torch.nn.Embedding(4, 4, max_norm=0.01), name="bad")(torch.tensor([1]))

    rig = Rig()
    rig.run(lambda: check(lambda: models("cpu")))
    rig.run(lambda: check(never))
    assert "max_norm" in explain_death(rig.start(renormalise).wait().stderr)
    with pytest.raises(TypeError, match="not the Linear itself"):
        shared_weights(torch.nn.Linear(1, 1))


@on_the_cpu
def test_a_transformers_model_keeps_its_hidden_states_in_a_worker_that_never_built_one():
    pytest.importorskip("transformers")
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def answer(build):
        model = shared_weights(build)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        states = model(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states
        return [each.tolist() for each in states]

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 9}
    config = LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    rig = Rig()
    first = rig.run(lambda: answer(lambda: LlamaForCausalLM(config).eval()))
    assert len(first) == 3
    assert rig.run(lambda: answer(never)) == first
