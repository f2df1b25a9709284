"""A server that is slow to start or makes way for another."""

import contextlib
import ctypes
import fcntl
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import oakum
from oakum.service import address, greeting
from oakum.service.address import Listener
from recovery.common import raises
from service import models
from service.common import LONG, kinds, quietly
from serving.common import serving, socket_path
from support import isolated
from support.driver import wait_until


@isolated(on="none")
def test_waiting_for_a_server_outlasts_one_that_is_silent_and_one_that_hangs_up():
    greeting.PATIENCE = 0.1
    with socket_path() as path, oakum.connect(path) as call, ThreadPoolExecutor(1) as thread:
        with contextlib.closing(Listener(path)) as listener:
            with raises(oakum.DeadlineExceeded, "did not answer"):
                call.wait_ready(0)
            waiting = thread.submit(call.wait_ready, LONG)
            listener.socket.settimeout(LONG)
            for _ in range(3):
                listener.socket.accept()[0].close()
        greeting.PATIENCE = 3
        with serving(path=path):
            assert waiting.result(LONG)(abs, -1) == 1


@isolated(on="none")
def test_a_call_with_a_wait_that_has_not_begun_survives_a_handover():
    quietly()
    with socket_path() as path, oakum.connect(path) as call, ThreadPoolExecutor(1) as thread:
        patient, gate = call.options(wait=LONG), models.Gate(os.path.dirname(path))
        early = patient.submit(len, bytes(2 << 20))  # There is no server yet.
        for ending in (signal.SIGKILL, signal.SIGTERM):
            with serving("--drain-timeout", "50ms", path=path) as server:
                assert early.result(LONG) == 2 << 20
                running = patient.submit(gate.hold)
                wait_until(running.running)
                queued, hasty = patient.submit(len, bytes(2 << 20)), call.submit(abs, -1)
                server.send_signal(ending)
                server.wait(LONG)
            assert isinstance(running.exception(LONG), oakum.WorkerDied)
            assert isinstance(hasty.exception(LONG), oakum.Unavailable)
            early, between = queued, thread.submit(patient, abs, -2)
            with raises(oakum.Unavailable, "Nothing is serving"):
                call.options(wait=0.05)(abs, -1)
        with serving(path=path):
            assert (early.result(LONG), between.result(LONG)) == (2 << 20, 2)


@isolated(on="none")
def test_a_request_with_no_wait_is_never_passed_on_to_a_successor():
    quietly()
    with serving("--drain-timeout", "none") as old, oakum.connect(old.path).wait_ready(LONG) as call:
        gate = models.Gate(old.folder)
        running, queued = call.submit(gate.hold), call.submit(abs, -1)
        gate.await_arrivals()
        old.terminate()
        wait_until(lambda: not call.health().ok and not os.path.exists(old.path))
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
        wait_until(lambda: not call.health().ok and not os.path.exists(old.path))
        with serving(path=old.path):
            call.wait_ready(LONG)
            threading.Timer(0.2, gate.open).start()
            call.close()
            assert running.result(0) == 7


@isolated(on="none")
def test_a_wait_that_reaches_a_draining_server_is_for_the_next_one():
    with serving() as old, oakum.connect(old.path).wait_ready(LONG) as call:
        gate, session = models.Gate(old.folder), call._handle.session
        running, connection = call.submit(gate.hold, 7), session.connection
        gate.await_arrivals()
        old.terminate()
        wait_until(lambda: session.connection is None)
        session.connection, send = connection, session.send

        def send_before_the_news(request, to):
            session.connection = None
            del session.send
            send(request, to)

        session.send = send_before_the_news
        with raises(oakum.DeadlineExceeded):
            call.wait_ready(1)
        wait_until(lambda: not session.held)  # Or it would hold up `close`.
        session.connection, session.send = connection, send_before_the_news
        with serving(path=old.path):
            assert call.wait_ready(LONG)(abs, -1) == 1
        gate.open()
        assert running.result(LONG) == 7


@isolated(on="none")
def test_a_client_that_holds_the_gil_for_long_loses_nothing():
    events = quietly()
    with serving() as server, oakum.connect(server.path).wait_ready(LONG) as call:
        futures = [call.submit(bytes, 30_000) for _ in range(200)]
        ctypes.PyDLL(None).sleep(1)  # As a long call into C may.
        assert [len(future.result(LONG)) for future in futures] == [30_000] * 200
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
