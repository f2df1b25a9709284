"""A server that is slow to start or makes way for another, and a client that was frozen."""

import contextlib
import ctypes
import fcntl
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import oakum
from oakum.service.remote import address, channel, client, gateway
from oakum.service.remote.address import Listener
from recovery.common import raises
from service import models
from service.common import LONG, kinds, named, quietly
from serving.common import CALL, serving, socket_path
from support import isolated
from support.driver import wait_until


@isolated(on="none")
def test_waiting_for_a_server_outlasts_one_that_is_silent_and_one_that_hangs_up():
    channel.PATIENCE = 0.1
    with socket_path() as path, oakum.connect(path) as call, ThreadPoolExecutor(1) as thread:
        with contextlib.closing(Listener(path)) as listener:
            with raises(oakum.DeadlineExceeded, "did not answer"):
                call.wait_ready(0)
            waiting = thread.submit(call.wait_ready, LONG)
            listener.socket.settimeout(LONG)
            for _ in range(3):
                listener.socket.accept()[0].close()
        channel.PATIENCE = 3
        with serving(path=path):
            assert waiting.result(LONG)(abs, -1) == 1


@isolated(on="none")
def test_threads_that_connect_together_all_queue_while_the_supervisor_is_slow():
    client.PATIENCE = 0.5
    with socket_path() as path, oakum.Service(CALL) as service, oakum.connect(path) as call:
        served = gateway.Gateway(service.wait_ready(LONG), Listener(path))
        os.kill(supervisor := named("oakum-super"), signal.SIGSTOP)
        try:
            with ThreadPoolExecutor(4) as threads:
                futures = list(threads.map(lambda number: call.submit(abs, -number), range(4)))
        finally:
            os.kill(supervisor, signal.SIGCONT)
        assert [future.result(LONG) for future in futures] == [0, 1, 2, 3]
        served.drain()


@isolated(on="none")
def test_a_request_is_never_passed_on_to_a_successor():
    quietly()
    with serving("--drain-timeout", "none") as old, oakum.connect(old.path).wait_ready(LONG) as call:
        gate = models.Gate(old.folder)
        running, queued = call.submit(gate.hold), call.submit(abs, -1)
        gate.await_arrivals()
        old.terminate()
        wait_until(lambda: call._session.connection is None and not os.path.exists(old.path))
        with serving(path=old.path):
            assert call.wait_ready(LONG)(abs, -2) == 2
            old.terminate()
            assert isinstance(running.exception(LONG), oakum.WorkerDied)
            assert isinstance(queued.exception(LONG), oakum.Unavailable)


@isolated(on="none")
def test_closing_a_client_finishes_what_it_had_asked_of_an_earlier_server():
    with serving() as old, oakum.connect(old.path).wait_ready(LONG) as call:
        gate = models.Gate(old.folder)
        running = call.submit(gate.hold, 7)
        gate.await_arrivals()
        old.terminate()
        wait_until(lambda: call._session.connection is None and not os.path.exists(old.path))
        with serving(path=old.path):
            call.wait_ready(LONG)
            threading.Timer(0.2, gate.open).start()
            call.close()
            assert running.result(0) == 7


@isolated(on="none")
def test_a_client_that_was_dropped_while_frozen_and_idle_goes_on_with_no_fault():
    events = quietly()
    setup = "from oakum.service.remote import gateway; gateway.STALL_SECONDS = 0.8"
    with serving(setup=setup) as server, oakum.connect(server.path).wait_ready(LONG) as call:
        worker = call(os.getpid)
        wait = f"until grep -q stalled {server.log_path}; do sleep 0.05; done"
        ctypes.PyDLL(None).system(wait.encode())  # It keeps the GIL, as a long call into C may.
        assert call(os.getpid) == worker
        call.close()
    assert kinds(events) == []


def test_a_folder_that_another_program_has_locked_is_refused_and_not_waited_for(monkeypatch):
    monkeypatch.setattr(address, "_LOCK_SECONDS", 0.05)
    with socket_path() as path:
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        fcntl.flock(folder, fcntl.LOCK_EX)
        with raises(oakum.InUse, "holds a lock"):
            Listener(path)
        os.close(folder)


@isolated(on="none")
def test_a_signal_stops_a_server_that_is_still_opening_its_files():
    with socket_path() as path:
        os.mkfifo(unread := f"{path}.json")
        with serving("--record", unread, path=path) as server:
            wait_until(lambda: os.path.exists(path))
            server.terminate()
            assert server.wait(LONG) == -signal.SIGTERM
