"""A real Ray cluster on this machine, for the benchmark and the tests."""

import contextlib
import importlib.util
import os
import socket
import tempfile
from pathlib import Path
from unittest import mock

from oakum.testing.launch import simulated_environment


def why_it_cannot_start():
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed"
    # Ray looks up public and cloud metadata addresses as it starts. The settings below stop that, and so that
    # no version can get past them it runs only where there is no network.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        return "Ray is started only in a network namespace that has nothing but loopback"
    return None


@contextlib.contextmanager
def local_cluster(gpus_by_node, *, simulated=True, paths=()):
    """Connects to a new cluster. Each node is a simulated machine of its own, unless its GPUs are real."""
    if reason := why_it_cannot_start():
        raise RuntimeError(f"{reason}.")
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")])),
        }
        stack.enter_context(mock.patch.dict(os.environ, settings))
        import ray  # Only now, since it reads those settings as it is imported.
        from ray import serve
        from ray.cluster_utils import Cluster

        machines = [
            stack.enter_context(simulated_environment(gpus)) if simulated else {} for gpus in gpus_by_node
        ]
        cluster = Cluster()
        stack.callback(cluster.shutdown)  # It ends the processes that it started, and no others.
        for number, (gpus, machine) in enumerate(zip(gpus_by_node, machines, strict=True)):
            head = {} if number else {"include_dashboard": False}
            with mock.patch.dict(os.environ, machine):
                cluster.add_node(num_cpus=gpus + 1, num_gpus=gpus, object_store_memory=200 << 20, **head)
        ray.init(cluster.address, log_to_driver=False)
        stack.callback(ray.shutdown)
        stack.callback(serve.shutdown)
        yield cluster
