"""``report()``, and the reason that it gives when memory runs out."""

import contextlib
import json
import subprocess
import sys

import pytest

import oakum
from oakum.devices.holdings import OTHERS, POOL, REST, UNKNOWN, Holder, Holdings
from oakum.devices.nvml import Process, find_self
from oakum.devices.report import Report, explain
from oakum.testing import hog
from support import driver, isolated

MIB, GIB = 1 << 20, 1 << 30


@contextlib.contextmanager
def another_process_holding(size):
    code = f"from support import driver; driver.use(); driver.allocate({size}); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as other:
        assert other.stdout.readline()
        try:
            yield other.pid
        finally:
            other.communicate(b"\n")


def card(*holders, limit=None, pool=(0, 0), name="Card"):
    holders = (Holder(POOL, *pool), *holders)
    held = sum(holder.live + (holder.cached or 0) for holder in holders)
    return Holdings("cuda:0", name, 10 * GIB, 10 * GIB - held, limit, holders)


def total_of(part):
    return part["free"] + sum(holder["live"] + (holder["cached"] or 0) for holder in part["holders"].values())


@isolated
def test_the_pool_this_process_and_other_processes_are_told_apart():
    kept = oakum.allocate(8 * MIB)
    oakum.allocate(16 * MIB).free()
    before = oakum.report().as_dict()["cuda:0"]["holders"]
    with oakum.gpu(0):
        driver.allocate(32 * MIB)
    free = oakum.gpu(0).memory().free
    with hog(leave=free - 4 * MIB), another_process_holding(160 * MIB) as pid:  # A hog is never counted.
        report, reason = oakum.report(), explain(oakum.gpu(0), 100 * MIB)

    [(name, part)] = json.loads(json.dumps(report.as_dict())).items()
    assert name == "cuda:0"
    assert part["holders"][POOL] == {"live": kept.size, "cached": oakum.gpu(0).memory().cached}
    assert part["holders"]["ctypes"]["live"] == 32 * MIB
    assert part["holders"][REST]["live"] - before[REST]["live"] == 4 * MIB
    assert part["holders"][OTHERS]["live"] >= 160 * MIB
    assert part["processes"] == [{"pid": pid, "size": part["holders"][OTHERS]["live"]}]
    assert total_of(part) == part["total"] == 256 * MIB
    assert f"Other processes (pid {pid})" in str(report)
    assert reason.startswith("Other processes hold")
    assert str(report).splitlines()[0] in reason


@isolated(on="none")
def test_with_no_gpu_it_reports_host_memory():
    kept = oakum.allocate(8 * MIB)
    [(name, part)] = oakum.report().as_dict().items()
    assert (name, part["holders"][POOL]["live"]) == ("cpu", kept.size)
    assert total_of(part) == part["total"]


@isolated(gpus=2)
def test_unused_and_faulted_gpus_are_reported_without_touching_them():
    from oakum.testing import simulator

    kept = oakum.allocate(8 * MIB, 1)
    simulator.kill_context(1)
    parts = oakum.report(0, 1).as_dict()
    assert "no context" in parts["cuda:0"]["note"]
    assert "ILLEGAL_ADDRESS" in parts["cuda:1"]["note"]
    assert parts["cuda:1"]["holders"][POOL]["live"] == kept.size
    assert "has faulted" in str(oakum.report())
    assert simulator.live("contexts_made", 0) == 0


@pytest.mark.parametrize(
    ("holdings", "needed", "reason"),
    [
        (card(), 11 * GIB, "simply too large: 11.0 GiB is more than all 10.0 GiB"),
        (card(), 6 * GIB, "simply too large: 10.0 GiB of cuda:0 is available now"),
        (card(), None, "simply too large"),
        (card(limit=GIB), 2 * GIB, "limit of 1.0 GiB leaves the pool 1.0 GiB"),
        (card(limit=4 * GIB, pool=(3 * GIB, 0)), 2 * GIB, "limit of 4.0 GiB leaves the pool 1.0 GiB"),
        (card(Holder(OTHERS, 9 * GIB), limit=4 * GIB), 2 * GIB, "Other processes hold 9.0 GiB"),
        (card(Holder(OTHERS, 5 * GIB), limit=4 * GIB, pool=(3 * GIB, 0)), 3 * GIB, "Other processes"),
        (card(Holder("PyTorch", GIB, 8 * GIB)), 2 * GIB, "PyTorch's cache holds 8.0 GiB"),
        (card(Holder("PyTorch", 8 * GIB, GIB)), None, "Live data in PyTorch takes 8.0 GiB"),
        (card(pool=(9 * GIB, 0)), 2 * GIB, "Live data in Oakum's pool takes 9.0 GiB"),
        (card(Holder(REST, 9 * GIB)), 2 * GIB, "rest of this process holds 9.0 GiB"),
        (card(Holder(UNKNOWN, 9 * GIB)), 2 * GIB, "Other libraries or other processes hold 9.0 GiB"),
    ],
)
def test_the_reason_names_what_is_in_the_way(holdings, needed, reason):
    assert reason in holdings.why(needed)


def test_the_table_lines_up_and_explains_only_a_device_that_is_nearly_full():
    full = card(Holder("PyTorch", GIB, 8 * GIB), Holder(REST, 512 * MIB), limit=4 * GIB)
    assert str(Report((full,))).splitlines() == [
        "cuda:0 (Card): 10.0 GiB, limit 4.0 GiB",
        "  Held by                    Live   Cached  Share",
        "  Oakum's pool                0 B      0 B     0%",
        "  PyTorch                 1.0 GiB  8.0 GiB    90%",
        "  Rest of this process  512.0 MiB              5%",
        "  Free                  512.0 MiB              5%",
        full.why(),
    ]
    assert Report((card(),)).as_dict()["cuda:0"]["note"] is None


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    from xml.etree import ElementTree

    table = ElementTree.fromstring(Report((card(name="<b>A & B</b>"),))._repr_html_())
    assert table.findtext("caption") == "cuda:0 (<b>A & B</b>): 10.0 GiB"
    assert [row[0].text for row in table.iter("tr")] == ["Held by", POOL, "Free"]


@pytest.mark.parametrize(
    ("listed", "found"),
    [
        ([(7, 50), (8, 90)], 7),
        ([(9001, 50)], 9001),  # In a container, alone on the card.
        ([(9001, 50), (9002, 30)], 9001),  # The other is too small to be this one.
        ([(7, 30), (9001, 50)], 9001),  # The host's pid 7 is a stranger.
        ([(9001, 50), (9002, 90)], None),
        ([(7, 50), (7, 90)], None),  # A sandbox gives every process one pid.
        ([], None),
    ],
)
def test_this_process_is_found_in_nvmls_list_only_when_that_is_certain(listed, found):
    process = find_self([Process(*entry) for entry in listed], pid=7, at_least=40)
    assert (process and process.pid) == found


@pytest.mark.whole_card
@isolated(on="gpu", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
def test_each_frameworks_live_and_cached_bytes_are_reported():
    jax = pytest.importorskip("jax")
    import cupy
    import numpy as np
    import torch

    kept = [
        oakum.allocate(32 * MIB),
        torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"),
        cupy.empty(96 * MIB, dtype=cupy.uint8),
        jax.device_put(np.zeros(48 * MIB, np.uint8)).block_until_ready(),
    ]
    torch.empty(GIB, dtype=torch.uint8, device="cuda")
    cupy.empty(2 * GIB, dtype=cupy.uint8)
    with another_process_holding(4 * GIB):
        report = oakum.report()
    print(report, report.as_dict(), sep="\n")

    part = report.as_dict()["cuda:0"]
    holders = part["holders"]
    assert holders[POOL]["live"] == kept[0].size
    assert holders["PyTorch"] == {"live": 64 * MIB, "cached": GIB}
    assert holders["CuPy"] == {"live": 96 * MIB, "cached": 2 * GIB}
    assert holders["JAX"]["live"] >= 48 * MIB
    assert (holders.get(OTHERS) or holders[UNKNOWN])["live"] >= 4 * GIB
    assert total_of(part) == part["total"]
