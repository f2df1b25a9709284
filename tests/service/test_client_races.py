"""Races in a client. Each test holds one of its threads at the worst moment."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import oakum
from oakum.service import protocol
from oakum.service.client.connection import Connection
from recovery.common import raises
from service.common import LONG
from service.models import Gate, call, lines, tally
from serving.common import in_fork, serving, socket_path
from support import isolated
from support.driver import wait_until

on_the_cpu = isolated(on="none")


@on_the_cpu
def test_a_cancel_does_not_overtake_the_held_request_that_it_is_for(tmp_path):
    post, submits = Connection.post, []
    is_sending, has_cancelled = threading.Event(), threading.Event()

    def post_the_second_late(connection, message, *files):
        if type(message) is protocol.Submit:
            submits.append(message)
            if len(submits) == 2:
                is_sending.set()
                has_cancelled.wait(LONG)
        return post(connection, message, *files)

    Connection.post = post_the_second_late
    with socket_path() as path, oakum.connect(path) as client:
        patient, gate = client.options(wait=LONG), Gate(tmp_path)
        ahead, held = patient.submit(gate.hold), patient.submit(tally, tmp_path / "runs")
        with serving(path=path):
            assert is_sending.wait(LONG)
            assert held.cancel()
            has_cancelled.set()
            wait_until(lambda: len(client._handle.session.connection.requests) == 1)
            gate.open()
            ahead.result(LONG)
            assert (client(abs, -1), lines(tmp_path / "runs")) == (1, [])


@on_the_cpu
def test_a_connection_that_ends_as_it_is_made_is_not_kept():
    class Poller:
        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            return getattr(self.real, name)

        def register(self, *arguments):
            session.poller = self.real
            first.kill()
            self.real.register(*arguments)
            wait_until(lambda: not session.connections)

    with socket_path() as path, oakum.connect(path) as client:
        session = client._handle.session
        session.start_reader()
        session.poller = Poller(session.poller)
        with serving(path=path) as first:
            with oakum.connect(path) as other:
                other.wait_ready(LONG)
            with raises(oakum.Unavailable):
                client.submit(abs, -1).result(LONG)
        with serving(path=path):
            assert client.options(wait=LONG).submit(abs, -2).result(LONG) == 2


@on_the_cpu
def test_a_fork_does_not_keep_its_parents_closed_connection_open():
    def ones():
        yield np.ones(100_000)

    with oakum.Service(call).wait_ready(LONG) as service:
        stream = service.stream(ones)
        connection = service._handle.session.connection
        wait_until(lambda: connection.borrowed)  # It lives on for the unread result.
    _, end = in_fork(connection.socket.fileno)
    assert (end(), next(stream).sum()) == (-1, 100_000)


@oakum.batched(max_size=2)
def echo(items):
    return items


def deferring(service, item):
    """Returns its future, once a request is waiting to leave with others, as a map's items do."""
    session = service._handle.session
    session.send = lambda request, connection: session.defer(request)
    try:
        return service.submit(item)
    finally:
        del session.send


def without_the_readers_help(service):
    session = service._handle.session
    send = session.send_deferred
    session.send_deferred = lambda: threading.get_ident() == session.reader or send()
    return session


@on_the_cpu
def test_ctrl_c_as_requests_leave_together_ends_its_threads_and_spares_the_others():
    post = Connection.post

    def interrupt(connection, message, *files):
        Connection.post = post
        raise KeyboardInterrupt

    with oakum.Service(lambda device: echo).wait_ready(LONG) as service, ThreadPoolExecutor(1) as other:
        session = without_the_readers_help(service)
        theirs, own = other.submit(deferring, service, 1).result(), deferring(service, 2)
        Connection.post = interrupt
        with raises(KeyboardInterrupt):
            service(3)
        other.submit(session.send_deferred)
        assert theirs.result(LONG) == 1
        with raises(oakum.Unavailable, "interrupted"):
            own.result(LONG)


@on_the_cpu
def test_a_cancel_does_not_overtake_requests_that_leave_together():
    post, posted = Connection.post, []

    def cancel_first(connection, message, *files):
        if type(message) is protocol.Submits:
            assert future.cancel()
        posted.append(type(message))
        return post(connection, message, *files)

    with oakum.Service(lambda device: echo).wait_ready(LONG) as service:
        session = without_the_readers_help(service)
        future = deferring(service, np.ones(100_000))
        Connection.post = cancel_first
        session.send_deferred()
        assert posted[0] is protocol.Submits


@on_the_cpu
def test_an_urgent_maps_items_start_in_order():
    def load(device):
        serials = itertools.count()
        return oakum.batched(max_size=8)(lambda items: [next(serials) for _ in items])

    def items():
        for number in range(200):
            if number % 10 == 0:  # The next would leave at once, while some before it are still deferred.
                wait_until(lambda: not service._handle.session.connection.requests)
            yield number

    with oakum.Service(load).wait_ready(LONG) as service:
        assert list(service.options(priority=1).map(items())) == list(range(200))
