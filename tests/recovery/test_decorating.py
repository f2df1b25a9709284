"""The options, and the object that ``guard`` returns."""

import asyncio
import dataclasses
import functools
import inspect
import pickle

import cloudpickle
import pytest

import oakum
from support import isolated, run_python


def scale(items, factor=2):
    """Multiplies."""
    return [item * factor for item in items]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("slots", 0),
        ("slots", True),
        ("slots", 1.5),
        ("cpu_slots", -1),
        ("fallback", {"oom"}),
        ("fallback", 1),
        ("split", "item"),
        ("split", 0),
        ("wait", -1),
        ("wait", float("nan")),
        ("wait", "1"),
        ("cost", 1024),
        ("devices", []),
        ("devices", ["tpu"]),
        ("result_device", "moon"),
        ("retry", "no"),
    ],
)
def test_a_wrong_option_is_named_when_decorating(option, value):
    with pytest.raises(ValueError, match=f"^{option} "):
        oakum.guard(**{option: value})(scale)


def test_options_are_read_as_people_type_them():
    typed = oakum.guard(scale, fallback=" Out of memory, BUSY", devices="GPU:1, 0", split="items ").policy
    clean = oakum.guard(scale, fallback={"out_of_memory", "busy"}, devices=[1, 0], split=["items"]).policy
    assert typed == clean == oakum.guard(scale, **clean.options()).policy
    assert (clean.wait, oakum.guard(scale).policy.wait) == (0, None)


def test_generators_and_async_functions_are_refused():
    def generator():
        yield

    async def coroutine(): ...

    async def both():
        yield

    class Callable:
        async def __call__(self): ...

    for function in (generator, coroutine, both, functools.partial(generator), Callable(), 2):
        with pytest.raises(TypeError, match=r"^guard "):
            oakum.guard(function)


def test_a_guarded_function_looks_like_the_original():
    guarded = oakum.guard(scale)
    assert (guarded.__name__, guarded.__doc__, guarded.__wrapped__) == ("scale", "Multiplies.", scale)
    assert inspect.signature(guarded) == inspect.signature(scale)
    with pytest.raises(dataclasses.FrozenInstanceError):
        guarded.stats().failures = 1


@isolated
def test_methods_of_every_kind_can_be_called_awaited_and_counted():
    class Model:
        factor = 3

        @oakum.guard(split="items", cost=lambda self, items: self.factor)
        def plain(self, items):
            return scale(items, self.factor)

        @oakum.guard(split="items")
        @classmethod
        def of_class(cls, items):
            return scale(items, cls.factor)

        @oakum.guard
        @staticmethod
        def static(items):
            return scale(items, 3)

    model = Model()
    for method in (model.plain, model.of_class, model.static):
        assert method([1]) == asyncio.run(method.acall(items=[1])) == [3]
        assert method.stats().gpu_calls == 2
        assert list(inspect.signature(method).parameters) == ["items"]
    assert model.plain == model.plain != Model().plain
    assert model.plain.policy.split == ("items",)
    assert cloudpickle.loads(cloudpickle.dumps(model.plain))([2]) == [6]


@isolated
def test_the_result_is_moved_to_the_result_device():
    import numpy as np

    from oakum.frameworks import HOST_ARRAYS

    moved = []  # CuPy cannot compute on the simulator.
    HOST_ARRAYS.move = lambda array, index: moved.append(index) or "moved"
    work = oakum.guard(lambda: {"x": np.zeros(1)}, devices="cpu", result_device="gpu")
    assert (work(), moved) == ({"x": "moved"}, [0])


def test_a_pickled_guard_keeps_its_policy_and_shared_slots_stay_shared():
    slots = oakum.Slots(3)
    pair = oakum.guard(len, slots=slots, fallback=True), oakum.guard(sum, slots=slots)
    first, second = pickle.loads(pickle.dumps(pair))
    assert first.policy.slots is second.policy.slots is not slots
    assert (first.policy.slots.count, first.policy.fallback) == (3, pair[0].policy.fallback)


def test_a_scripts_guarded_function_travels_by_name_and_by_value(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import multiprocessing, pickle, subprocess, sys
import cloudpickle, oakum

@oakum.guard(slots=2)
def factorial(n, *, unit=1):
    return n * factorial(n - 1) if n else unit

if __name__ == "__main__":
    assert pickle.loads(pickle.dumps(factorial)) is factorial
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(factorial, (4,)).get(60), flush=True)
    load = "import pickle, sys; f = pickle.load(sys.stdin.buffer); print(f(5), f, f.policy.slots)"
    subprocess.run([sys.executable, "-c", load], input=cloudpickle.dumps(factorial), check=True)
""")
    assert run_python([str(script)]).stdout.splitlines() == ["24", "120 <guarded factorial> Slots(2)"]
