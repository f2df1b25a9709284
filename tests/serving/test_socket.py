"""Who may use the socket, and what a bad client costs."""

import contextlib
import itertools
import os
import resource
import signal
import socket
import stat
import threading

import pytest
from msgspec.structs import replace

import oakum
from oakum.service import greeting, protocol
from oakum.service.address import Listener, read_path
from oakum.service.transport.channel import Channel, pair
from recovery.common import raises
from service import models
from service.common import LONG, descriptors, family, pids, quietly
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
        wait_until(lambda: f"belongs to user {NOBODY}" in server.log())
        assert call(abs, -1) == 1


@isolated(on="none")
def test_a_bad_greeting_or_message_costs_only_its_connection():
    replies = {
        b"GET / HTTP/1.1\r\n\r\n": b"does not speak",
        b"oakum 0.0.1 call\n": b"install the same version",
        f"oakum {oakum.__version__} call\n".encode(): b"no channel",
        bytes(range(256)) * 300: b"does not speak",
    }
    submit = protocol.Submit(1, "", None, None, None, False, False, b"")
    garbled = [
        b"junk",
        b"\xc1",
        protocol.encode(protocol.Exit(False)),
        protocol.encode(replace(submit, wait=-1)),
    ]
    with serving() as server, oakum.connect(server.path).wait_ready(LONG) as call:
        (supervisor,) = [pid for pid, name in family(server.pid).items() if name == "oakum-super"]
        worker, before = call(os.getpid), len(descriptors(supervisor))
        for data, reply in replies.items():
            with dial(server.path) as stream:
                stream.sendall(data)
                assert reply in read_to_end(stream)
        for data in garbled:
            near, far = pair()
            greeting.greet(server.path, greeting.CALL, [far])
            del far
            channel = Channel(near, protocol.to_client)
            channel.post(protocol.Close(True, True))  # Only the owner's counts.
            near.send(data)
            with raises(EOFError):
                [channel.await_message() for _ in range(2)]
        with dial(server.path) as silent:
            assert call(os.getpid) == worker
            assert b"stalled" in read_to_end(silent)
        assert (call.health().completed, call.health().faults) == (2, 0)
        wait_until(lambda: len(descriptors(supervisor)) == before)


@isolated(on="none")
def test_a_client_says_what_is_wrong_with_the_other_end():
    greeting.PATIENCE = 0.2
    answers = {b"no: it is too new": "too new", b"HTTP/1.1 400": "does not speak", b"": "did not answer"}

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
    quietly()
    with serving("--standby", 1) as server, oakum.connect(server.path).wait_ready(LONG) as call:
        for count in range(1, 6):
            worker = call(os.getpid)
            with raises(oakum.WorkerDied):
                call(models.die, "kill")
            health = call.health()
            assert (health.completed, health.failed, health.faults, health.restarts) == (count,) * 4
            assert worker not in [each.pid for each in health.workers]


@isolated(on="none")
def test_a_client_that_dies_or_freezes_in_a_stream_frees_its_worker():
    def stream_until(number):
        with call.stream(itertools.count) as items, raises(oakum.DeadlineExceeded, "had not been read"):
            next(items)
            os.kill(os.getpid(), number)
            list(items)
        return call(os.getpid)

    quietly()
    with serving("--timeout", 1) as server, oakum.connect(server.path).wait_ready(LONG) as call:
        (worker,) = pids(call)
        assert in_fork(lambda: stream_until(signal.SIGKILL))[1]() is None
        pid, result = in_fork(lambda: stream_until(signal.SIGSTOP))
        try:
            os.waitpid(pid, os.WUNTRACED)
            assert call.submit(os.getpid).result(LONG) == worker
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (result(), call.health().restarts) == (worker, 0)


@isolated(on="none")
def test_500_clients_fit_in_1024_descriptors_and_the_one_too_many_is_refused():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    setup = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    with serving("--workers", 2, "--standby", 1, setup=setup) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(oakum.connect(server.path).wait_ready(LONG))]
        with raises(oakum.Unavailable, "no room for more", "ulimit -n"):
            for _ in range(1024):
                clients.append(stack.enter_context(oakum.connect(server.path)))
                assert clients[-1](len, bytes(100_000)) == 100_000
        assert len(clients) > 500
        assert (clients.pop().health().ok, clients[0].restart(LONG).health().faults) == (True, 0)
        assert [client(abs, -1) for client in clients] == [1] * len(clients)
