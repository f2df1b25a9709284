"""Ray Serve and Ray Data on a real cluster of two nodes, each with simulated GPUs. Run `make test-ray`."""

import functools
import http.client
import json
import os
import signal
import time
from pathlib import Path

import pytest

import oakum
from ray_cluster import ray_models
from support.processes import TESTS

pytestmark = [
    pytest.mark.skipif(
        "TEST_RAY" not in os.environ, reason="needs Ray and a network namespace: run `make test-ray`"
    ),
    pytest.mark.filterwarnings("ignore"),  # Ray's own are many, and it leaves files open.
]

FAULTS = {"fault": oakum.ContextLost, "crash": oakum.WorkerDied, "hang": oakum.DeadlineExceeded}
# So that a check which wrongly failed during a repair would be seen.
EAGER = {"health_check_period_s": 0.1, "graceful_shutdown_wait_loop_s": 0.1}
PORT = 8000


@pytest.fixture(scope="module")
def cluster():
    from benchmarks.ray_serve.cluster import local_cluster

    with local_cluster([2, 1], paths=[TESTS]) as started:
        yield started


@pytest.fixture
def integration(cluster):
    from oakum.integrations import ray

    return ray


@pytest.fixture
def deploy(integration):
    from ray import serve

    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": PORT})
    yield lambda load, **options: serve.run(integration.deployment(load, **EAGER | options).bind())
    serve.delete("default")


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"It did not happen in {seconds} s."
        time.sleep(0.05)
    return found


def replicas():
    """Serve's own account of those that are running, by id."""
    import ray
    from ray.serve.context import _get_global_client

    details = ray.get(_get_global_client()._controller.get_serve_instance_details.remote())
    [deployment] = details["applications"]["default"]["deployments"].values()
    return {each["replica_id"]: each for each in deployment["replicas"] if each["state"] == "RUNNING"}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def workers_of(handle, count):
    """Asks until that many replicas have answered. By machine and GPU."""
    found = {}

    def ask():
        for response in [handle.whereabouts.remote() for _ in range(20)]:
            machine, visible, device, pid = response.result()
            found[machine, visible, device] = pid
        return len(found) >= count

    eventually(ask)
    return found


def test_poisoned_requests_fail_alone_and_no_replica_restarts(deploy):
    handle = deploy(ray_models.load, num_replicas=3, timeout=3, methods="whereabouts")
    before = replicas()
    assert len(before) == 3
    assert len({each["node_id"] for each in before.values()}) == 2
    places = workers_of(handle, 3)
    assert sorted(visible for _, visible, _ in places) == ["0", "0", "1"]
    assert {device for _, _, device in places} == {"cuda:0"}

    poisons = {7: "fault", 20: "crash", 33: "hang", 34: "fault", 60: "fault", 61: "raise", 90: "crash"}
    requests = [poisons.get(number, b"%d" % number) for number in range(120)]
    for request, response in [(request, handle.remote(request)) for request in requests]:
        if isinstance(request, bytes):
            assert response.result() == request
        else:
            with pytest.raises(FAULTS.get(request, LookupError)):
                response.result()
    assert workers_of(handle, 3) != places
    assert {name: each["pid"] for name, each in replicas().items()} == {
        name: each["pid"] for name, each in before.items()
    }


def test_a_killed_replica_is_replaced_and_leaves_no_worker(deploy):
    handle = deploy(ray_models.load, num_replicas=3, methods=["whereabouts"])
    before, workers = replicas(), workers_of(handle, 3)
    name, victim = next(iter(before.items()))
    os.kill(victim["pid"], signal.SIGKILL)
    after = eventually(lambda: name not in (now := replicas()) and len(now) == 3 and now)
    assert len(after.keys() & before.keys()) == 2
    eventually(lambda: sum(map(is_alive, workers.values())) == 2)
    replaced = workers_of(handle, 3)
    assert replaced.keys() == workers.keys()
    assert handle.remote(b"again").result() == b"again"

    from ray import serve

    serve.delete("default")
    eventually(lambda: not any(map(is_alive, replaced.values())))


def test_the_health_check_fails_only_once_the_service_has(deploy, tmp_path):
    broken = tmp_path / "broken"
    handle = deploy(functools.partial(ray_models.load_unless, broken), idle=0.5)
    [first] = replicas()
    eventually(lambda: handle.health.remote().result().state == "asleep")
    assert handle.check_health.remote().result() is None
    assert handle.remote(b"awake").result() == b"awake"
    assert list(replicas()) == [first]

    broken.touch()
    with pytest.raises((oakum.ContextLost, oakum.Unavailable)):
        handle.remote("fault").result()
    eventually(lambda: first not in replicas())
    broken.unlink()
    eventually(replicas)
    assert handle.remote(b"mended").result() == b"mended"


def test_a_replica_with_no_gpu_keeps_off_them_and_streams(deploy):
    handle = deploy(ray_models.load, num_gpus=0, methods="whereabouts", streams="count")
    assert handle.whereabouts.remote().result()[1:3] == ("", "cpu")
    assert list(handle.options(stream=True).count.remote(30)) == list(range(30))
    handle = deploy(ray_models.load_counter, num_gpus=2)
    assert list(handle.options(stream=True).stream.remote(3)) == [0, 1, 2]
    assert sorted(each.device for each in handle.health.remote().result().workers) == ["cuda:0", "cuda:1"]


def test_replicas_keep_to_their_own_gpus_where_ray_hides_none(deploy):
    actor = {"runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}
    handle = deploy(ray_models.load, num_replicas=3, methods="whereabouts", ray_actor_options=actor)
    places = sorted(place[1:] for place in workers_of(handle, 3))
    assert places == [(None, "cuda:0"), (None, "cuda:0"), (None, "cuda:1")]


def test_a_replica_starts_if_its_service_can_answer_and_not_otherwise(deploy):
    handle = deploy(ray_models.load_on_the_cpu_only, fallback=True, methods="whereabouts")
    assert handle.whereabouts.remote().result()[2] == "cpu"
    assert handle.health.remote().result().state == "degraded"
    with pytest.raises(RuntimeError):
        deploy(ray_models.load_on_the_cpu_only, max_constructor_retry_count=1)

    from ray import serve

    [status] = serve.status().applications["default"].deployments.values()
    assert "the GPU's build is missing" in status.message


def test_http_gets_the_body_and_a_status_for_each_error(deploy):
    deploy(ray_models.load, timeout=1, queue_bytes="64KiB")

    def post(body, kind="Application/JSON; charset=utf-8"):
        connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=60)
        connection.request("POST", "/", body, {"Content-Type": kind})
        response = connection.getresponse()
        return response.status, response.read()

    assert post(b"\xffraw", "image/png") == (200, b"\xffraw")
    assert json.loads(post(b'{"a": [1]}')[1]) == {"a": [1]}
    assert post(b"{")[0] == 400
    assert post(b'"fault"') == (500, b'{"error":"ContextLost"}')
    assert post(b'"hang"') == (504, b'{"error":"DeadlineExceeded"}')
    assert post(bytes(70_000), "image/png") == (413, b'{"error":"TooLarge"}')
    assert post(b"fine", "text/plain") == (200, b"fine")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_replica": 2}, "Did you mean num_replicas"),
        ({"standbys": 2}, "Did you mean standby"),
        ({"timeout": -1}, "timeout must be"),
        ({"limit": "lots"}, "limit"),
        ({"devices": "all"}, "Ray chooses them"),
        ({"methods": ["check_health"]}, "already uses that name"),
        ({"streams": "a b"}, "names of public methods"),
        ({"num_gpus": 1, "ray_actor_options": {"num_gpus": 2}}, "Give one"),
    ],
)
def test_a_wrong_option_raises_before_anything_is_deployed(integration, options, message):
    with pytest.raises(ValueError, match=message):
        integration.deployment(ray_models.load, **options)


@pytest.mark.parametrize("batch_format", ["numpy", "pandas", "pyarrow"])
def test_poisoned_rows_are_found_and_every_other_row_is_mapped(integration, batch_format):
    import ray.data

    def on_fault(row, error):
        [number] = map(int, row["id"].to_pylist() if hasattr(row, "schema") else row["id"])
        return None if number == 40 else {"id": [number], "square": [-1], "on": [type(error).__name__]}

    mapped = integration.map_batches(
        ray.data.range(64, override_num_blocks=4),
        ray_models.load_squares,
        batch_size=16,
        batch_format=batch_format,
        compute=ray.data.ActorPoolStrategy(size=2),
        fn_kwargs={"faults": {5: "fault", 6: "crash", 40: "fault"}},
        on_fault=on_fault,
    )
    expected = {number: (number**2, "cuda:0") for number in range(64) if number != 40}
    expected |= {5: (-1, "ContextLost"), 6: (-1, "WorkerDied")}
    rows = mapped.take_all()
    assert len(rows) == len(expected)
    assert {row["id"]: (row["square"], row["on"]) for row in rows} == expected


def test_without_on_fault_the_error_reaches_the_job(integration):
    import ray.data

    mapped = integration.map_batches(
        ray.data.range(8), ray_models.load_squares, batch_size=8, fn_kwargs={"faults": {3: "fault"}}
    )
    with pytest.raises(Exception, match="ContextLost"):
        mapped.take_all()
