"""The cost of calling into another process, on the CPU. Each contender has one worker, which echoes."""

import importlib.util
import os
import socket
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import oakum

NOOP_ROUNDS, NOOP_CALLS = 15, 400
FRAMES = 25
# Ray is ten times slower until it has touched the pages of its store, which takes it about this many.
WARMUP_FRAMES = 60
FRAME_SHAPE = (2160, 3840, 3)
ITEMS = 1_000_000
# It queues every item before it yields the first, so a million would take gigabytes.
ITEMS_FOR_PROCESS_POOL = 50_000


def echo(value=None):
    return value


def load_echo(device):
    return echo


def measure(name, call):
    """Each call waits for its answer. The first round warms up."""
    noops = []
    for _ in range(1 + NOOP_ROUNDS):
        start = time.perf_counter()
        for _ in range(NOOP_CALLS):
            call(None)
        noops.append((time.perf_counter() - start) / NOOP_CALLS * 1e6)
    yield {f"{name}.noop_us": noops[1:]}

    frame, frames = np.random.default_rng(0).integers(256, size=FRAME_SHAPE, dtype=np.uint8), []
    for number in range(WARMUP_FRAMES + FRAMES):
        frame[0, 0, 0] = number
        start = time.perf_counter()
        returned = call(frame)
        frames.append((time.perf_counter() - start) * 1e3)
        if not np.array_equal(returned, frame):
            raise AssertionError(f"{name} returned another frame.")
    yield {f"{name}.first_frames_ms": frames[:10], f"{name}.frame_ms": frames[WARMUP_FRAMES:]}


def service():
    with oakum.Service(load_echo, devices=["cpu"]) as served:
        yield from measure("service", served.wait_ready())


def process_pool():
    with ProcessPoolExecutor(1) as pool:
        yield from measure("process_pool", lambda value: pool.submit(echo, value).result())


def loky():
    if not importlib.util.find_spec("loky"):
        yield {"loky.left_out": "it is not installed"}
        return
    import loky

    with loky.ProcessPoolExecutor(1) as pool:
        yield {"loky.version": loky.__version__}
        yield from measure("loky", lambda value: pool.submit(echo, value).result())


def ray_actor():
    if not importlib.util.find_spec("ray"):
        yield {"ray_actor.left_out": "it is not installed"}
        return
    # Ray looks up public and cloud metadata addresses as it starts. These settings stop that, and so that no
    # version can get past them it runs only where there is no network.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        yield {"ray_actor.left_out": "it runs only inside `unshare -n`: see benchmarks/README.md"}
        return
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray

        @ray.remote
        class Echo:
            def echo(self, value):
                return value

        ray.init("local", include_dashboard=False, object_store_memory=1 << 30, _temp_dir=f"{home}/ray")
        try:
            actor = Echo.remote()
            yield {"ray_actor.version": ray.__version__}
            yield from measure("ray_actor", lambda value: ray.get(actor.echo.remote(value)))
        finally:
            ray.shutdown()


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def measure_growth(name, run_map, items):
    """The most resident memory during a map, above what there was after a short one."""
    sum(run_map(range(2000)))
    at_first = most = resident_mib()
    start = time.perf_counter()
    for expected, answer in zip(range(items), run_map(range(items)), strict=True):
        if answer != expected:
            raise AssertionError(f"Item {expected} came back as {answer}.")
        if expected % 1000 == 0:
            most = max(most, resident_mib())
    yield {
        f"{name}.map_items": items,
        f"{name}.growth_mib": most - at_first,
        f"{name}.map_item_us": (time.perf_counter() - start) / items * 1e6,
    }


def growth_of_service():
    with oakum.Service(load_echo, devices=["cpu"]) as served:
        yield from measure_growth("service", served.map, ITEMS)


def growth_of_process_pool():
    with ProcessPoolExecutor(1) as pool:
        yield from measure_growth("process_pool", lambda items: pool.map(echo, items), ITEMS_FOR_PROCESS_POOL)
