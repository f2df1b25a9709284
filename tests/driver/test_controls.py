"""What a test can do to the simulator, and learn from it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from oakum.core.errors import Unavailable
from oakum.testing import simulator
from support import driver, isolated
from support.driver import PAGE, call, get, refusal


@isolated
def test_a_gate_holds_its_stream_and_its_waiters_until_released():
    driver.use()
    stream, address = driver.create_stream(), driver.allocate(1)
    first = simulator.hold(stream)
    driver.fill(address, 1, 1, stream)
    simulator.hold(stream)
    driver.fill(address, 2, 1, stream)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(driver.synchronize, stream)
        driver.wait_until(lambda: simulator.waiters() == 1)
        assert driver.read(address, 1) == b"\0"
        first.release()
        assert (driver.read(address, 1), waiting.done()) == (b"\1", False)
        simulator.release_all()
        waiting.result()
    assert (driver.read(address, 1), simulator.live("queued"), simulator.waiters()) == (b"\2", 0, 0)


@isolated
def test_a_late_gpu_finishes_only_the_work_that_is_awaited():
    driver.use()
    producer, consumer, bystander = (driver.create_stream() for _ in range(3))
    simulator.hold(producer, until_awaited=True)
    simulator.hold(bystander, until_awaited=True)
    call("cuStreamWaitEvent", consumer, driver.record_event(producer), 0)
    assert refusal("cuStreamQuery", consumer) == 600
    driver.synchronize(consumer)
    assert [refusal("cuStreamQuery", stream) for stream in (producer, consumer, bystander)] == [0, 0, 600]


@isolated
def test_a_queued_copy_has_already_read_pageable_memory():
    driver.use()
    stream, address, data = driver.create_stream(), driver.allocate(3), ctypes.create_string_buffer(b"old")
    with simulator.hold(stream):
        call("cuMemcpyHtoDAsync_v2", address, data, 3, stream)
        data.value = b"new"
    assert driver.read(address, 3) == b"old"


@isolated
def test_a_planned_failure_hits_the_nth_call_once_and_changes_nothing():
    driver.use()
    simulator.fail("cuMemAlloc", nth=2)
    simulator.fail("cuMemAlloc_v2", nth=4, error=999)
    assert [refusal("cuMemAlloc_v2", ..., PAGE) for _ in range(5)] == [0, 2, 0, 999, 0]
    assert (simulator.calls("cuMemAlloc"), simulator.live("bytes")) == (5, 3 * PAGE)

    before = simulator.calls()
    simulator.fail(nth=2, error=304)
    simulator.fail("cuMemCreate")
    names = [("cuCtxGetDevice", ...), ("cuGetErrorName", 2, ...), ("cuStreamCreate", ..., 0)]
    assert [refusal(*arguments) for arguments in names] == [0, 0, 304]
    assert (simulator.calls() - before, simulator.live("streams")) == (3, 0)
    assert simulator.clear_failures() == 1
    assert driver.create_pages(PAGE)
    with pytest.raises(ValueError, match="nth must be from 1"):
        simulator.fail(nth=0)


@isolated(gpus=2)
def test_killing_a_context_wakes_its_waiters_and_spares_the_other_gpu():
    driver.use(1)
    stream = driver.create_stream()
    simulator.hold(stream)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(refusal, "cuStreamSynchronize", stream)
        driver.wait_until(simulator.waiters)
        simulator.kill_context(1, error=710)
        assert waiting.result() == 710
    assert refusal("cuMemAlloc_v2", ..., 1) == 710
    driver.use(0)
    assert refusal("cuMemAlloc_v2", ..., 1) == 0


@isolated(gpus=2)
def test_objects_are_counted_by_gpu_and_go_with_their_context():
    with driver.context(1):
        driver.create_stream()
        driver.record_event()
        driver.allocate(100)
        get("cuMemHostAlloc", ..., 300, 1)
        driver.map_pages(driver.create_pages(PAGE, 1), PAGE, index=1)
        gone = ["contexts", "context_references", "streams", "events", "allocations", "pinned"]
        stays = ["contexts_made", "physical", "mappings"]
        assert {kind: simulator.live(kind, 1) for kind in gone + stays} == dict.fromkeys(gone + stays, 1)
        assert not any(simulator.live(kind, 0) for kind in gone + stays)
        assert (simulator.live("bytes"), simulator.live("pinned_bytes")) == (PAGE + 512, 300)
    assert not any(map(simulator.live, gone))
    assert all(map(simulator.live, [*stays, "reservations"]))
    assert simulator.live("bytes") == PAGE


@isolated(on="none")
def test_the_controls_say_how_to_get_on_the_simulator():
    with pytest.raises(Unavailable, match=r"python -m oakum\.testing"):
        simulator.calls()
