"""Checkpoints of one's own process. A failure is for good, so each has a process of its own."""

import ctypes
import os
import subprocess
import sys

import pytest

from oakum.devices import machine, nvml
from support import driver, isolated
from support.conformance import expect, run_checks
from support.driver import PAGE, call, get, status

RUNNING, LOCKED, CHECKPOINTED = range(3)
OUT_OF_MEMORY, OPERATING_SYSTEM, ILLEGAL_STATE, NOT_READY, NOT_SUPPORTED, UNKNOWN = 2, 304, 401, 600, 801, 999

both = isolated(on=("simulator", "gpu"), memory="4GiB")


def steps(*names):
    return [status(f"cuCheckpointProcess{name}", os.getpid(), None) for name in names]


def state():
    return get("cuCheckpointProcessGetState", os.getpid(), ...)


def listed():
    return {each.pid: each.size for each in nvml.processes(machine.describe().cards[0].uuid)}.get(os.getpid())


def import_pages(size):
    pages = driver.create_pages(size, shareable=True)
    descriptor = get("cuMemExportToShareableHandle", ..., pages, 1, 0)
    call("cuMemRelease", pages)
    pages = get("cuMemImportFromShareableHandle", ..., descriptor, 1)
    address = driver.map_pages(pages, size)
    call("cuMemRelease", pages)
    return address


def check_each_step_needs_the_one_before_and_the_data_comes_back():
    driver.write(address := driver.allocate(PAGE), b"kept")
    identity = get("cuCtxGetId", 0, ...)
    expect(steps("Checkpoint", "Restore", "Unlock"), [ILLEGAL_STATE] * 3)
    expect((steps("Lock", "Lock", "Restore"), state()), ([0, ILLEGAL_STATE, ILLEGAL_STATE], LOCKED))
    expect(
        (steps("Checkpoint", "Checkpoint", "Unlock", "Lock"), state()),
        ([0, *[ILLEGAL_STATE] * 3], CHECKPOINTED),
    )
    expect((steps("Restore"), state()), ([0], LOCKED))
    expect((steps("Unlock"), state()), ([0], RUNNING))
    expect((driver.read(address, 4), get("cuCtxGetId", 0, ...)), (b"kept", identity))


def check_a_lock_gives_up_on_queued_work():
    with driver.held(driver.create_stream()):
        expect(status("cuCheckpointProcessLock", os.getpid(), (ctypes.c_uint * 16)(20)), NOT_READY)
    expect(state(), RUNNING)


def check_memory_that_only_a_descriptor_holds_is_no_obstacle_and_is_not_listed():
    before, size = listed(), 128 * PAGE
    call("cuMemUnmap", import_pages(size), size)
    expect(listed() - before < size // 2, True)
    expect(steps("Lock", "Checkpoint", "Restore", "Unlock"), [0] * 4)


@both
def test_a_checkpoint_and_a_restore():
    driver.use()
    run_checks(globals())


@both
def test_managed_memory_fails_this_checkpoint_and_every_later_one():
    driver.use()
    address = get("cuMemAllocManaged", ..., PAGE, 1)
    assert (steps("Lock", "Checkpoint"), state(), steps("Unlock")) == ([0, NOT_SUPPORTED], LOCKED, [0])
    driver.free(address)
    assert steps("Lock", "Checkpoint", "Unlock") == [0, UNKNOWN, 0]


@pytest.mark.parametrize(("pages", "error"), [("imported", NOT_SUPPORTED), ("host", UNKNOWN)])
@both
def test_some_pages_pass_the_checkpoint_and_fail_the_restore(pages, error):
    driver.use()
    if pages == "imported":
        import_pages(PAGE)
    else:
        driver.map_pages(get("cuMemCreate", ..., PAGE, (ctypes.c_int * 8)(1, 0, 3, 0), 0), PAGE)
    assert (steps("Lock", "Checkpoint", "Restore"), state()) == ([0, 0, error], CHECKPOINTED)


@pytest.mark.whole_card
@both
def test_a_restore_without_room_fails_for_good():
    driver.use()
    driver.allocate(512 * PAGE)
    assert steps("Lock", "Checkpoint") == [0, 0]
    code = "from oakum.testing import hog\nwith hog(leave='256MiB'): print(flush=True), input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert steps("Restore") == [OUT_OF_MEMORY]
        other.communicate(b"\n")
    assert (steps("Restore"), state()) == ([OPERATING_SYSTEM], CHECKPOINTED)
