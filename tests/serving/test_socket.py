"""Who may use the socket, and what a bad client costs."""

import contextlib
import itertools
import os
import signal
import socket
import stat
import threading
import time

import pytest

import oakum
from oakum.service.remote import channel, gateway
from oakum.service.remote.address import Listener, read_path
from oakum.service.remote.framing import HEADER, LARGEST, MAGIC, PROTOCOL, encode
from oakum.service.wire import adopt
from recovery.common import raises
from service import models
from service.common import LONG, descriptors, pids, quietly
from serving.common import CALL, command, dial, in_fork, read_to_end, serving, socket_path
from support import isolated
from support.driver import wait_until

NOBODY = 65534


@pytest.mark.parametrize("text", ["", " ", "tcp://127.0.0.1:80", "\0hidden", None, 8000, "/" + "x" * 107])
def test_only_the_path_of_a_unix_socket_is_taken(text):
    with pytest.raises(ValueError, match="socket"):
        oakum.connect(text)


def test_a_path_is_read_as_people_type_it(monkeypatch):
    monkeypatch.setenv("HOME", "/run")
    monkeypatch.chdir("/")
    typed = ["/run/m.sock\n", "UNIX:///run/m.sock", "unix:/run/m.sock", "~/m.sock", "run/./m.sock"]
    assert set(map(read_path, typed)) == {"/run/m.sock"}


@isolated(on="none")
def test_the_socket_is_private_from_its_creation_and_replaces_only_a_stale_one():
    with socket_path() as path:
        os.umask(0)
        modes, listen = [], socket.socket.listen
        socket.socket.listen = lambda *args: (
            modes.append(stat.S_IMODE(os.stat(path).st_mode)) or listen(*args)
        )
        first = Listener(path)
        assert (modes, os.umask(0o22)) == ([0o600], 0)
        refused = command("serve", CALL, "--socket", path)
        assert (refused.returncode, "already serving" in refused.stderr) == (1, True)
        dial(path).close()

        first.socket.close()
        second = Listener(path)
        os.unlink(path)
        models.tally(path, "kept")
        second.close()
        with raises(oakum.InUse, "not a socket"):
            Listener(path)
        assert models.lines(path) == ["kept"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@isolated(on="none")
def test_another_user_is_refused_by_the_file_by_the_client_and_by_the_server():
    def as_nobody(function):
        return in_fork(lambda: os.setuid(NOBODY) or function())[1]()

    def try_to_call():
        with raises(oakum.Unavailable) as caught:
            call(abs, -1)
        return str(caught[0])

    def listen_in_silence():
        with dial(server.path) as stream:
            return read_to_end(stream).decode(errors="replace")

    with serving() as server, oakum.connect(server.path).wait_ready(LONG) as call:
        os.chmod(server.folder, 0o755)
        assert f"User {NOBODY} may not open" in as_nobody(try_to_call)
        os.chmod(server.path, 0o666)
        assert f"belongs to user 0, and this is user {NOBODY}" in as_nobody(try_to_call)
        assert "it serves only user 0" in as_nobody(listen_in_silence)  # Without a byte having been sent.
        assert f"belongs to user {NOBODY}" in server.log()
        assert call(abs, -1) == 1


@isolated(on="none")
def test_a_bad_frame_costs_only_its_connection():
    hello = encode("call", version=oakum.__version__)
    replies = {
        b"GET / HTTP/1.1\r\n\r\n": b"does not speak",
        HEADER.pack(MAGIC, PROTOCOL, LARGEST + 1, 0): b"the limit is",
        HEADER.pack(MAGIC, PROTOCOL + 1, 0, 0): b"speaks protocol",
        hello[:-1]: b"middle of a frame",
        hello[:-1] + b"!": b"garbled frame",
        encode("report"): b"no greeting",
        encode("call", version="0.0.1"): b"install the same version",
        hello + encode("report", completed=-1): b"garbled report",
        hello + encode("report", queued="many"): b"garbled report",
        encode("status", version=oakum.__version__, after=[{}, None, 0]): b'"state": "ready"',
    }
    with serving() as server, oakum.connect(server.path).wait_ready(LONG) as call:
        wait_until(lambda: "Ready" in server.log())  # Its own link to the worker may come after a client's.
        worker, before = call(os.getpid), len(descriptors(server.pid))
        for frame, reply in replies.items():
            with dial(server.path) as stream:
                stream.sendall(frame)
                stream.shutdown(socket.SHUT_WR)
                assert reply in read_to_end(stream)
        peer, _ = channel.greet(server.path, "call")
        with contextlib.closing(peer), adopt(os.dup(peer.descriptor)) as wire:
            wire.sendall(b"\x04\0\0\0\0\0junk")  # To the supervisor itself.
            assert read_to_end(wire) == b""
        assert call(os.getpid) == worker
        assert (call.health().completed, call.health().faults) == (2, 0)
        wait_until(lambda: len(descriptors(server.pid)) == before)


@isolated(on="none")
def test_a_client_says_what_is_wrong_with_the_other_end():
    channel.PATIENCE = 0.2
    newer = HEADER.pack(MAGIC, PROTOCOL + 1, 0, 0)
    answers = {
        newer: f"speaks protocol {PROTOCOL + 1}",
        b"HTTP/1.1 400": "does not speak",
        b"": "did not answer",
    }

    def answer(data):
        with listener.socket.accept()[0] as stream:
            stream.sendall(data)
            read_to_end(stream)

    with socket_path() as path, contextlib.closing(Listener(path)) as listener:
        for data, words in answers.items():
            (thread := threading.Thread(target=answer, args=[data])).start()
            with raises(oakum.Unavailable, path, words):
                oakum.connect(path)(abs, -1)
            thread.join()


@isolated(on="none")
def test_health_is_never_older_than_what_its_client_has_seen():
    def hold_up(event):  # In the thread that hears the supervisor for the server.
        if threading.get_ident() == service._session.connection.exchange.listener:
            time.sleep(0.2)

    quietly()
    with socket_path() as path, oakum.Service(CALL, standby=1) as service, oakum.connect(path) as call:
        served = gateway.Gateway(service.wait_ready(LONG), Listener(path))
        oakum.on_event(hold_up)
        worker = call(os.getpid)
        with raises(oakum.WorkerDied):
            call(models.die, "kill")
        health = call.health()
        assert (health.completed, health.failed, health.faults, health.restarts) == (1, 1, 1, 1)
        assert worker not in [each.pid for each in health.workers]
        served.drain()


@isolated(on="none")
def test_a_client_that_dies_or_stalls_in_a_stream_frees_its_worker():
    def stream_until(number):
        with call.stream(itertools.count) as items, raises(oakum.WorkerDied):
            next(items)
            os.kill(os.getpid(), number)
            for _ in items:
                time.sleep(0.001)
        return call(os.getpid)

    quietly()
    gateway.STALL_SECONDS = 1.5
    with socket_path() as path, oakum.Service(CALL) as service, oakum.connect(path) as call:
        served = gateway.Gateway(service.wait_ready(LONG), Listener(path))
        (worker,) = pids(service)
        with dial(path) as trickle:
            trickle.sendall(MAGIC)
            assert in_fork(lambda: stream_until(signal.SIGKILL))[1]() is None
            pid, result = in_fork(lambda: stream_until(signal.SIGSTOP))
            try:
                os.waitpid(pid, os.WUNTRACED)
                assert call.submit(os.getpid).result(LONG) == worker
            finally:
                os.kill(pid, signal.SIGCONT)
            assert result() == worker
            assert b"it stalled" in read_to_end(trickle)
        assert served.health().restarts == 0
        served.drain()
        assert served.wait_drained(LONG)
