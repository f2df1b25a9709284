"""Streams, events and the order of work."""

import threading

from support import driver, isolated
from support.conformance import expect, on_new_thread, run_checks
from support.driver import LEGACY, PER_THREAD, call, get, refusal

NOT_READY = 600


def check_queued_work_waits_its_turn():
    stream, address = driver.create_stream(), driver.allocate(2)
    driver.fill(address, 1, 2, stream)
    driver.synchronize(stream)
    with driver.held(stream):
        driver.fill(address, 2, 2, stream)
        driver.fill(address, 3, 1, stream)
        event = driver.record_event(stream)
        expect(refusal("cuStreamQuery", stream), NOT_READY)
        expect(refusal("cuEventQuery", event), NOT_READY)
        expect(driver.read(address, 2), b"\1\1")
    call("cuEventSynchronize", event)
    expect(refusal("cuStreamQuery", stream), 0)
    expect(driver.read(address, 2), b"\3\2")


def check_an_event_that_was_never_recorded_is_complete():
    event = get("cuEventCreate", ..., 2)
    expect(refusal("cuEventQuery", event), 0)
    expect(refusal("cuEventSynchronize", event), 0)
    expect(refusal("cuStreamWaitEvent", LEGACY, event, 0), 0)


def check_a_wait_outlives_its_event():
    first, second = driver.create_stream(), driver.create_stream()
    with driver.held(first):
        event = driver.record_event(first)
        call("cuStreamWaitEvent", second, event, 0)
        call("cuEventDestroy_v2", event)
        later = driver.record_event(second)
        expect(refusal("cuEventQuery", later), NOT_READY)
    call("cuEventSynchronize", later)


def check_only_blocking_streams_take_turns_with_the_legacy_stream():
    blocking, free_running = driver.create_stream(blocking=True), driver.create_stream()
    for ahead, behind in [(LEGACY, blocking), (blocking, LEGACY), (PER_THREAD, LEGACY)]:
        with driver.held(ahead):
            event = driver.record_event(behind)
            call("cuEventSynchronize", driver.record_event(free_running))
            expect((ahead, refusal("cuEventQuery", event)), (ahead, NOT_READY))
        driver.synchronize()


def check_a_destroyed_stream_runs_on_and_only_its_handle_is_reused():
    stream, address = driver.create_stream(), driver.allocate(1)
    old_id = get("cuStreamGetId", stream, ...)
    with driver.held(stream):
        driver.fill(address, 7, 1, stream)
        driver.destroy_stream(stream)
        expect(get("cuStreamGetId", driver.create_stream(), ...) != old_id, True)
    driver.synchronize()
    expect(driver.read(address, 1), b"\7")

    handles, ids = set(), set()
    for _ in range(20):
        stream = driver.create_stream()
        handles.add(stream)
        ids.add(get("cuStreamGetId", stream, ...))
        driver.destroy_stream(stream)
    expect((len(handles) < 20, len(ids)), (True, 20))


def check_the_context_fence_covers_destroyed_streams():
    if get("cuDriverGetVersion", ...) < 12050:
        return
    stream, fence = driver.create_stream(), get("cuEventCreate", ..., 2)
    with driver.held(stream):
        driver.destroy_stream(stream)
        call("cuCtxRecordEvent", get("cuCtxGetCurrent", ...), fence)
        expect(refusal("cuEventQuery", fence), NOT_READY)
    call("cuEventSynchronize", fence)


def check_freeing_waits_for_every_stream():
    stream, address = driver.create_stream(), driver.allocate(driver.PAGE)
    with driver.held(stream) as let_go:
        driver.fill(address, 0, driver.PAGE, stream)
        threading.Timer(0.05, let_go).start()
        driver.free(address)
        expect(refusal("cuStreamQuery", stream), 0)


def check_only_the_default_streams_need_a_current_context():
    stream = driver.create_stream()

    def ask(handle):
        return [
            refusal(name, handle, ...) for name in ("cuStreamGetId", "cuStreamIsCapturing", "cuStreamGetCtx")
        ]

    expect(on_new_thread(lambda: ask(stream)), [0, 0, 0])
    expect(on_new_thread(lambda: ask(LEGACY)), [201, 201, 201])
    expect(on_new_thread(lambda: ask(PER_THREAD)), [201, 201, 201])
    expect(get("cuStreamGetCtx", stream, ...), get("cuCtxGetCurrent", ...))


def check_threads_share_the_legacy_stream_and_no_other():
    def ids():
        driver.use()
        return [get("cuStreamGetId", handle, ...) for handle in (0, LEGACY, PER_THREAD)]

    ours, theirs = ids(), on_new_thread(ids)
    expect({ours[0], ours[1], theirs[0], theirs[1]}, {ours[0]})
    expect(len({ours[0], ours[2], theirs[2]}), 3)


def check_a_host_function_runs_on_another_thread():
    stream, threads = driver.create_stream(), []
    call(
        "cuLaunchHostFunc", stream, driver.host_function(lambda: threads.append(threading.get_ident())), None
    )
    driver.synchronize(stream)
    expect([thread != threading.get_ident() for thread in threads], [True])


# With fewer hardware queues than streams, a held stream would hold up others too.
@isolated(on=("simulator", "gpu"), env={"CUDA_DEVICE_MAX_CONNECTIONS": 32})
def test_streams_conform():
    driver.use()
    run_checks(globals())
