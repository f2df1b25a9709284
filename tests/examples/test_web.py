"""examples/web under real gunicorn, on loopback."""

import importlib.util
import os
import pathlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import oakum
from service import models
from service.common import LONG, pids, quietly
from serving.common import socket_path
from support import isolated, run_python
from support.driver import wait_until
from support.processes import TESTS

ROOT = {"PYTHONPATH": os.pathsep.join([TESTS, os.path.dirname(TESTS), os.environ.get("PYTHONPATH", TESTS)])}
NEEDED = ("fastapi", "gunicorn", "uvicorn_worker")

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, NEEDED)), reason=f"needs {', '.join(NEEDED)}"
)

# The example's model, which stops at a gate for a photo that is 5 pixels wide.
GATED = """
import sys
sys.path.append({example!r})
import model, oakum
from service.models import Gate

def load(device):
    describe = model.load(device)
    gated = lambda pixels: Gate({folder!r}).hold() if pixels[0].shape[1] == 5 else describe.function(pixels)
    return oakum.batched(gated, key=lambda pixels: pixels.shape)
"""


@isolated(on="none", env=ROOT)
def test_photos_are_described_and_every_error_has_its_status():
    import numpy as np
    from benchmarks.serving import rig

    def post(body):
        status, answer = browser().ask("/photos", body)
        return status, answer.get("kind") or answer.get("colours")

    def probes():
        return browser().ask("/ready")[0], browser().ask("/live")[0]

    quietly()
    flag = np.zeros((30, 40, 3), "u1")
    flag[:, :30], flag[:, 30:] = (255, 0, 0), (0, 0, 255)
    photo, slow = rig.encode(flag), rig.encode(flag[:, :5])
    with socket_path() as path, rig.gunicorn(path) as browser, oakum.connect(path) as client:
        folder = os.path.dirname(path)
        pathlib.Path(folder, "gated.py").write_text(GATED.format(example=str(rig.EXAMPLE), folder=folder))
        flags = "--timeout", 2, "--wait", 0.3, "--queue-bytes", "1MiB", "--standby", 1
        assert probes() == (503, 503)
        assert (visit := browser()).ask("/photos", photo)[0] == 503
        assert visit.headers["Retry-After"] == "1"

        with rig.serve("gated:load", path, *flags, folder=folder), ThreadPoolExecutor(1) as thread:
            client.wait_ready(LONG)
            assert probes() == (200, 200)
            assert post(photo) == (200, {"red": 0.75, "blue": 0.25})
            assert post(rig.encode(np.full((9, 9), 128 << 8, "u2"))) == (200, {"grey": 1})
            assert post(rig.encode(np.zeros((9, 9, 4), "u1"))) == (200, {"white": 1})
            assert [post(body)[0] for body in (b"", photo[:60], rig.encode(flag[:2]))] == [400, 400, 422]
            assert post(rig.encode(np.zeros((8000, 8000), bool))) == (413, None)
            assert post(rig.encode(np.zeros((1000, 1000, 3), "u1"))) == (413, "TooLarge")

            gate, stuck = models.Gate(folder), thread.submit(post, slow)
            gate.await_arrivals()
            assert post(photo) == (503, "Busy")
            assert stuck.result(LONG) == (504, "DeadlineExceeded")

            client.wait_ready(LONG)
            stuck = thread.submit(post, slow)
            os.kill(killed := gate.await_arrivals(2)[1], signal.SIGKILL)
            assert stuck.result(LONG) == (500, "WorkerDied")
            wait_until(lambda: killed not in pids(client))
            assert post(photo)[0] == 200
        assert post(photo) == (503, "Unavailable")


@isolated(on="none", env=ROOT)
def test_under_load_only_the_request_in_a_killed_worker_fails_and_a_restart_is_outlived():
    import contextlib

    from benchmarks.serving import web

    quietly()
    with contextlib.ExitStack() as stack:
        site = web.Site(stack, standby=1)
        figures = web.summarize(*site.load(2, lambda: site.kill_every_second(2)))
        print(figures)
        assert (figures["requests"], figures["unexcused"]) == (2 * web.RATE, 0)
        assert figures["kills"] >= 1

        outcomes, _ = site.load(1.5, site.restart_server)
        assert {(each.status, each.error) for each in outcomes} == {(200, None), (503, "Unavailable")}
        assert {each.status for each in site.load(0.5, list)[0]} == {200}


def test_the_examples_own_test_passes():
    folder = pathlib.Path(__file__).parents[2] / "examples" / "web"
    assert (
        "1 passed"
        in run_python(
            ["-m", "pytest", "-q", "-p", "no:cacheprovider", str(folder)], env={"PYTHONPATH": str(folder)}
        ).stdout
    )


@isolated(on="none", env=ROOT)
def test_the_benchmark_lets_a_kill_excuse_one_death_at_its_own_moment():
    from benchmarks.serving.web import Outcome, summarize

    def unexcused(*failures):
        return summarize([Outcome(*times, 500, error) for *times, error in failures], [(5, 5.1)])["unexcused"]

    assert unexcused((4, 6, "WorkerDied")) == 0
    assert unexcused((4, 6, "WorkerDied"), (4, 6, "WorkerDied")) == 1
    assert unexcused((4, 6, "Busy"), (6, 7, "WorkerDied"), (3, 4, "WorkerDied")) == 3
