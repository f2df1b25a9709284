"""Two services each need the other's room in the middle of a request."""

import contextlib
import os
import signal

import pytest

import oakum
from leaving.common import MIB, claims, counter
from recovery.common import start
from service.common import kinds, pids, quietly, tidy
from service.models import Gate
from support import driver, isolated
from support.driver import wait_until


def running(size, **options):
    """A model that holds so much, and runs whatever it is sent."""

    def load(device):
        driver.allocate(size)
        return oakum.guard(lambda work: work(), **options)

    return load


def grow():
    oakum.allocate(60 * MIB).free()
    return "grown"


def lose_the_turn(one, other, tmp_path, work=grow, meanwhile=lambda: None):
    """The futures of a request to each. That to ``other`` asks for room second."""
    first, second = Gate(tmp_path, "first"), Gate(tmp_path, "second")
    early = one.submit(lambda: first.hold() or grow())
    first.await_arrivals()
    late = other.submit(lambda: second.hold() or work())
    second.await_arrivals()
    first.open()
    wait_until(claims)
    meanwhile()
    second.open()
    return early, late


def postponed(events):
    return [each for each in events if each.details.get("step") == "next_turn"]


@pytest.mark.parametrize("kind", ["shared", "own", "batched", "no retry"])
@isolated(env={"OAKUM_WAIT": "10 min"})
@tidy
def test_of_two_requests_that_each_need_the_others_room_the_later_runs_in_the_next_turn(kind, tmp_path):
    events, gate = quietly(), Gate(tmp_path)

    def load(device):
        kept = counter(110 * MIB) if kind == "own" else counter(MIB, 110 * MIB)
        count = kept(device)

        def grow(items):
            count()
            gate.hold()
            oakum.allocate(60 * MIB).free()
            return items

        if kind == "no retry":
            return oakum.guard(grow, retry=False)
        return oakum.batched(grow) if kind == "batched" else grow

    with oakum.Service(load, idle="needed") as one, oakum.Service(load, idle="needed") as other:
        calls = [start(each.wait_ready(), item) for item, each in enumerate((one, other))]
        gate.await_arrivals(2)
        gate.open()
        failures = [each.exception(60) for each in calls if each.exception(60)]
    if kind == "no retry":
        assert ([type(each) for each in failures], postponed(events)) == ([oakum.OutOfMemory], [])
    else:
        assert ([each.result() for each in calls], bool(postponed(events))) == ([0, 1], True)


@pytest.mark.parametrize("kind", ["too large", "no retry, in the result"])
@isolated(env={"OAKUM_WAIT": "10 min"})
@tidy
def test_a_request_that_cannot_fit_or_must_not_run_twice_fails_in_its_own_turn(kind, tmp_path):
    class Result:
        def __reduce__(self):
            return str, (grow(),)

    def work():
        if kind == "too large":
            with contextlib.suppress(oakum.OutOfMemory):
                grow()
            oakum.allocate("512GiB")
        return Result()

    events, load = quietly(), running(110 * MIB, retry=kind == "too large")
    with oakum.Service(load, idle="needed") as one, oakum.Service(load, idle="needed") as other:
        early, late = lose_the_turn(one.wait_ready(), other.wait_ready(), tmp_path, work)
        assert (early.result(60), isinstance(late.exception(60), oakum.OutOfMemory)) == ("grown", True)
    assert postponed(events) == []


@isolated(env={"OAKUM_WAIT": "10 min"})
@tidy
def test_a_reload_meanwhile_lets_both_requests_finish(tmp_path):
    events, load, reloads = quietly(), running(110 * MIB), []

    def reload():
        reloads.append(start(other.reload))
        wait_until(lambda: ("sleep", "reload") in kinds(events))

    with oakum.Service(load, idle="needed") as one, oakum.Service(load, idle="needed") as other:
        calls = lose_the_turn(one.wait_ready(), other.wait_ready(), tmp_path, meanwhile=reload)
        assert [each.result(60) for each in calls] == ["grown"] * 2
        reloads[0].result(60)


@isolated(env={"OAKUM_WAIT": "3s"})
@tidy
def test_a_request_runs_again_although_another_worker_is_still_parking_for_an_earlier_neighbour(tmp_path):
    events, gate = quietly(), Gate(tmp_path)
    with (
        oakum.Service(running(110 * MIB), idle="needed") as one,
        oakum.Service(running(55 * MIB), idle="needed", workers=2) as other,
    ):
        one.wait_ready()
        long = other.wait_ready().submit(gate.hold)
        (slow,) = set(pids(other)) - set(gate.await_arrivals())
        os.kill(slow, signal.SIGSTOP)
        try:
            with pytest.raises(oakum.OutOfMemory):
                oakum.allocate(200 * MIB)
            wait_until(lambda: ("wake", "request") in kinds(events))
            gate.open(), long.result(60)
            early, late = lose_the_turn(one, other, tmp_path)
            wait_until(lambda: postponed(events))
        finally:
            os.kill(slow, signal.SIGCONT)
        assert [early.result(60), late.result(60)] == ["grown"] * 2
