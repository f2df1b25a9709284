"""``sleep()`` and ``wake()``."""

import random

import oakum
from front.common import MIB, foreign, has_mark, marked, ok, take
from leaving.common import filled
from oakum.testing import contexts, simulator
from recovery.common import occupied, raises, record_events, start, wait_until, where
from support import driver, isolated


def story(events):
    return [(event.kind, event.reason) for event in events]


@isolated(on=("simulator", "gpu"), memory="80GiB")
def test_every_byte_comes_back_at_its_address():
    oakum.install(adopt=True)
    driver.use()
    events, source = record_events(), random.Random(0)
    contents = [source.randbytes(size) for size in (100, 3 * MIB + 5, 70 * MIB, 4096)]
    addresses = [driver.allocate(len(data)) for data in contents]
    for address, data in zip(addresses, contents, strict=True):
        driver.write(address, data)
    driver.free(driver.allocate(64 * MIB))
    for _ in range(2):
        parked = oakum.sleep()
        assert 73 * MIB < parked.parked <= 80 * MIB  # The cache was dropped, not copied.
        assert parked.left == 0
        assert oakum.report().as_dict()["cuda:0"]["asleep"]
        assert oakum.wake() == parked.parked
        assert all(driver.read(at, len(data)) == data for at, data in zip(addresses, contents, strict=True))
    assert oakum.wake() == 0
    assert story(events) == [("sleep", "requested"), ("wake", "requested")] * 2


@isolated(gpus=2)
def test_a_sleeping_gpu_is_empty_and_the_other_is_untouched():
    assert (oakum.sleep().parked, oakum.wake(), contexts()) == (0, 0, [])
    kept = [oakum.allocate(200 * MIB, index) for index in (0, 1)]
    assert str(oakum.sleep("gpu:1")) == "200.0 MiB parked"
    assert [simulator.live("bytes", index) for index in (0, 1)] == [200 * MIB, 0]
    assert simulator.live("pinned_bytes") < 200 * MIB
    assert oakum.sleep(1).left == 0
    assert oakum.guard(where)() == "cuda:0"
    assert [part["asleep"] for part in oakum.report(0, 1).as_dict().values()] == [False, True]
    kept.pop().free()
    oakum.wake(1)
    oakum.empty_cache()
    assert simulator.live("bytes", 1) == 0


@isolated
def test_queued_work_finishes_first_and_a_graph_replays_after_waking():
    oakum.install(adopt=True)
    address, stream = marked(foreign(), 4 * MIB, b"----"), driver.create_stream()
    with driver.Graph(stream) as graph:
        driver.copy(address + 2, address, 2, stream)
        with raises(oakum.InUse, "captur"):
            oakum.sleep()
    simulator.hold(stream, until_awaited=True)
    driver.fill(address, ord("q"), 2, stream)
    oakum.sleep()
    oakum.wake()
    graph.launch()
    assert driver.read(address, 4) == b"qqqq"


@isolated
def test_an_allocation_a_copy_a_handle_or_a_guarded_call_wakes_it_first():
    oakum.install(adopt=True)
    cuda = foreign()
    address, buffer = marked(cuda, 8 * MIB, b"here"), oakum.allocate(8)

    def borrow():
        with oakum.handle("cudnn"):
            pass

    borrow()  # It is kept, so borrowing it again allocates nothing.
    uses = [
        ("allocation", borrow),
        ("allocation", lambda: oakum.allocate(8)),
        ("allocation", lambda: buffer.read()),
        ("call", lambda: take(cuda, "plain", MIB)[1]()),
        ("guarded_call", oakum.guard(lambda: driver.read(address, 4))),
        ("guarded_call", oakum.guard(lambda: driver.read(address, 4), cost=lambda: MIB)),
    ]
    events = record_events()
    for reason, use in uses:
        oakum.sleep()
        events.clear()
        use()
        assert has_mark(address, 8 * MIB, b"here")
        wait_until(lambda: events)
        assert oakum.wake() == 0
        assert story(events) == [("wake", reason)]


@isolated
def test_a_running_guarded_call_keeps_the_gpu_awake():
    buffer = oakum.allocate(4 * MIB)
    with occupied(), raises(oakum.InUse, "cuda:0", "guarded call"):
        oakum.sleep()
    with raises(oakum.InUse):
        oakum.guard(oakum.sleep)()
    assert simulator.live("bytes") >= buffer.size
    with occupied(devices=["cpu"]):
        assert oakum.sleep().parked == buffer.size


@isolated
def test_guarded_calls_that_race_with_sleep_never_find_their_memory_gone():
    import contextlib
    import logging
    import time

    logging.getLogger("oakum").setLevel(logging.ERROR)
    buffer, naps = oakum.allocate(2 * MIB), []
    buffer.write(b"safe")
    read = oakum.guard(lambda: driver.read(buffer.ptr, 4))

    def keep_reading():
        while len(naps) < 100:
            assert read() == b"safe"
            time.sleep(0)

    reader = start(keep_reading)
    while not reader.done():
        with contextlib.suppress(oakum.InUse):
            naps.append(oakum.sleep())
        time.sleep(0)
    reader.result()


@isolated
def test_a_failed_wake_keeps_the_host_copy():
    buffer = oakum.allocate(100 * MIB)
    buffer.write(b"kept", 99 * MIB)
    oakum.sleep()
    with filled(leave="64MiB"):
        with raises(oakum.OutOfMemory, "cuda:0"):
            oakum.wake()
        assert oakum.guard(where, fallback={"out_of_memory"})() == "cpu"
    assert oakum.wake() == 100 * MIB
    assert buffer.read(4, 99 * MIB) == b"kept"


@isolated
def test_a_driver_failure_at_any_step_loses_nothing():
    import contextlib

    buffers = [oakum.allocate(size * MIB) for size in (2, 6)]
    for buffer in buffers:
        buffer.write(b"kept", buffer.size - 4)
    failures = 0
    for function in ("cuMemHostAlloc", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyHtoDAsync"):
        for nth in (1, 2):
            simulator.fail(function, nth=nth)
            with contextlib.suppress(oakum.OakumError):
                oakum.sleep()
                oakum.wake()
            failures += 1 - simulator.clear_failures()
            assert [buffer.read(4, buffer.size - 4) for buffer in buffers] == [b"kept"] * 2, (function, nth)
    assert failures >= 4


@isolated
def test_what_could_not_be_parked_is_reported_by_its_holder():
    oakum.install()
    ok(foreign().cuMemAlloc(16 * MIB))
    buffer, events = oakum.allocate(4 * MIB), record_events()
    parked = oakum.sleep()
    assert (parked.parked, parked.left, parked.left_by) == (
        buffer.size,
        16 * MIB,
        {"cuda-bindings": 16 * MIB},
    )
    assert story(events) == [("sleep", "requested"), ("not_parked", "outside_the_pool")]
    assert "adopt=True" in events[1].details["text"]


@isolated(driver="no-vmm")
def test_a_pool_without_virtual_memory_says_that_it_stays():
    buffer = oakum.allocate(4 * MIB)
    buffer.write(b"stay")
    parked = oakum.sleep()
    assert (parked.parked, parked.left_by) == (0, {"Oakum's pool": 4 * MIB})
    assert buffer.read(4) == b"stay"


@isolated
def test_a_faulted_context_cannot_sleep():
    buffer = oakum.allocate(4 * MIB)
    simulator.kill_context()
    with raises(oakum.ContextLost, str(buffer.device)):
        oakum.sleep()
