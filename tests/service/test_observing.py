"""Ids, logs, traces, stacks and memory: what an application sees of its requests."""

import asyncio
import contextvars
import ctypes
import logging
import pickle
import re
import time

import pytest

import oakum
from recovery.common import raises
from service.common import LONG, MIB, free_memory, kinds, quietly, tidy
from service.models import call, die
from serving.common import serving
from support import isolated, run_python
from support.driver import wait_until

on_the_cpu = isolated(on="none")


def say(text, level=logging.WARNING, name="model"):
    logging.getLogger(name).log(level, text)
    return oakum.current_request().id


def keep_records():
    class Keep(logging.Handler):
        def emit(self, record):
            records.append(record)

    records = []
    logging.getLogger().addHandler(Keep())
    return records


@on_the_cpu
@tidy
def test_records_carry_the_id_and_are_handled_in_their_callers_context():
    records, user = keep_records(), contextvars.ContextVar("user")
    logging.getLogger("model").addFilter(lambda record: setattr(record, "user", user.get()) or True)

    async def ask(name):
        user.set(name)
        return await service.acall(say, name)

    async def ask_all():
        return await asyncio.gather(*map(ask, "abcd"))

    with oakum.Service(call, concurrency=2) as service:
        ids = dict(zip("abcd", asyncio.run(ask_all()), strict=True))
        user.set("e")
        ids["e"] = service.options(request_id="given").submit(say, "e").result(LONG)
    assert (len(set(ids.values())), ids["e"]) == (5, "given")
    assert sorted((it.msg, it.user, it.request_id) for it in records) == [
        (name, name, ids[name]) for name in "abcde"
    ]


@on_the_cpu
@tidy
def test_each_client_gets_what_its_own_levels_want_and_the_server_keeps_to_its_own():
    records = keep_records()
    with serving("--log-level", " Error") as server, oakum.connect(server.path) as client:
        client.wait_ready(LONG)(lambda: logging.getLogger("model.quiet").setLevel(logging.ERROR))
        client(lambda: logging.getLogger("model").addHandler(logging.StreamHandler()))
        for level in (logging.WARNING, logging.DEBUG, logging.INFO):
            logging.getLogger("model").setLevel(level)
            for said in (logging.DEBUG, logging.INFO, logging.WARNING):
                client(say, f"{level} {said}", said)
            client(say, "noise", logging.WARNING, "model.quiet")
        assert [it.msg for it in records] == ["30 30", "10 10", "10 20", "10 30", "20 20", "20 30"]
        assert server.log() == ""


@isolated
@tidy
def test_events_and_errors_name_their_request():
    events = quietly()
    with oakum.Service(call, fallback={"out_of_memory"}) as service:
        service.options(request_id="large")(lambda: oakum.current().type == "cpu" or oakum.allocate(1 << 39))
        with raises(oakum.ContextLost) as caught:
            service(die, "fault")
    assert pickle.loads(pickle.dumps(caught[0])).request_id in caught[0].__notes__[0]
    assert [(it.kind, it.request_id) for it in events] == [
        ("retry", "large"),
        ("fallback", "large"),
        ("restart", caught[0].request_id),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"priority": 1001},
        {"priority": 0.5},
        {"request_id": "a\nb"},
        {"request_id": "x" * 201},
        {"request_id": " "},
    ],
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        oakum.connect("absent.sock").options(**options)


def test_a_view_of_a_connection_pickles_with_its_options():
    view = pickle.loads(pickle.dumps(oakum.connect("absent.sock").method("run").options(priority=2, wait=1)))
    assert (view._message(False).method, view._message(False).wait, view._message(False).extras.priority) == (
        "run",
        1,
        2,
    )


def outer(holds_the_gil):
    inner(holds_the_gil)


def inner(holds_the_gil):
    (ctypes.PyDLL(None) if holds_the_gil else time).sleep(600)


@pytest.mark.parametrize("concurrency", [1, 3])
@on_the_cpu
@tidy
def test_a_timeout_says_where_the_handler_was_stuck(concurrency):
    quietly()

    async def blocks_the_loop():
        outer(False)

    with oakum.Service(call, timeout=0.3, concurrency=concurrency) as service:
        for arguments in [(outer, True), (outer, False), (blocks_the_loop,)]:
            service.options(timeout=None)(id, outer)  # A new worker has yet to import this module.
            with raises(oakum.DeadlineExceeded, "most recent call last") as caught:
                service(*arguments)
            assert re.findall(r'test_observing.py", line \d+ in (\w+)', str(caught[0]))[-2:] == [
                "outer",
                "inner",
            ]
            assert (str(caught[0]).count("It was at"), "running.py" in str(caught[0])) == (1, False), caught[
                0
            ]


def load_leaky(device):
    from oakum.service.processes import own_memory

    leaked = []
    return lambda _: leaked.append(b"!" * MIB) or own_memory(__import__("os").getpid())


@on_the_cpu
@tidy
def test_a_model_that_leaks_serves_on_under_max_host_memory():
    events = quietly()
    with oakum.Service(load_leaky, workers=2, max_host_memory="150 mb") as service:
        sizes = list(service.map(range(5000)))
        health = service.wait_ready(LONG).health()
    # One worker goes on while the other is being replaced.
    assert 150 * MIB <= max(sizes) < 2000 * MIB
    assert (health.completed, health.failed, health.faults) == (5000, 0, 0)
    assert set(kinds(events)) == {("restart", "max_host_memory")}
    with oakum.Service(load_leaky, max_host_memory="150MiB") as service:
        assert 150 * MIB <= max(service.map(range(500))) < 152 * MIB


@on_the_cpu
@tidy
def test_a_limit_that_the_loaded_model_exceeds_is_an_error():
    quietly()
    with oakum.Service(load_leaky, max_host_memory="1MiB") as service:
        with raises(
            oakum.Unavailable, "max_host_memory is 1.0 MiB, and a worker that has only just loaded takes"
        ):
            service(1)
        assert (service.health().state, service.health().restarts) == ("failed", 0)


@isolated(on=["simulator", "gpu"])
def test_health_and_metrics_give_each_workers_memory():
    free_memory()  # A scrape starts NVML, which keeps its descriptors for the life of the process.
    tidy(check_each_workers_memory)()


def check_each_workers_memory():
    from prometheus_client import CollectorRegistry

    from oakum.integrations.prometheus import Collector

    def load(device):
        kept = []
        return lambda: kept.extend([oakum.allocate(32 * MIB), b"!" * 64 * MIB])

    def growth():
        active, standby = sorted(service.health().workers, key=lambda worker: worker.role)
        return (active.gpu_memory - standby.gpu_memory) // (32 * MIB), (
            active.host_memory - standby.host_memory
        ) // (60 * MIB)

    with oakum.Service(load, standby=1).wait_ready(LONG) as service:
        (registry := CollectorRegistry()).register(Collector(model=service, memory=False))
        service()
        wait_until(lambda: growth() == (1, 1))
        labels = {"model": "model", "device": "cuda:0", "role": "active", "worker": "0"}
        found = [
            registry.get_sample_value(f"oakum_service_worker_{kind}_bytes", labels)
            for kind in ("gpu", "host")
        ]
        assert (found[0] >= 32 * MIB, found[1] > 64 * MIB) == (True, True)


def load_traced(device):
    from opentelemetry.sdk.trace import TracerProvider

    def run():
        with TracerProvider().get_tracer("model").start_as_current_span("inner") as span:
            return span.parent and [span.parent.trace_id, span.parent.span_id]

    return run


@on_the_cpu
def test_a_span_that_a_handler_opens_is_a_child_of_its_callers():
    from opentelemetry.sdk.trace import TracerProvider

    with (
        oakum.Service(load_traced) as service,
        serving(load="service.test_observing:load_traced") as server,
        oakum.connect(server.path) as client,
    ):
        for caller in (service, client.wait_ready(LONG)):
            with TracerProvider().get_tracer("app").start_as_current_span("outer") as span:
                own = [span.context.trace_id, span.context.span_id]
                assert (caller(), asyncio.run(caller.acall())) == (own, own)
            assert caller() is None


def test_an_unknown_variable_is_named_once_with_the_nearest_real_one():
    code = """
        import oakum
        with oakum.Service(lambda device: oakum.shared_weights(list) or abs) as service:
            service(1)
    """
    done = run_python(code, env={"OAKUM_LIMITS": "1GiB", "oakum_pool": "naive", "OAKUM_DEVICE": "cpu"})
    assert sorted(done.stderr.splitlines()) == [
        "Oakum reads no variable 'OAKUM_LIMITS'. Did you mean OAKUM_LIMIT?",
        "Oakum reads no variable 'oakum_pool'. Did you mean OAKUM_POOL?",
    ]
