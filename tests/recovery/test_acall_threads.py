"""The threads that run ``acall``: their reuse, a shortage of them, Ctrl-C and exit."""

import asyncio
import random
import signal
import sys
import threading

import oakum
from oakum.recovery import GuardStats
from recovery.common import occupied, raises, until, wait_until, where
from support import isolated, run_python


@isolated
def test_acall_threads_are_reused_rather_than_piling_up():
    work = oakum.guard(abs)

    async def main():
        for _ in range(1000):
            assert await asyncio.gather(*map(work.acall, range(-4, 0))) == [4, 3, 2, 1]

    sys.setswitchinterval(1e-5)
    asyncio.run(main())
    # A call can get a new thread while the last is still tidying up, so there may be more than four.
    assert 1 <= sum(thread.name == "oakum-acall" for thread in threading.enumerate()) <= 40


@isolated
def test_an_acall_does_not_wait_behind_the_finalizer_of_a_cancelled_ones_argument():
    began, go_on, finalizing, done = (threading.Event() for _ in range(4))

    class Slow:
        def __del__(self):
            finalizing.set()
            done.wait(60)

    async def main():
        work = oakum.guard(lambda argument: began.set() or go_on.wait(30), slots=1)
        task = asyncio.create_task(work.acall(Slow()))
        await until(began.is_set)
        task.cancel()
        await asyncio.wait([task])
        del task
        await asyncio.sleep(0)
        go_on.set()
        await until(finalizing.is_set)
        assert await asyncio.wait_for(work.acall(None), 20)

    try:
        asyncio.run(main())
    finally:
        done.set()


@isolated(timeout=60)
def test_a_real_ctrl_c_while_an_acall_is_handed_to_a_thread_strands_nothing():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    loop, chance, slots = asyncio.new_event_loop(), random.Random(0), oakum.Slots(1)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    work, queued = oakum.guard(where, slots=slots), []

    @oakum.guard(slots=slots)
    def hold(seconds):
        queued.append(asyncio.run_coroutine_threadsafe(work.acall(), loop))
        wait_until(lambda: work.stats().waiting)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    for _ in range(500):
        with raises(KeyboardInterrupt):
            hold(chance.uniform(1e-6, 1e-4))
            wait_until(lambda: False)
        assert queued.pop().result(30) == "cuda:0"


def test_exit_waits_for_an_acall_that_is_running():
    code = """
        import asyncio, atexit, threading, oakum
        from oakum.recovery import threads
        from recovery.common import wait_until

        began = threading.Event()

        @oakum.guard
        def work():
            began.set()
            wait_until(lambda: threads._is_exiting)
            print("ended")

        async def main():
            asyncio.create_task(work.acall())
            await asyncio.to_thread(began.wait)

        asyncio.run(main())
        atexit.register(print, "exit")
    """
    assert run_python(code).stdout == "ended\nexit\n"


def test_exit_waits_for_a_thread_that_an_acall_started():
    code = """
        import asyncio, atexit, threading, oakum

        def save():
            threading.main_thread().join()
            print("saved", threading.current_thread().daemon)

        asyncio.run(oakum.guard(lambda: threading.Thread(target=save).start()).acall())
        atexit.register(print, "exit")
    """
    assert run_python(code).stdout == "saved False\nexit\n"


def test_an_acall_that_gets_its_thread_just_as_exit_begins_is_refused():
    code = """
        import asyncio, threading, oakum
        from oakum.recovery import threads
        from recovery.common import wait_until

        starting = threading.Event()

        def start_slowly(thread, start=threading.Thread.start):
            start(thread)
            starting.set()
            wait_until(lambda: threads._is_exiting)

        async def main():
            threading.Thread.start = start_slowly
            try:
                await oakum.guard(print).acall("began")
            except RuntimeError as error:
                print(error)

        threading.Thread(target=asyncio.run, args=[main()]).start()
        starting.wait()
    """
    assert run_python(code).stdout == "An acall cannot begin while the interpreter is exiting.\n"


@isolated
def test_a_long_queue_that_can_get_no_threads_fails_whole_and_keeps_no_slot():
    slots = oakum.Slots(1)
    work = oakum.guard(where, slots=slots)

    async def main():
        with occupied(slots=slots):
            tasks = [asyncio.create_task(work.acall()) for _ in range(2000)]
            await asyncio.sleep(0)
            threading.stack_size(1 << 60)  # No thread can start, as at a limit on their number.
        errors = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)
        assert {str(error) for error in errors} == {"can't start new thread"}
        assert work.stats() == GuardStats(failures=2000)
        threading.stack_size(0)
        assert await work.acall() == "cuda:0"

    asyncio.run(main())


@isolated
def test_no_thread_is_started_where_ctrl_c_could_jam_it():
    starters = []

    def note(thread, start=threading.Thread.start):
        starters.append(threading.get_ident())
        start(thread)

    threading.Thread.start = note
    assert asyncio.run(oakum.guard(where).acall()) == "cuda:0"
    assert len(starters) == 1
    assert starters != [threading.main_thread().ident]


def test_an_acall_from_a_finalizer_at_exit_is_refused_rather_than_hanging():
    code = """
        import asyncio, gc, oakum

        work = oakum.guard(abs)

        class Late:
            def __del__(self):
                for _ in range(3):  # More than there are idle threads.
                    try:
                        asyncio.run(work.acall(-1))
                    except RuntimeError as error:
                        print(error, flush=True)

        asyncio.run(work.acall(-1))
        gc.collect()
        late = Late()
        late.cycle = late  # So that it is left to the last collection.
        del late
    """
    assert run_python(code).stdout == "An acall cannot begin while the interpreter is exiting.\n" * 3
