"""``acall``. A call waits in the common queue with no thread, and gets one when it is admitted."""

import asyncio
import contextvars
import threading
from concurrent.futures import Future
from typing import Any

from oakum.core.errors import Busy
from oakum.core.locks import Condition
from oakum.recovery import scheduler
from oakum.recovery.call import Call
from oakum.recovery.threads import run_in_thread
from oakum.recovery.ticket import held_by_caller


async def run_awaiting(call: Call) -> Any:
    if held_by_caller():
        # This loop runs inside a guarded call. Another thread would wait for the slot that this one holds.
        return call.run()
    call.default_slots = call.job.threads
    errand = _Errand(call)
    timer = None
    try:
        call.job.tally.calls[call] = None
        errand.seats = call.plan()
        call.wake = errand.start
        errand.ask()
        if (wait := call.job.policy.wait) == 0:
            errand.stop_waiting()
        elif wait is not None:
            timer = asyncio.get_running_loop().call_later(wait, errand.stop_waiting)
        outcome = await asyncio.wrap_future(errand.future)
    except BaseException:
        # A thread cannot be stopped, so a call that has begun keeps its slot until its attempt ends.
        call.cancel()
        errand.drop()
        raise
    finally:
        if timer is not None:
            timer.cancel()
    if outcome.pop():
        raise outcome.pop()  # Taken out, since its traceback holds this frame.
    return outcome.pop()


class _Errand:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.seats: tuple[scheduler.Seat, ...] = ()
        self.future: Future[list[Any]] = Future()
        """The result or the error, and whether it failed. Asyncio would replace some errors with its own."""
        self.future._condition = Condition()  # Left held, it would stop the call's thread, and so the exit.
        self.future.set_running_or_notify_cancel()  # So that cancelling is left to drop().
        self._context = contextvars.copy_context()
        # Exactly one of a thread and the event loop gets this, and with it the duty to close the call.
        self._claim = threading.Lock()

    def ask(self) -> None:
        with scheduler.paused():
            if not self._claim.locked() and scheduler.ask(self.call, self.seats):
                self.start()

    def stop_waiting(self) -> None:
        with scheduler.paused():
            if not scheduler.is_waiting(self.call) or self._claim.locked():
                return
            try:
                self.seats = self.call.overflow(self.seats)
            except Busy as error:
                self.drop(error)
            else:
                self.ask()

    def start(self) -> None:
        run_in_thread(self._work, refuse=self.drop)

    def drop(self, error: BaseException | None = None) -> None:
        if self._claim.acquire(blocking=False):
            self.call.wake = None
            self.call.close()
            if error is not None:
                self.future.set_result([error, True])

    def _work(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        self.call.wake = None
        try:
            self.future.set_result([self._context.run(self.call.run, self.seats), False])
        except BaseException as error:
            self.future.set_result([error, True])
        finally:
            del self  # The error's traceback holds this frame, and the future holds the error.
