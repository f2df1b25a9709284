"""Graph capture: what is safe during one, what spoils it, and how long a graph keeps its user objects."""

import contextlib
import ctypes
import threading

from support import driver, isolated
from support.conformance import expect, on_new_thread, run_checks
from support.driver import GLOBAL, LEGACY, PAGE, RELAXED, call, get, refusal

NONE, ACTIVE, INVALIDATED = 0, 1, 2


def capture_status(stream):
    return get("cuStreamIsCapturing", stream, ...)


def graph_in_progress(stream):
    return get("cuStreamGetCaptureInfo_v2", stream, ..., ..., ..., None, None)[2]


@contextlib.contextmanager
def capture(*, ends_with, blocking=False):
    stream = driver.create_stream(blocking)
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    try:
        yield stream
    finally:
        expect(refusal("cuStreamEndCapture", stream, ...), ends_with)
        expect(capture_status(stream), NONE)
        driver.destroy_stream(stream)


@contextlib.contextmanager
def relaxed():
    mode = ctypes.c_int(RELAXED)
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    expect(mode.value, GLOBAL)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def check_captured_work_runs_at_each_launch_and_not_before():
    stream, address = driver.create_stream(), driver.allocate(2)
    with driver.Graph(stream) as graph:
        driver.copy(address + 1, address, 1, stream)
        driver.fill(address, 9, 1, stream)
    for value in (1, 2):
        driver.write(address, [value, 0])
        expect(driver.read(address, 2), bytes([value, 0]))
        graph.launch()
        driver.synchronize(stream)
        expect(driver.read(address, 2), bytes([9, value]))
    graph.destroy()


def check_asking_for_the_streams_id_spoils_its_capture():
    with capture(ends_with=901) as stream:
        expect(refusal("cuStreamGetId", stream, ...), 900)
        expect(capture_status(stream), INVALIDATED)


def check_a_fence_or_a_wait_on_the_whole_context_spoils_any_capture():
    event, context = get("cuEventCreate", ..., 2), get("cuCtxGetCurrent", ...)
    calls = [("cuCtxSynchronize",)]
    if get("cuDriverGetVersion", ...) >= 12050:
        calls.append(("cuCtxRecordEvent", context, event))
    for arguments in calls:
        with capture(ends_with=901) as stream, relaxed():
            expect((arguments[0], refusal(*arguments)), (arguments[0], 900))
            expect(capture_status(stream), INVALIDATED)


def check_a_spoiled_capture_takes_no_more_work():
    event = get("cuEventCreate", ..., 2)
    user_object = get("cuUserObjectCreate", ..., None, driver.host_function(lambda: None), 1, 1)
    with capture(ends_with=901) as stream:
        graph = graph_in_progress(stream)
        expect(refusal("cuStreamQuery", stream), 900)
        expect(refusal("cuGraphRetainUserObject", graph, user_object, 1, 1), 0)
        expect(refusal("cuEventRecord", event, stream), 901)


def check_allocating_spoils_a_global_capture_from_any_thread():
    def allocate():
        driver.use()
        return refusal("cuMemAlloc_v2", ..., 256)

    with capture(ends_with=901):
        expect(allocate(), 900)
    with capture(ends_with=901):
        expect(on_new_thread(allocate), 900)


def check_a_relaxed_thread_may_allocate_and_poll():
    event = driver.record_event()
    driver.synchronize()
    with capture(ends_with=0), relaxed():
        expect(refusal("cuStreamCreate", ..., 1), 0)
        expect(refusal("cuEventCreate", ..., 2), 0)
        expect(refusal("cuEventQuery", event), 0)
        expect(refusal("cuMemGetInfo_v2", ..., ...), 0)
        expect(refusal("cuMemAlloc_v2", ..., 256), 0)
        expect(refusal("cuCtxGetId", None, ...), 0)


def check_mapping_pages_and_asking_about_the_capture_are_harmless():
    with capture(ends_with=0) as stream:
        driver.map_pages(driver.create_pages(PAGE), PAGE)
        expect(get("cuStreamGetCtx", stream, ...), get("cuCtxGetCurrent", ...))
        expect(graph_in_progress(stream) != 0, True)
        expect(capture_status(LEGACY), NONE)


def check_the_legacy_stream_cannot_be_used_while_a_blocking_stream_captures():
    address = driver.allocate(1)
    with capture(ends_with=0, blocking=True):
        expect(refusal("cuStreamIsCapturing", LEGACY, ...), 906)
    with capture(ends_with=901, blocking=True):
        expect(refusal("cuMemsetD8Async", address, 0, 1, LEGACY), 906)
    expect(refusal("cuStreamBeginCapture_v2", LEGACY, GLOBAL), 900)


def check_an_idle_stream_can_watch_a_capture_without_joining_back():
    watcher, address = driver.create_stream(), driver.allocate(1)
    with capture(ends_with=0) as stream:
        driver.fill(address, 0, 1, stream)
        call("cuStreamWaitEvent", watcher, driver.record_event(stream), 0)
        expect(on_new_thread(lambda: capture_status(watcher)), ACTIVE)
        expect(graph_in_progress(watcher), graph_in_progress(stream))
    expect(capture_status(watcher), NONE)


def check_a_stream_with_captured_work_must_join_back():
    address = driver.allocate(1)
    for joins, outcome in [(True, 0), (False, 904)]:
        side = driver.create_stream()
        with capture(ends_with=outcome) as stream:
            call("cuStreamWaitEvent", side, driver.record_event(stream), 0)
            driver.fill(address, 0, 1, side)
            if joins:
                call("cuStreamWaitEvent", stream, driver.record_event(side), 0)


def check_a_user_object_lives_until_the_last_launch_has_finished():
    stream, address, threads = driver.create_stream(), driver.allocate(1), []
    destructor = driver.host_function(lambda: threads.append(threading.get_ident()))
    with driver.Graph(stream) as graph:
        driver.fill(address, 0, 1, stream)
        user_object = get("cuUserObjectCreate", ..., None, destructor, 1, 1)
        call("cuGraphRetainUserObject", graph_in_progress(stream), user_object, 1, 1)
    call("cuGraphDestroy", graph.graph)
    graph.launch()
    driver.synchronize(stream)
    expect(threads, [])
    with driver.held(stream):
        graph.launch()
        call("cuGraphExecDestroy", graph.executable)
        driver.synchronize(LEGACY)
        expect(threads, [])
    driver.synchronize(stream)
    driver.wait_until(lambda: threads, timeout=5)
    expect([thread != threading.get_ident() for thread in threads], [True])


@isolated(on=("simulator", "gpu"), env={"CUDA_DEVICE_MAX_CONNECTIONS": 32})
def test_capture_conforms():
    driver.use()
    run_checks(globals())


@isolated(on=("simulator", "gpu"))
def test_destroying_a_stream_ends_its_capture():
    driver.use()
    call("cuStreamBeginCapture_v2", stream := driver.create_stream(), GLOBAL)
    driver.destroy_stream(stream)
    assert refusal("cuCtxSynchronize") == 0
    assert refusal("cuMemAlloc_v2", ..., PAGE) == 0
