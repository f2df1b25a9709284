"""In a batch, and under ``concurrency``, exactly the guilty requests fail."""

import os
import random
from collections import Counter

import pytest

import oakum
from recovery.common import raises
from service.common import LONG, MIB, kinds, pids, quietly, tidy
from service.models import Gate, Held, OnUnpickle, die, each, lines, outcomes, tally, together
from serving.common import in_fork
from support import isolated

on_the_cpu = isolated(on="none")

ERRORS = {
    "exception": "LookupError",
    "out_of_memory": "TooLarge",
    "fault": "ContextLost",
    "segfault": "WorkerDied",
    "exit": "WorkerDied",
    "hang": "DeadlineExceeded",
}


def answer(request, log):
    number, poison = request
    if poison in ("fault", "segfault", "exit", "hang"):
        tally(log, number)
    if poison == "exception":
        raise LookupError(number)
    return die(poison) if poison else -number


@pytest.mark.parametrize("way", ["batches", "threads", "both"])
@isolated(on=["simulator", "gpu"], timeout=250)
@tidy
def test_among_thousands_from_several_clients_exactly_the_guilty_fail(way, tmp_path):
    events, log, chance = quietly(), tmp_path / "deaths", random.Random(1)
    poisons = dict(zip(chance.sample(range(3000), 3 * len(ERRORS)), list(ERRORS) * 3, strict=True))

    def load(device):
        oakum.allocate(MIB)
        if way == "threads":
            return lambda request: answer(request, log)
        return oakum.batched(lambda requests: [answer(request, log) for request in requests], max_size=16)

    def client(numbers):
        # Only a hang has a short timeout, so that a slow machine fails nobody else.
        views = {"hang": service.options(timeout=0.2)}
        futures = [views.get(poisons.get(n), service).submit((n, poisons.get(n))) for n in numbers]
        found = outcomes(futures)
        assert all(
            each.args == (n,) for n, each in zip(numbers, found, strict=True) if type(each) is LookupError
        )
        return [type(each).__name__ if isinstance(each, Exception) else each for each in found]

    options = {"standby": 2, "concurrency": 1 if way == "batches" else 4, "queue": 4000}
    with oakum.Service(load, **options).wait_ready(LONG) as service:
        forks = [in_fork(lambda at=at: client(range(at, at + 1000)))[1] for at in (1000, 2000)]
        found = client(range(1000)) + forks[0]() + forks[1]()
        assert found == [ERRORS[poisons[n]] if n in poisons else -n for n in range(3000)]
        health = service.wait_ready(LONG).health()
    # On threads a guilty request may also be running when another ends the worker.
    assert way != "batches" or max(Counter(lines(log)).values()) <= 2
    assert (health.state, health.failed, health.completed) == ("ready", len(poisons), 3000 - len(poisons))
    assert 12 <= health.faults <= 24
    assert way == "threads" or health.isolations == [kind for kind, _ in kinds(events)].count("isolate") > 0


@pytest.mark.parametrize("how", ["fault", "abort", "hang", "exception"])
@isolated(on=["simulator", "gpu"])
@tidy
def test_a_fault_that_does_not_repeat_fails_nobody(how, tmp_path):
    events = quietly()

    def run(items):
        if tally(tmp_path / "runs", items) == 1:
            items[0].append("spoiled")
            die(how)
        return items

    with oakum.Service(lambda device: Held(oakum.batched(run))) as service:
        view = service.options(timeout=1 if how == "hang" else None)
        assert outcomes(together(service, tmp_path, each([1], [2], [3]), view)) == [[1], [2], [3]]
    reason = {"fault": "context_lost", "abort": "worker_died", "hang": "deadline_exceeded"}.get(how, how)
    assert [(event.reason, event.details) for event in events if event.kind == "isolate"] == [
        (reason, {"requests": 3})
    ]
    assert lines(tmp_path / "runs")[1:] == (
        ["[[1]]", "[[2], [3]]"] if how == "exception" else ["[[1]]", "[[2]]", "[[3]]"]
    )


@pytest.mark.parametrize("how", ["fault", "segfault", "exception", "out_of_memory"])
@isolated
@tidy
def test_with_retry_false_nothing_runs_twice_and_no_client_sees_anothers_stderr(how, tmp_path):
    quietly()

    def run(items):
        tally(tmp_path / "runs", len(items))
        os.write(2, b"someone's secret\n")
        return die(how) if "bad" in items else items

    with oakum.Service(lambda device: Held(oakum.batched(run, max_size=3)), retry=False) as service:
        *errors, spared = outcomes(together(service, tmp_path, each("a", "bad", "c", "d")))
    assert (lines(tmp_path / "runs"), spared, len(set(map(type, errors)))) == (["3", "1"], "d", 1)
    assert all(isinstance(error, Exception) and "secret" not in str(error) for error in errors)
    assert ("may be innocent" in str(errors[0])) == (how in ("fault", "segfault"))


@on_the_cpu
@tidy
def test_a_crash_in_a_key_or_in_unpickling_costs_one_worker_and_only_its_request(tmp_path):
    quietly()
    run = oakum.batched(list, key=lambda item: item == "bad" and die("segfault"))
    with oakum.Service(lambda device: Held(run)) as service:
        found = outcomes(
            together(service, tmp_path, each(1, "bad", 2, OnUnpickle(os.abort), OnUnpickle(int, "x"), 3))
        )
        assert [type(it) for it in found] == [int, oakum.WorkerDied, int, oakum.WorkerDied, ValueError, int]
        assert (service.health().faults, service.health().isolations) == (2, 0)


@isolated(on=["simulator", "gpu"])
@tidy
def test_the_ladder_halves_a_batch_and_remembers_and_one_that_fits_nowhere_goes_to_the_cpu(tmp_path):
    events = quietly()

    @oakum.guard(fallback={"out_of_memory"})
    @oakum.batched(max_size=16)
    def run(sizes):
        if oakum.current() != oakum.cpu():
            oakum.allocate(sum(sizes) * MIB)
        return [(oakum.current().type, len(sizes))] * len(sizes)

    with oakum.Service(lambda device: Held(run), limit="100MiB") as service:
        assert outcomes(together(service, tmp_path, each(*[20] * 16))) == [("cuda", 4)] * 16
        learning = len(events)
        assert outcomes(together(service, tmp_path, each(*[20] * 16))) == [("cuda", 4)] * 16
        assert (len(events), service.health().splits) == (learning, 2)
        found = outcomes(together(service, tmp_path, each(1, 1, 1000, 1, 1, 1)))
        assert [device for device, _ in found] == ["cuda", "cuda", "cpu", "cuda", "cuda", "cuda"]


@isolated
@tidy
def test_cost_is_given_the_lists_and_keeps_a_batch_from_being_tried(tmp_path):
    quietly()
    run = oakum.guard(
        oakum.batched(lambda sizes: [len(sizes)] * len(sizes)), cost=lambda sizes: sum(sizes) * MIB
    )
    with oakum.Service(lambda device: Held(run), limit="100MiB") as service:
        *fitting, large = outcomes(together(service, tmp_path, each(40, 40, 40, 40, 1000)))
    assert (max(fitting), type(large)) == (2, oakum.TooLarge)


@on_the_cpu
@tidy
def test_a_standby_runs_the_suspects_while_the_worker_serves_and_without_one_the_service_is_degraded(
    tmp_path,
):
    quietly()
    gate = Gate(tmp_path, "suspect")

    def run(items):
        if "bad" in items:
            die("abort")
        return [gate.hold(item) if item == "slow" else item for item in items]

    with oakum.Service(lambda device: Held(oakum.batched(run)), standby=2).wait_ready(LONG) as service:
        suspects = together(service, tmp_path, each("slow", "bad"))
        (isolating,) = gate.await_arrivals()
        assert (service.method("run")("other"), isolating in pids(service, "standby")) == ("other", True)
        (active,), _ = pids(service, "active"), gate.open()
        assert [type(it) for it in outcomes(suspects)] == [str, oakum.WorkerDied]
        assert (pids(service, "active"), service.health().state) == ([active], "ready")
    gate.shut()
    with oakum.Service(lambda device: Held(oakum.batched(run))) as service:
        suspects = together(service, tmp_path, each("slow", "bad"))
        gate.await_arrivals(2)
        health = service.health()
        assert (health.state, health.ok, "faster than they are replaced" in health.reason) == (
            "degraded",
            True,
            True,
        )
        with raises(oakum.Busy):
            service.method("run").options(wait=0.01)("shed")
        gate.open()
        assert [type(it) for it in outcomes(suspects)] == [str, oakum.WorkerDied]
        health = service.wait_ready(LONG).health()
        assert (health.state, health.reason) == ("ready", None)


@isolated
@tidy
def test_a_model_may_reuse_its_output_from_one_half_of_a_batch_to_the_next(tmp_path):
    import numpy as np

    quietly()
    output = np.zeros((8, 1 << 13))

    def run(numbers):
        oakum.allocate(len(numbers) * 20 * MIB)
        output[: len(numbers)] = np.array(numbers)[:, None]
        return output[: len(numbers)]

    with oakum.Service(lambda device: Held(oakum.batched(run)), limit="100MiB") as service:
        assert [row[-1] for row in outcomes(together(service, tmp_path, each(*range(8))))] == list(range(8))
        assert service.health().splits == 1


@isolated
@tidy
def test_a_key_that_kills_the_context_unnoticed_fails_only_its_request(tmp_path):
    from oakum.testing import simulator

    quietly()
    run = oakum.batched(list, key=lambda item: simulator.kill_context() if item == "bad" else item)
    with oakum.Service(lambda device: Held(run)) as service:
        *innocent, guilty = outcomes(together(service, tmp_path, each(1, 2, 3, "bad")))
        assert (innocent, type(guilty), service.health().faults) == ([1, 2, 3], oakum.ContextLost, 2)
