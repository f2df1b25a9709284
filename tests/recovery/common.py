"""Small tools for the guard's tests."""

import contextlib
import threading
import time
from concurrent.futures import Future

import oakum

MIB = 1 << 20


def cuda_out_of_memory():
    return RuntimeError("CUDA out of memory. Tried to allocate 48.00 MiB.")


def where():
    return str(oakum.current())


def record_events():
    events = []
    oakum.on_event(events.append)
    return events


def steps(events):
    return [event.details.get("step", event.kind) for event in events]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.001)


async def until(condition):
    import asyncio  # Most tests do without it, and it is slow to import.

    await asyncio.to_thread(wait_until, condition)


def start(function, *args):
    """Runs it in a thread that cannot keep a failed test from exiting."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def occupied(**options):
    """A guarded call is running in another thread throughout the block."""
    inside, leave = threading.Event(), threading.Event()
    future = start(oakum.guard(**options)(lambda: (inside.set(), leave.wait(60))))
    assert inside.wait(30)
    try:
        yield leave.set
    finally:
        leave.set()
        future.result(30)


@contextlib.contextmanager
def raises(kind, *words):
    """Like ``pytest.raises``, whose import would take longer than most of these tests do."""
    caught = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    assert caught, f"{kind.__name__} was not raised."
    assert all(word in str(caught[0]) for word in words), str(caught[0])
