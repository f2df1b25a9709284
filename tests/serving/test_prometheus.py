"""The Prometheus collector, and `oakum serve --metrics-port`."""

import http.client
import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request

import pytest

import oakum
from recovery.common import raises
from service import models
from service.common import LONG, quietly
from serving.common import CALL, command, serving, socket_path
from support import isolated
from support.driver import wait_until

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("prometheus_client") is None, reason="needs prometheus-client"
)

ODD_NAME = 'a "b"\n\\c'


def read(text):
    """Each value by its name and its labels' values, in the order of the labels' names."""
    from prometheus_client.parser import text_string_to_metric_families

    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {
        (s.name.removeprefix("oakum_"), *dict(sorted(s.labels.items())).values()): s.value for s in samples
    }
    assert len(found) == len(samples)
    return found


def scrape_a_busy_process():
    from prometheus_client import CollectorRegistry, generate_latest

    from oakum.integrations.prometheus import Collector

    @oakum.guard(fallback={"out_of_memory"})
    def hold(size):
        return oakum.allocate(size if oakum.current().type == "cuda" else 1)

    quietly()
    oakum.configure(limit="64MiB")
    registry = CollectorRegistry()
    with oakum.Service(CALL, standby=1) as service, socket_path() as path:
        registry.register(Collector(work=hold, absent=oakum.connect(path), **{ODD_NAME: service}))
        kept = hold(4 << 20), hold(1 << 30)
        service.submit(models.die, "fault").exception(LONG)
        service.wait_ready(LONG)(lambda: setattr(models, "kept", oakum.allocate(2 << 20)))
        return generate_latest(registry).decode(), kept


@isolated(gpus=1)
def test_guards_services_events_and_memory_are_reported_in_base_units():
    from oakum.integrations import prometheus

    found = read(scrape_a_busy_process()[0])
    expected = {
        ("guard_calls_total", "work", "gpu"): 1,
        ("guard_calls_total", "work", "cpu"): 1,
        ("guard_calls_total", "work", "failed"): 0,
        ("service_up", ODD_NAME): 1,
        ("service_state", ODD_NAME, "ready"): 1,
        ("service_state", ODD_NAME, "failed"): 0,
        ("service_workers", "cuda:0", ODD_NAME, "standby"): 1,
        ("service_requests_total", ODD_NAME, "completed"): 1,
        ("service_requests_total", ODD_NAME, "failed"): 1,
        ("service_running_seconds_count", ODD_NAME): 1,
        ("service_queued_seconds_bucket", "+Inf", ODD_NAME): 1,
        ("service_faults_total", ODD_NAME): 1,
        ("service_up", "absent"): 0,
        ("service_faults_total", "absent"): None,
        ("events_total", "cuda:0", "restart", "context_lost"): 1,
        ("events_total", "cuda:0", "fallback", "out_of_memory"): 1,
        ("memory_live_bytes", "cuda:0", "Oakum's pool"): 4 << 20,
        ("memory_limit_bytes", "cuda:0"): 64 << 20,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert {name for name, *_ in found if not name.startswith(tuple(prometheus._HISTOGRAMS))} == set(
        prometheus._METRICS
    )
    with raises(TypeError, "guarded functions, services and clients"):
        prometheus.Collector(abs)
    with raises(ValueError, "Two are called 'abs'"):
        prometheus.Collector(oakum.guard(abs), oakum.guard(abs))


@pytest.mark.skipif(shutil.which("promtool") is None, reason="needs promtool, which comes with Prometheus")
@isolated(gpus=1)
def test_promtool_finds_nothing_wrong_with_any_metric():
    text, _ = scrape_a_busy_process()
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@isolated(on="none")
def test_a_server_reports_every_clients_requests_on_loopback():
    with serving("--metrics-port", 0) as server:
        for _ in range(2):
            with oakum.connect(server.path) as call:
                call.wait_ready(LONG)(abs, -1)
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)/metrics", server.log())[1])

        def scrape():
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=LONG)
            connection.request("GET", "/metrics")
            with connection.getresponse() as answer:
                return read(answer.read().decode())

        wait_until(lambda: scrape()["service_requests_total", CALL, "completed"] == 2)
        probes = [
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/{each}"
            )
            for each in ("ready", "live")
        ]
        assert [(probe.status, probe.read(), probe.close())[:2] for probe in probes] == [
            (200, b"ready\n")
        ] * 2
        with open("/proc/net/tcp") as table:
            listening = [row[1] for row in map(str.split, table) if row[3] == "0A"]
        assert [each for each in listening if each.endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]
        taken = command("serve", CALL, "--socket", f"{server.path}2", "--metrics-port", port)
        assert (taken.returncode, f"port {port}: Address already in use" in taken.stderr) == (1, True)


@isolated(on="none")
def test_the_port_drops_a_silent_peer_and_is_free_for_a_successor_during_the_drain():
    setup = "from oakum.cli import metrics; metrics._Handler.timeout = 0.1"
    with serving("--metrics-port", 0, setup=setup) as old, oakum.connect(old.path).wait_ready(LONG) as call:
        wait_until(lambda: "/metrics" in old.log())
        port = int(re.search(r":(\d+)/metrics", old.log())[1])
        with socket.create_connection(("127.0.0.1", port), LONG) as silent:
            assert silent.recv(1) == b""
        gate = models.Gate(old.folder)
        running = call.submit(gate.hold, 7)
        gate.await_arrivals()
        old.terminate()
        wait_until(lambda: not os.path.exists(old.path))
        with serving("--metrics-port", port, path=old.path) as new:
            wait_until(lambda: "Ready" in new.log() or new.poll() is not None)
            gate.open()
            assert (new.poll(), running.result(LONG)) == (None, 7)
        assert "Traceback" not in old.log()


@isolated(on="none")
def test_a_missing_extra_is_named():
    sys.modules["prometheus_client"] = None
    with raises(ModuleNotFoundError, "oakum[prometheus]"):
        importlib.import_module("oakum.integrations.prometheus")
    with raises(oakum.Unavailable, "oakum[prometheus]"):
        importlib.import_module("oakum.cli.metrics")
