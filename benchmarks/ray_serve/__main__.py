"""Measures the time from a dead context to the next good answer in Ray Serve, with and without Oakum."""

import argparse
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path

import oakum
from benchmarks.ray_serve import models
from benchmarks.ray_serve.cluster import local_cluster, why_it_cannot_start

TARGET = 100
CALLS = 200
FAULTS = {"oakum-standby": 15, "oakum": 7, "plain-tuned": 3, "plain": 3}
LONGEST_OUTAGE = 120
# Serve's access log would otherwise be part of every call.
QUIET = {"logging_config": {"enable_access_log": False, "log_level": "ERROR"}}


def build(contender):
    from ray import serve

    from oakum.integrations.ray import deployment

    if contender.startswith("oakum"):
        return deployment(models.load, standby=int(contender == "oakum-standby"), warmup=(b"warm",), **QUIET)
    eager = {"health_check_period_s": 0.1, "graceful_shutdown_wait_loop_s": 0.1}
    options = eager if contender == "plain-tuned" else {}
    return serve.deployment(models.Plain, ray_actor_options={"num_gpus": 1}, **options, **QUIET)


def is_answered(handle, data):
    from ray.exceptions import RayError

    try:
        returned = handle.remote(data).result(timeout_s=LONGEST_OUTAGE)
    except RayError:
        return False
    if returned != data:
        raise AssertionError(f"{data!r} came back as {returned!r}.")
    return True


def wait_for_standby(handle):
    deadline = time.monotonic() + LONGEST_OUTAGE
    while len(handle.health.remote().result().workers) < 2:
        if time.monotonic() > deadline:
            raise TimeoutError("The standby did not come back.")
        time.sleep(0.02)


def measure(contender):
    from ray import serve

    handle = serve.run(build(contender).bind(), route_prefix=None)
    figures = {"call_ms": [], "guilty_ms": [], "next_good_ms": [], "innocents_failed": []}
    for _ in range(2 * CALLS):
        start = time.perf_counter()
        if not is_answered(handle, b"good"):
            raise AssertionError(f"{contender} failed before any fault.")
        figures["call_ms"].append((time.perf_counter() - start) * 1e3)
    del figures["call_ms"][:CALLS]
    chance = random.Random(0)
    for _ in range(FAULTS[contender]):
        if contender == "oakum-standby":
            wait_for_standby(handle)
        # A fault comes at any point between two health checks.
        time.sleep(chance.uniform(0, 10 if contender == "plain" else 0.3))
        sent = time.perf_counter()
        if is_answered(handle, models.POISON):
            raise AssertionError("The poisoned request was answered.")
        start, failed = time.perf_counter(), 0
        while not is_answered(handle, b"good"):
            if time.perf_counter() - start > LONGEST_OUTAGE:
                raise TimeoutError(f"{contender} did not recover.")
            failed += 1
            time.sleep(0.02)
        figures["next_good_ms"].append((time.perf_counter() - start) * 1e3)
        figures["guilty_ms"].append((start - sent) * 1e3)
        figures["innocents_failed"].append(failed)
    serve.delete("default")
    return figures


def table(results):
    lines = [
        "| Contender | A call, ms | Guilty request, ms | Next good answer, ms (range) | Others failed |",
        "|---|---|---|---|---|",
    ]
    medians = {
        name: {key: statistics.median(each) for key, each in found.items()} for name, found in results.items()
    }
    for name, found in medians.items():
        times = results[name]["next_good_ms"]
        lines.append(
            f"| {name} | {found['call_ms']:.1f} | {found['guilty_ms']:.1f} | {found['next_good_ms']:,.1f} "
            f"({min(times):,.1f} to {max(times):,.1f}) | {found['innocents_failed']:g} |"
        )
    lines.append("")
    for ours in (name for name in medians if name.startswith("oakum")):
        for peer in (name for name in medians if name.startswith("plain")):
            ratio = medians[peer]["next_good_ms"] / medians[ours]["next_good_ms"]
            verdict = "holds" if ratio >= TARGET else "MISSED"
            judged = f" (target {TARGET}: {verdict})" if (ours, peer) == ("oakum-standby", "plain") else ""
            lines.append(f"{ours} is {ratio:,.0f} times faster than {peer}{judged}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.ray_serve", description=__doc__)
    parser.add_argument("contenders", nargs="*", help=f"any of {', '.join(FAULTS)}. By default all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample there")
    options = parser.parse_args()
    contenders = [name.strip().lower() for name in options.contenders] or list(FAULTS)
    if unknown := [name for name in contenders if name not in FAULTS]:
        parser.error(f"there is no contender {unknown[0]!r}. Choose from {', '.join(FAULTS)}.")
    if reason := why_it_cannot_start():
        parser.error(f"{reason}. `make benchmark-ray` sets up what it needs.")
    is_real = bool(oakum.gpus())
    with local_cluster([1], simulated=not is_real, paths=[Path(__file__).parents[2]]):
        import ray

        results = {contender: measure(contender) for contender in contenders}
    machine = {
        "gpu": "real" if is_real else "simulated",
        "cores": len(os.sched_getaffinity(0)),
        "ray": ray.__version__,
    }
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "figures": results}, indent=1) + "\n")
    print(f"\nA {machine['gpu']} GPU, {machine['cores']} cores, Ray {machine['ray']}\n\n{table(results)}")


if __name__ == "__main__":
    sys.exit(main())
