"""Runs ``async def`` handlers on the worker's one event loop, while the request's thread waits."""

import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from oakum.service.worker.thread_settings import start_like_this_one

_END = object()
_Outcomes = queue.SimpleQueue[tuple[Any, BaseException | None]]

_lock = threading.Lock()
_is_exiting = threading.Event()
_loop: Any = None
_tasks: set[Any] = set()


def wait_for(awaitable: Awaitable[Any]) -> Any:
    return _take(_start(awaitable, _Outcomes()))


def iterate(items: AsyncIterator[Any]) -> Iterator[Any]:
    """One task makes all the items, each when it is wanted, so a generator may yield inside any block."""
    import asyncio

    outcomes, wanted = _Outcomes(), asyncio.Queue[bool]()

    async def produce() -> object:
        try:
            async for item in items:
                outcomes.put((item, None))
                if not await wanted.get():
                    break
        finally:
            if close := getattr(items, "aclose", None):
                await close()
        return _END

    _start(produce(), outcomes)
    while (item := _take(outcomes)) is not _END:
        try:
            yield item
        except GeneratorExit:
            _loop.call_soon_threadsafe(wanted.put_nowait, False)
            _take(outcomes)
            raise
        _loop.call_soon_threadsafe(wanted.put_nowait, True)


def _start(awaitable: Awaitable[Any], outcomes: _Outcomes) -> _Outcomes:
    """Its task gets this thread's context."""
    global _loop

    async def report() -> None:
        try:
            outcomes.put((await awaitable, None))
        except BaseException as error:
            outcomes.put((None, error))

    def create_task() -> None:
        _tasks.add(task := _loop.create_task(report()))  # A loop refers to its tasks only weakly.
        task.add_done_callback(_tasks.discard)

    with _lock:
        if _loop is None:
            import asyncio  # Slow to import, and most workers never need it.

            _loop = asyncio.new_event_loop()
            start_like_this_one(_run, "oakum-loop")
            threading.Thread(target=_stop_at_exit, name="oakum-loop", daemon=True).start()
    _loop.call_soon_threadsafe(create_task)
    return outcomes


def _take(outcomes: _Outcomes) -> Any:
    value, error = outcomes.get()
    if error is None:
        return value
    try:
        raise error
    finally:
        del error  # Its traceback holds this frame.


def _run() -> None:
    while not _is_exiting.is_set():
        # One that a task of the user's raises stops the loop. Whoever awaits that task gets it too.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            _loop.run_forever()


def _stop_at_exit() -> None:
    """The main thread counts as ended before the others are joined."""
    threading.main_thread().join()
    _is_exiting.set()
    _loop.call_soon_threadsafe(_loop.stop)
