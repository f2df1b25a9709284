"""A service's public behaviour, which is the same on real workers and under ``testing.inline``."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import time

import pytest

import oakum
import oakum.testing
from oakum.service.worker import coroutines
from recovery.common import raises, start
from service.common import LONG, descriptors, quietly, tidy
from service.models import Gate, Held, call, each, lines, outcomes, tally, together
from support import isolated
from support.driver import wait_until


def both_ways(test):
    @functools.wraps(test)
    def run(way, tmp_path):
        quietly()
        coroutines.wait_for(asyncio.sleep(0))  # A process keeps its one event loop for handlers.
        with oakum.testing.inline() if way == "inline" else contextlib.nullcontext():
            tidy(test)(way=way, tmp_path=tmp_path)

    return pytest.mark.parametrize("way", ["workers", "inline"])(isolated(on="none")(run))


@dataclasses.dataclass
class Point:
    values: list


@both_ways
def test_values_are_copied_both_ways_and_what_cannot_be_pickled_is_refused(way, tmp_path):
    import numpy as np

    with oakum.Service(call, queue_bytes="4MiB") as service:
        assert (service(os.getpid) == os.getpid()) == (way == "inline")
        point = Point([1])
        assert (service(lambda point: point.values.append(2) or point, point), point) == (
            Point([1, 2]),
            Point([1]),
        )
        assert service(np.sum, np.ones(1 << 18)) == 1 << 18
        with raises(TypeError, "The arguments of call cannot be pickled"):
            service(id, threading.Lock())
        with raises(TypeError, "The result of call cannot be pickled"):
            service(threading.Lock)
        with raises(oakum.TooLarge):
            service(bytes, 5 << 20)
        with raises(KeyError) as caught:
            service.options(request_id=" r-1 ")({}.pop, "absent")
        assert (caught[0].request_id, "for request r-1" in str(caught[0].__cause__)) == ("r-1", True)
        with raises(oakum.WorkerDied):
            service(exit_with, 3)
        assert (service(abs, -1), service.health().failed) == (1, 4)
    with raises(oakum.Unavailable, "closed"):
        service(abs, 1)


def exit_with(status):
    raise SystemExit(status)


@both_ways
def test_every_way_of_calling_reaches_the_methods_of_a_mapping(way, tmp_path):
    async def negate(number):
        return -number

    async def main(service):
        return [
            await service.method("negate").acall(1),
            *[it async for it in service.method("count").astream(2)],
        ]

    def load(device):
        return {
            "negate": negate,
            "count": lambda count: iter(range(count)),
            "items": abs,
            "double": oakum.batched(lambda numbers: [2 * it for it in numbers]),
        }

    with oakum.Service(load, concurrency=2) as service:
        assert asyncio.run(main(service)) == [-1, 0, 1]
        assert list(service.method("count").stream(20)) == list(range(20))
        assert service.method("items").submit(-3).result(LONG) == 3
        assert list(service.method("double").map(range(99))) == list(range(0, 198, 2))
        assert sorted(service.method("negate").map_unordered([5, 6])) == [(0, -5), (1, -6)]
        assert all(
            isinstance(it, oakum.Client) for it in (service, service.method("items"), oakum.connect("x"))
        )
        with raises(AttributeError, "The dict that", "Did you mean negate?"):
            service.method("negat")(1)
        with raises(TypeError, "count, double, items, negate"):
            service(1)
    with (
        oakum.Service(lambda device: {"resnet-50": abs}) as service,
        raises(oakum.Unavailable, "'resnet-50'"),
    ):
        service.wait_ready(LONG)


@both_ways
def test_a_batch_fails_only_its_guilty_request_and_lists_its_requests(way, tmp_path):
    @oakum.batched
    def run(numbers):
        ids = [request.id for request in oakum.current_batch()]
        return [
            (12 // number, id, oakum.current_request() is None)
            for number, id in zip(numbers, ids, strict=True)
        ]

    with oakum.Service(
        lambda device: Held(run), warmup=lambda model: tally(tmp_path / "warm", type(model).__name__)
    ) as service:
        found = outcomes(together(service, tmp_path, each(1, 2, 0, 3)))
        assert [it[::2] for it in found if isinstance(it, tuple)] == [(12, True), (6, True), (4, False)]
        assert len({found[0][1], found[1][1], found[2].request_id, found[3][1]}) == 4
        assert service.method("run").options(request_id=7)(4) == (3, "7", False)
        assert (service.health().isolations, lines(tmp_path / "warm")) == (1, ["Held"])
    assert (oakum.current_request(), oakum.current_batch()) == (None, [])


@both_ways
def test_a_handler_sees_its_deadline_and_that_its_caller_has_left(way, tmp_path):
    def work():
        request = oakum.current_request()
        tally(tmp_path / "began", request.cancelled)
        while not request.cancelled:
            time.sleep(0.002)

    def stream():
        yield work()

    with oakum.Service(call) as service:
        began, deadline = (
            time.monotonic(),
            service.options(timeout=100)(lambda: oakum.current_request().deadline),
        )
        assert began + 100 < deadline < time.monotonic() + 100
        assert service(lambda: oakum.current_request().deadline) is None
        future = service.submit(work)
        wait_until(lambda: lines(tmp_path / "began"))
        future.cancel()
        with service.stream(stream):
            wait_until(lambda: len(lines(tmp_path / "began")) == 2)
        assert service.submit(lambda: oakum.current_request().cancelled).result(LONG) is False
    assert lines(tmp_path / "began") == ["False"] * 2


@both_ways
def test_urgent_requests_pass_those_that_are_queued_or_were_sent_ahead(way, tmp_path):
    gate = Gate(tmp_path)

    def note(items):
        tally(tmp_path / "order", "".join(items))
        return gate.hold(items)

    def load(device):
        return {"batch": oakum.batched(note, max_size=2), "plain": lambda item: note([item])}

    for urgent, expected in [("batch", ["a", "!b", "cd", "ef"]), ("plain", ["a", "!", "bc", "de", "f"])]:
        with oakum.Service(load) as service:
            futures = [service.method("batch").submit("a")]
            gate.await_arrivals(len(gate.arrivals()) + (not lines(tmp_path / "order")))
            futures += map(service.method("batch").submit, "bcdef")
            futures.append(service.options(priority=1).method(urgent).submit("!"))
            service.wait_ready(LONG)
            gate.open()
            outcomes(futures)
        assert "".join(lines(tmp_path / "order")) == "".join(expected)
        assert lines(tmp_path / "order")[1] == expected[1]
        (tmp_path / "order").unlink()
        gate = Gate(tmp_path, "second")


@both_ways
def test_map_keeps_workers_busy_behind_a_slow_item_within_a_bound(way, tmp_path):
    gate, read = Gate(tmp_path), []
    with oakum.Service(lambda device: lambda item: item or gate.hold(0), workers=2) as service:
        results = service.map(read.append(number) or number for number in itertools.count())
        first = start(next, results)
        wait_until(lambda: len(read) > 1024 and service.health().completed == len(read) - 1)
        gate.open()
        assert [first.result(LONG), *itertools.islice(results, 1999)] == list(range(2000))
        assert len(read) < 2100
        results.close()
        gate.shut()
        results = service.map_unordered(range(50))
        assert sorted(itertools.islice(results, 49)) == [(number, number) for number in range(1, 50)]
        gate.open()
        assert list(results) == [(0, 0)]


@isolated(on="none")
@tidy
def test_large_results_that_wait_behind_a_slow_item_share_a_descriptor(tmp_path):
    gate = Gate(tmp_path)
    with oakum.Service(
        lambda device: lambda item: bytes(50_000) if item else gate.hold(), workers=2
    ) as service:
        results = start(list, service.wait_ready(LONG).map(range(300)))
        wait_until(lambda: service.health().completed == 299)
        held = sum("oakum-results" in each for each in descriptors())
        gate.open()
        assert (held <= 2, len(results.result(LONG))) == (True, 300)


@both_ways
def test_odd_attributes_and_a_dict_with_methods_of_its_own_still_load(way, tmp_path):
    class Settings:
        def __call__(self): ...
        def __getattr__(self, name):
            raise KeyError(name)

    class Registry(dict):
        def run(self, name):
            return self[name](-1)

    def load(device):
        registry = Registry({"a-b": abs})
        registry.settings = Settings()
        return registry

    with oakum.Service(load) as service:
        assert service.method("run")("a-b") == 1


@both_ways
def test_a_stream_that_raises_a_stop_does_not_look_complete(way, tmp_path):
    def count():
        yield 1
        raise StopAsyncIteration

    async def read(stream):
        return [item async for item in stream]

    with oakum.Service(call) as service, raises(RuntimeError, "raised StopAsyncIteration"):
        asyncio.run(read(service.astream(count)))


@both_ways
def test_a_full_queue_a_restart_a_reload_and_recycling(way, tmp_path):
    gate = Gate(tmp_path)

    def load(device):
        tally(tmp_path / "loads")
        return call(device)

    with oakum.Service(load, queue=1, max_requests=3).wait_ready(LONG) as service:
        futures = [service.submit(gate.hold, 1), service.submit(abs, 2)]
        with raises(oakum.Busy):
            service.submit(abs, 3)
        gate.open()
        assert (outcomes(futures), len(lines(tmp_path / "loads"))) == ([1, 2], 1)
        assert (service(abs, 3), service(abs, 4), len(lines(tmp_path / "loads"))) == (3, 4, 2)
        assert (service.restart(LONG).health().faults, len(lines(tmp_path / "loads"))) == (0, 3)
        assert (service.reload(lambda device: str.upper, LONG)("a"), service.health().version) == ("A", 2)


def test_inline_lets_mocks_caplog_and_breakpoint_reach_the_handler(caplog, monkeypatch):
    import logging
    import sys
    from unittest import mock

    model, stops = mock.Mock(return_value=5), []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_locals["text"]) or time.sleep(0.7)
    )

    def answer(text):
        logging.getLogger("model").warning("saw %s", text)
        sys.breakpointhook()
        return model(text)

    with oakum.testing.inline():
        service = oakum.Service(lambda device: answer, devices=["cpu"], timeout=0.01)
    with service:
        assert service("a") == 5
    assert (model.mock_calls, caplog.messages, stops) == ([mock.call("a")], ["saw a"], ["a"])
