"""``acall``. A call waits in the common queue with no thread, and gets one when it is admitted."""

import asyncio
import contextlib
import contextvars
import threading
from typing import Any

from oakum import frameworks
from oakum.core.errors import Busy
from oakum.recovery import scheduler
from oakum.recovery.call import Call
from oakum.recovery.threads import run_in_thread
from oakum.recovery.ticket import held_by_caller


async def run_awaiting(call: Call) -> Any:
    if held_by_caller():
        # This loop runs inside a guarded call. Another thread would wait for the slot that this one holds.
        return call.run()
    call.default_slots = call.job.threads
    pending = _PendingCall(call)
    timer = None
    try:
        call.job.tally.calls[call] = None
        pending.seats = call.plan()
        call.wake = pending.start
        pending.ask()
        if (wait := call.job.policy.wait) == 0:
            pending.stop_waiting()
        elif wait is not None:
            timer = asyncio.get_running_loop().call_later(wait, pending.stop_waiting)
        await pending.done.wait()
    except BaseException:
        # A thread cannot be stopped, so a call that has begun keeps its slot until its attempt ends.
        call.cancel()
        pending.drop()
        raise
    finally:
        if timer is not None:
            timer.cancel()
    if pending.outcome.pop():
        raise pending.outcome.pop()  # Taken out, since its traceback holds this frame.
    return pending.outcome.pop()


class _PendingCall:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.seats: tuple[scheduler.Seat, ...] = ()
        self.outcome: list[Any] = []
        """The result or the error, and whether it failed. A future would replace some errors with its own."""
        self.done = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._context, self._modes = contextvars.copy_context(), frameworks.thread_modes()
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
                self._finish(error, failed=True)

    def _work(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        self.call.wake = None
        try:
            with contextlib.ExitStack() as modes:
                for enter in self._modes:
                    modes.enter_context(enter())
                result = self._context.run(self.call.run, self.seats)
            self._finish(result, failed=False)
        except BaseException as error:
            self.call.close()
            self._finish(error, failed=True)
        finally:
            del self  # The error's traceback holds this frame, and the outcome holds the error.

    def _finish(self, value: object, *, failed: bool) -> None:
        self.outcome += [value, failed]
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.done.set)
