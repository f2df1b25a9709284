"""A bare supervisor for ``shared_weights``: a Store here, and forked workers that each run a function."""

import faulthandler
import os
import pickle
import select
import signal
import tempfile
import time
import traceback

import oakum
from oakum.service import weights
from oakum.service.transport.channel import Socket, pair
from oakum.service.weights.store import Store

MiB = 1 << 20


class Rig:
    def __init__(self, device="cpu"):
        self.device, self.store, self.sockets = device, Store(), []

    def start(self, function):
        return Worker(self, function)

    def run(self, function):
        """What ``function()`` returns in a new worker."""
        return self.start(function).result()

    def serve_until(self, condition, timeout=100):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"Still false after {timeout} s: {condition}"
            for channel in select.select(self.sockets, [], [], 0.002)[0]:
                if not self.store.serve(channel):
                    self.sockets.remove(channel)


class Worker:
    def __init__(self, rig, function):
        self.rig, self.code = rig, None
        ours, far = pair()
        with Socket(far.detach()) as theirs:
            self._answer, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
            self.pid = os.fork()
            if self.pid == 0:
                ours.close()
                self._work(function, theirs)
        rig.store.attach(self.pid, rig.device, ours)
        rig.sockets.append(ours)
        self._socket = ours

    def _work(self, function, channel):
        code = 1
        try:
            os.dup2(self._stderr.fileno(), 2)
            faulthandler.enable()
            self.rig.store.close()
            device = oakum.device(self.rig.device)
            oakum.use(device)
            weights.connect(channel, device, lambda total: None)
            pickle.dump(function(), self._answer)
            self._answer.flush()
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _has_ended(self):
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            self.code = os.waitstatus_to_exitcode(status)
        return bool(pid)

    def wait(self):
        self.rig.serve_until(self._has_ended)
        self.rig.sockets[:] = [each for each in self.rig.sockets if each is not self._socket]
        self.rig.store.detach(self.pid)
        with self._answer, self._stderr:
            self._answer.seek(0)
            self._stderr.seek(0)
            self.pickled, self.stderr = self._answer.read(), self._stderr.read().decode()
        return self

    def result(self):
        self.wait()
        assert self.code == 0, f"The worker ended with {self.code}:\n{self.stderr}"
        return pickle.loads(self.pickled)


def never():
    raise AssertionError("The weights were built again.")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def watch_least_free():
    """A list that gets the GPU's free memory after each new chunk, which is when the most is in use."""
    from oakum.service.weights.moving import Mover

    seen, grow = [], Mover._grow

    def measured(mover, **how):
        grow(mover, **how)
        seen.append(oakum.current().memory().free)

    Mover._grow = measured
    return seen
