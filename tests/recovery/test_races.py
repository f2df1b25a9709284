"""Calls that meet at awkward moments: nested, in tasks, cancelled in mid-ladder, or under a finalizer."""

import asyncio
import concurrent.futures
import itertools
import sys
import threading

import pytest

import oakum
from oakum.recovery import GuardStats, scheduler, ticket
from oakum.testing import fault
from recovery.common import (
    MIB,
    cuda_out_of_memory,
    occupied,
    raises,
    record_events,
    start,
    steps,
    wait_until,
    where,
)
from support import driver, isolated


def fails_on_a_gpu():
    if where() != "cpu":
        raise cuda_out_of_memory()
    return where()


@pytest.mark.parametrize("use", ["call", "block", "acall", "cpu"])
@isolated
def test_a_caller_that_has_no_slot_does_not_lift_a_nested_cap(use):
    slots = oakum.Slots(1)
    options = {"cpu_slots": slots, "devices": "cpu"} if use == "cpu" else {"slots": slots}
    deepest = oakum.guard(where, **options)
    inner = oakum.guard(lambda: deepest(), **options)

    @oakum.guard(devices=options.get("devices"))
    def outer():
        if use != "block":
            return inner()
        with slots:
            return inner()

    with occupied(**options):
        future = start(asyncio.run, outer.acall()) if use == "acall" else start(outer)
        wait_until(lambda: future.done() or scheduler._lanes)
        assert not future.done()
    assert future.result(30) == ("cpu" if use == "cpu" else "cuda:0")
    assert not scheduler.running


@isolated
def test_a_nested_call_takes_its_slot_ahead_of_those_who_wait_for_its_caller():
    ticket._SPELLS_WAITING_TO_BE_ALONE = (60,)
    slots, futures = oakum.Slots(1), []
    inner = oakum.guard(where, slots=slots, wait=0)
    costly = oakum.guard(where, slots=slots, cost=lambda: "200MiB")
    large = oakum.guard(fails_on_a_gpu, slots=slots, fallback="out_of_memory")

    @oakum.guard(cost=lambda: "200MiB")
    def outer():
        for waiter in (large, costly):
            futures.append(start(waiter))
            wait_until(lambda waiter=waiter: waiter.stats().waiting)
        return inner()

    assert [outer(), *(future.result(30) for future in futures)] == ["cuda:0", "cpu", "cuda:0"]


@isolated
def test_a_nested_call_is_no_company_for_its_caller():
    events = record_events()
    inner = oakum.guard(fails_on_a_gpu, slots=1)
    assert oakum.guard(lambda: inner(), fallback=True)() == "cpu"
    assert "alone" not in steps(events)


@isolated
def test_tasks_started_inside_a_block_use_its_slot():
    slots = oakum.Slots(1)
    work = oakum.guard(where, slots=slots, wait=1)

    async def main():
        with slots:
            return await asyncio.gather(work.acall(), asyncio.wait_for(work.acall(), 30))

    assert asyncio.run(main()) == ["cuda:0"] * 2


@isolated
def test_a_call_does_not_block_the_task_whose_slot_it_needs():
    slots = oakum.Slots(1)
    work = oakum.guard(where, slots=slots)

    async def hold():
        with slots:
            await asyncio.sleep(0)

    async def main():
        holder = asyncio.create_task(hold())
        await asyncio.sleep(0)
        assert oakum.guard(where, slots=slots, fallback="busy")() == "cpu"
        with raises(oakum.Busy, "Other tasks of this thread"):
            work()
        return await work.acall(), await holder

    assert start(asyncio.run, main()).result(10) == ("cuda:0", None)
    assert not scheduler.running


@pytest.mark.parametrize("awaited", ["the cpu", "being alone"])
@isolated
def test_an_acall_cancelled_in_mid_ladder_leaves_the_queue(awaited):
    ticket._SPELLS_WAITING_TO_BE_ALONE = (60,)
    cpu_slots, runs = oakum.Slots(1), []

    @oakum.guard(cpu_slots=cpu_slots, fallback="out_of_memory")
    def work():
        runs.append(where())
        fails_on_a_gpu()

    async def main():
        task = asyncio.create_task(work.acall())
        await asyncio.to_thread(wait_until, lambda: runs and work.stats().waiting)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: work.stats().failures)

    with occupied(cpu_slots=cpu_slots, devices="cpu" if awaited == "the cpu" else None):
        asyncio.run(main())
        assert oakum.guard(where, wait=0)() == "cuda:0"
    assert runs == ["cuda:0"] * 2
    assert work.stats() == GuardStats(retries=1, failures=1)


@isolated
def test_acall_raises_the_very_error_that_the_function_raised():
    @oakum.guard
    def work(error):
        raise error

    async def main():
        for error in (TimeoutError("a"), concurrent.futures.CancelledError(), KeyError("b")):
            with raises(type(error)) as caught:
                await work.acall(error)
            assert caught[0] is error

    asyncio.run(main())


@isolated
def test_a_cache_left_by_a_call_that_ends_just_before_the_retry_is_emptied():
    @oakum.guard
    def foreign():
        if driver.free_memory() < 200 * MIB:
            raise cuda_out_of_memory()
        return where()

    inside, leave = threading.Event(), threading.Event()

    @oakum.guard
    def other():
        buffer = oakum.allocate("200MiB")
        inside.set()
        leave.wait(30)
        buffer.free()

    future = start(other)
    assert inside.wait(30)
    oakum.on_event(lambda event: (leave.set(), future.result(30)))
    assert foreign() == "cuda:0"


@isolated
def test_a_context_that_dies_while_a_call_waits_to_be_alone_sends_it_to_the_cpu():
    work = oakum.guard(lambda: str(oakum.allocate("200MiB").device), fallback="context_lost")
    futures = []

    @oakum.guard
    def guilty():
        held = oakum.allocate("200MiB")
        futures.append(start(work))
        wait_until(lambda: work.stats().waiting)
        held.free()
        fault()

    with raises(oakum.ContextLost):
        guilty()
    assert futures[0].result(30) == "cpu"


@isolated
def test_a_block_that_the_collector_ends_inside_the_scheduler_loses_no_slot():
    slots, closed = oakum.Slots(1), threading.Event()
    # Were it to leave while the block is still ending, it would need the lock that this test is holding.
    waiter = oakum.guard(lambda: closed.wait(30) and where(), slots=slots)

    def block():
        with slots:
            yield

    def collected(at):
        """Ends the block at the ``at``-th call in the scheduler, as a finalizer might."""
        points, abandoned = itertools.count(), block()
        next(abandoned)
        closed.clear()
        future = start(waiter)
        wait_until(lambda: waiter.stats().waiting)

        def profile(frame, event, argument):
            if frame.f_code.co_filename == scheduler.__file__ and next(points) == at:
                abandoned.close()
                closed.set()
                wait_until(lambda: not scheduler.running or scheduler._lanes)

        sys.setprofile(profile)
        try:
            scheduler.share(scheduler.Request())
        finally:
            sys.setprofile(None)
        abandoned.close()
        closed.set()
        assert future.result(30) == "cuda:0"
        assert not scheduler.running, at
        return next(points) > at

    assert len(list(itertools.takewhile(collected, itertools.count()))) > 10
