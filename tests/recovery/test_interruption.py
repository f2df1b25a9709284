"""``acall``, and slots that outlast Ctrl-C and cancellation."""

import asyncio
import contextvars
import itertools
import signal
import sys
import threading

import pytest

import oakum
from oakum.recovery import GuardStats, scheduler
from recovery.common import cuda_out_of_memory, occupied, raises, start, until, wait_until, where
from support import isolated


def interrupted(function, at):
    """Raises at the ``at``-th of the points where CPython handles signals. False if there were fewer."""
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and "/oakum/recovery/" in frame.f_code.co_filename:  # noqa: SIM102
            if next(points) == at:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        contextvars.copy_context().run(function)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(points) > at


@pytest.mark.parametrize("use", ["call", "ladder", "block"])
@isolated
def test_ctrl_c_at_any_point_loses_no_slot_and_strands_no_waiter(use):
    import gc

    gc.collect = lambda: 0  # Hundreds of climbs would spend their time here.
    sys.unraisablehook = lambda unraisable: None  # Python drops an interrupt that lands in a finalizer.
    slots, waiters = oakum.Slots(1), []
    waiter = oakum.guard(where, slots=slots)

    def body():
        if not waiters:
            profile = sys.getprofile()
            sys.setprofile(None)
            waiters.append(start(waiter))
            wait_until(lambda: waiter.stats().waiting)
            sys.setprofile(profile)
        if use == "ladder" and where() != "cpu":
            raise cuda_out_of_memory()

    def block():
        with slots:
            body()

    work = oakum.guard(body, slots=slots, cpu_slots=1, fallback="out_of_memory")
    for at in itertools.count():
        waiters.clear()
        reached = interrupted(block if use == "block" else work, at)
        assert [future.result(30) for future in waiters] in ([], ["cuda:0"])
        assert not scheduler.running, at
        assert (work.stats().running, work.stats().waiting) == (0, 0), at
        if not reached:
            break
    assert at > 20


@isolated
def test_a_real_ctrl_c_takes_a_waiting_call_out_of_the_queue():
    slots = oakum.Slots(1)
    work = oakum.guard(where, slots=slots)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def press():
        wait_until(lambda: work.stats().waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with occupied(slots=slots), raises(KeyboardInterrupt):
        start(press)
        work()
    assert work() == "cuda:0"
    assert work.stats() == GuardStats(gpu_calls=1, failures=1)


@isolated(gpus=2)
def test_acall_runs_in_another_thread_on_the_tasks_device():
    work = oakum.guard(lambda: (where(), threading.current_thread() is threading.main_thread()))

    async def main():
        with oakum.gpu(1):
            assert await work.acall() == ("cuda:1", False)
        with raises(ZeroDivisionError):
            await oakum.guard(lambda: 1 / 0).acall()
        with raises(RuntimeError, "StopIteration"):
            await oakum.guard(next).acall(iter(()))

    asyncio.run(main())


@isolated
def test_thousands_of_waiting_acalls_need_no_threads_and_keep_their_order():
    slots, order = oakum.Slots(1), []
    work = oakum.guard(order.append, slots=slots)

    async def main():
        with occupied(slots=slots):
            tasks = [asyncio.create_task(work.acall(number)) for number in range(3000)]
            await asyncio.sleep(0)
            assert (work.stats().waiting, threading.active_count()) == (3000, 2)
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert order == list(range(3000))


@isolated
def test_a_cancelled_acall_leaves_the_queue_or_keeps_its_slot_until_its_thread_ends():
    runs, finish = [], threading.Event()

    @oakum.guard(slots=1, fallback="out_of_memory")
    def work(name):
        runs.append(name)
        if name == "running":
            finish.wait(30)
            raise cuda_out_of_memory()

    async def main():
        tasks = [asyncio.create_task(work.acall(name)) for name in ("running", "queued", "last")]
        await until(lambda: runs)
        tasks[0].cancel(), tasks[1].cancel()
        await asyncio.wait(tasks[:2])
        assert work.stats() == GuardStats(running=1, waiting=1, failures=1)
        finish.set()
        await tasks[2]

    asyncio.run(main())
    assert runs == ["running", "last"]


@isolated
def test_an_acall_overflows_or_is_busy_as_a_call_is():
    slots = oakum.Slots(1)

    async def main():
        for wait in (0, 0.01):
            assert await oakum.guard(where, slots=slots, wait=wait, fallback="busy").acall() == "cpu"
            with raises(oakum.Busy):
                await oakum.guard(where, slots=slots, wait=wait).acall()

    with occupied(slots=slots):
        asyncio.run(main())
    assert not scheduler.running


@isolated
def test_a_loop_that_blocks_or_nests_does_not_deadlock():
    slots = oakum.Slots(1)
    work = oakum.guard(where, slots=slots)

    async def block_behind_own_acall():
        with occupied(slots=slots):
            task = asyncio.create_task(work.acall())
            await asyncio.sleep(0)
        return work(), await task

    async def hold():
        with slots:
            await asyncio.sleep(0)

    async def hold_twice():
        await asyncio.gather(hold(), hold())

    assert asyncio.run(block_behind_own_acall()) == ("cuda:0", "cuda:0")
    assert oakum.guard(lambda: asyncio.run(work.acall()), slots=slots)() == "cuda:0"
    with raises(oakum.Busy, "Other tasks of this thread"):
        asyncio.run(hold_twice())
    assert not scheduler.running
