"""Who runs where, and when."""

import contextlib
import contextvars
import os
import threading

import oakum
from oakum.recovery import GuardStats
from oakum.testing import contexts, hog
from recovery.common import MIB, cuda_out_of_memory, occupied, raises, record_events, start, wait_until, where
from support import isolated


@isolated
def test_functions_that_share_slots_are_served_in_order_of_arrival():
    slots, order = oakum.Slots(1), []
    functions = [oakum.guard(order.append, slots=slots, devices=devices) for devices in (None, "all", [0])]
    with slots:
        futures = []
        for number in range(9):
            futures.append(start(functions[number % 3], number))
            wait_until(lambda: sum(function.stats().waiting for function in functions) == len(futures))
    functions[0]("a latecomer")
    assert order == [*range(9), "a latecomer"]


@isolated
def test_a_number_of_slots_belongs_to_one_function():
    decorate = oakum.guard(slots=1, wait=0)
    inner = decorate(where)
    assert decorate(lambda: start(inner).result(30))() == "cuda:0"


@isolated
def test_a_call_that_waits_too_long_is_busy_and_has_not_run():
    slots = oakum.Slots(1)
    work = oakum.guard(where, slots=slots, wait=0.01)
    with occupied(slots=slots), raises(oakum.Busy, "where", "cuda:0", "wait=0.01"):
        work()
    assert work() == "cuda:0"
    assert work.stats() == GuardStats(gpu_calls=1, failures=1)


@isolated
def test_overflow_goes_to_the_cpu_and_then_to_whichever_slot_frees_first():
    events, slots, cpu_slots = record_events(), oakum.Slots(1), oakum.Slots(1)
    work = oakum.guard(where, slots=slots, cpu_slots=cpu_slots, fallback={"busy"})
    with occupied(slots=slots):
        assert work() == "cpu"
    for first in ("cuda:0", "cpu"):
        with occupied(slots=slots) as free_gpu, occupied(cpu_slots=cpu_slots, devices="cpu") as free_cpu:
            future = start(work)
            wait_until(lambda: work.stats().waiting)
            (free_cpu if first == "cpu" else free_gpu)()
            assert future.result(30) == first
    assert [(event.kind, event.device, event.reason) for event in events] == [
        ("fallback", "cuda:0", "busy")
    ] * 2


@isolated
def test_a_call_that_falls_back_gives_up_its_gpu_slot():
    slots = oakum.Slots(1)
    other = oakum.guard(where, slots=slots, wait=0)

    @oakum.guard(slots=slots, fallback="out_of_memory")
    def work():
        if where() != "cpu":
            raise cuda_out_of_memory()
        return start(other).result(30)

    assert work() == "cuda:0"


@isolated(gpus=2)
def test_a_nested_call_uses_its_callers_slot_and_device():
    slots = oakum.Slots(1)
    inner = oakum.guard(where, slots=slots, devices="all", wait=0)
    outer = oakum.guard(lambda: [inner(), inner()], slots=slots, devices=[1])
    assert outer() == ["cuda:1"] * 2
    with slots, slots:
        assert inner() == "cuda:0"


@isolated
def test_a_thread_that_inherits_the_context_does_not_inherit_the_slot():
    slots = oakum.Slots(1)
    inner = oakum.guard(where, slots=slots, wait=0)
    outer = oakum.guard(lambda: start(contextvars.copy_context().run, inner).result(30), slots=slots)
    with raises(oakum.Busy):
        outer()


@isolated(gpus=2)
def test_calls_that_nest_onto_each_others_gpu_do_not_deadlock():
    slots, both = oakum.Slots(1), threading.Barrier(2)
    inner = oakum.guard(where, slots=slots)

    @oakum.guard(slots=slots, devices="all")
    def outer():
        both.wait(30)
        with oakum.gpu(1 - oakum.current().index):
            nested = inner()
        return where(), nested

    results = {future.result(30) for future in [start(outer), start(outer)]}
    assert results == {("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")}


@isolated(gpus=3)
def test_calls_go_to_the_least_loaded_gpu_unless_the_caller_has_chosen():
    work = oakum.guard(where, devices=["gpu:1", 2])
    assert {work(), work()} == {"cuda:1", "cuda:2"}
    with occupied(devices=[1]):
        assert {work() for _ in range(4)} == {"cuda:2"}
    assert 0 not in contexts()
    with oakum.gpu(0):
        assert work() == "cuda:0"
    with oakum.cpu():
        assert work() == "cpu"


@isolated(gpus=2)
def test_later_calls_choose_their_device_and_move_their_result_as_the_first_does():
    work = oakum.guard(where, devices=[1])
    for _ in range(2):
        assert work() == "cuda:1"
        with oakum.gpu(0):
            assert work() == "cuda:0"
    absent = oakum.guard(where, result_device=5)
    for _ in range(2):
        with raises(oakum.NoDevice, "cuda:5"):
            absent()


@isolated(on="none")
def test_with_no_gpu_all_means_the_cpu_and_a_named_gpu_is_an_error():
    assert oakum.guard(where, devices="all", slots=1, cost=lambda: 1 << 60)() == "cpu"
    with raises(oakum.NoDevice, "cuda:0"):
        oakum.guard(where, devices=[0], fallback=True)()


@isolated
def test_a_costly_call_waits_for_bytes_and_cheaper_ones_do_not_overtake_it():
    order = []
    work = oakum.guard(order.append, cost=lambda size: size * MIB)
    with hog(leave="200MiB"), occupied(cost=lambda: "100MiB"):
        work(90)
        large = start(work, 150)
        wait_until(lambda: work.stats().waiting == 1)
        small = start(work, 60)
        wait_until(lambda: work.stats().waiting == 2)
    large.result(30), small.result(30)
    assert order == [90, 150, 60]


@isolated
def test_a_cost_that_can_never_fit_does_not_run_on_the_gpu():
    oakum.configure(limit="64MiB")
    with raises(oakum.TooLarge, "65", "64", "cuda:0"):
        oakum.guard(lambda: 1 / 0, cost=lambda: 65 * MIB)()
    assert oakum.guard(where, cost=lambda: 65.5 * MIB, fallback="out_of_memory")() == "cpu"
    for bad in (-1, None, float("nan")):
        with raises(ValueError, "cost"):
            oakum.guard(where, cost=lambda bad=bad: bad)()


@isolated
def test_slots_work_with_an_exit_stack_and_across_threads():
    slots = oakum.Slots(1)
    probe = oakum.guard(where, slots=slots, fallback="busy")

    def block():
        with slots:
            yield

    with contextlib.ExitStack() as stack:
        stack.enter_context(slots)
        assert start(probe).result(30) == "cpu"
    suspended = block()
    next(suspended)
    assert start(probe).result(30) == "cpu"
    start(suspended.close).result(30)
    assert start(probe).result(30) == "cuda:0"
    with raises(RuntimeError, "more often"):
        slots.__exit__(None, None, None)


@isolated(on="none")
def test_a_forked_child_does_not_inherit_other_threads_slots():
    import warnings

    slots = oakum.Slots(1)
    work = oakum.guard(where, cpu_slots=slots, wait=0)
    with occupied(cpu_slots=slots), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if (child := os.fork()) == 0:
            try:
                os._exit(work() != "cpu")
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
