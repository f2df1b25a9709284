"""What a guarded call does when memory runs out or the context dies."""

import logging
import pickle
import sys
import threading
import weakref

import pytest

import oakum
from oakum.recovery import GuardStats, ladder, ticket
from oakum.testing import contexts, fault, hog
from recovery.common import (
    MIB,
    cuda_out_of_memory,
    occupied,
    raises,
    record_events,
    start,
    steps,
    wait_until,
    where,
)
from support import driver, isolated, run_python


class Array:
    """Stands for a framework's array, whose memory goes when the last reference does."""


def always_fails_on_a_gpu():
    if oakum.current().type == "cuda":
        raise cuda_out_of_memory()
    return where()


@isolated(on=("simulator", "none"))
def test_a_bare_guard_runs_on_the_default_device(machine):
    guarded = oakum.guard(where)
    on_gpu = machine == "simulator"
    assert guarded() == ("cuda:0" if on_gpu else "cpu")
    assert guarded.stats() == GuardStats(gpu_calls=on_gpu, cpu_calls=not on_gpu)


@isolated
def test_the_pools_cache_is_emptied_for_a_library_outside_the_pool():
    events = record_events()
    oakum.allocate("200MiB").free()

    @oakum.guard
    def foreign():
        if driver.free_memory() < 200 * MIB:
            raise cuda_out_of_memory()
        return where()

    assert foreign() == "cuda:0"
    assert foreign.stats() == GuardStats(gpu_calls=1, retries=1)
    [event] = events
    assert (event.kind, event.device, event.name, event.reason) == (
        "retry",
        "cuda:0",
        "foreign",
        "out_of_memory",
    )
    assert event.details["released"] >= 200 * MIB


@isolated
def test_nothing_of_a_failed_attempt_is_alive_during_the_next():
    made, kept = [], []

    def array():
        made.append(weakref.ref(value := Array()))
        return value

    def innermost():
        in_a_cause = array()
        raise KeyError(id(in_a_cause))

    def chained():
        in_a_closure = array()

        def fail(cause):
            raise cuda_out_of_memory() from (in_a_closure and cause)

        try:
            innermost()
        except KeyError as error:
            kept.append(error.__traceback__)  # As a log record would.
            fail(error)

    @oakum.guard
    def work():
        if made:
            return [reference() for reference in made]
        in_a_cycle = array()
        in_a_cycle.itself = in_a_cycle
        locals()
        try:
            chained()
        except RuntimeError as error:
            raise ExceptionGroup("workers", [error]) from None

    assert work() == [None] * 3


@isolated
def test_the_exception_that_the_caller_is_handling_keeps_its_traceback():
    error = KeyError("the caller's")
    try:
        raise error
    except KeyError:
        assert oakum.guard(always_fails_on_a_gpu, fallback=True)() == "cpu"
    assert error.__traceback__ is not None


@isolated
def test_the_whole_ladder_is_climbed_in_order_and_the_next_call_is_on_the_gpu():
    events = record_events()

    @oakum.guard(split="items", fallback="out_of_memory")
    def work(items):
        return [always_fails_on_a_gpu() if item == "large" else where() for item in items]

    with occupied() as let_go:
        future = start(work, ["small", "small", "large", "small"])
        wait_until(lambda: work.stats().waiting)
        let_go()
        assert future.result(30) == ["cpu"] * 4
    assert steps(events) == ["empty_cache", "alone", "split", "empty_cache", "split", "fallback"]
    assert work(["small"] * 4) == ["cuda:0"] * 4
    assert work.stats() == GuardStats(gpu_calls=1, cpu_calls=1, retries=3, splits=2)


@isolated
def test_calls_that_fit_only_one_at_a_time_all_finish_on_the_gpu():
    together = threading.Barrier(3)
    inside = set()
    attempts = threading.local()

    @oakum.guard(slots=3)
    def work():
        inside.add(threading.get_ident())
        try:
            attempts.count = getattr(attempts, "count", 0) + 1
            if attempts.count <= 2:
                together.wait(30)
                raise cuda_out_of_memory()
            return len(inside)
        finally:
            inside.remove(threading.get_ident())

    assert [future.result(30) for future in [start(work) for _ in range(3)]] == [1, 1, 1]
    assert work.stats() == GuardStats(gpu_calls=3, retries=6)


@isolated
def test_new_calls_of_any_guard_wait_behind_one_that_needs_to_be_alone():
    ticket._SPELLS_WAITING_TO_BE_ALONE = (60,)
    order = []

    @oakum.guard
    def large():
        if large.stats().retries < 2:
            raise cuda_out_of_memory()
        order.append("large")

    small = oakum.guard(lambda: order.append("small"))
    with occupied():
        first = start(large)
        wait_until(lambda: large.stats().waiting)
        second = start(small)
        wait_until(lambda: small.stats().waiting)
    first.result(30), second.result(30)
    assert order == ["large", "small"]


@isolated
def test_a_call_and_the_thread_that_it_waits_for_cannot_deadlock_by_running_alone():
    ladder._MOST_SECONDS_ALONE = 0.05
    ticket._SPELLS_WAITING_TO_BE_ALONE = (0.01, 0.02)
    child = oakum.guard(always_fails_on_a_gpu)
    parent = oakum.guard(lambda: start(child).result(30))
    with raises(oakum.OutOfMemory, "running alone") as caught:
        parent()
    assert "waiting in vain" in str(caught[0].__cause__)


@isolated
def test_out_of_memory_names_the_size_the_steps_the_way_out_and_the_holders():
    @oakum.guard
    def find_faces():
        return oakum.allocate("100MiB")

    with hog(leave="20MiB"), raises(oakum.OutOfMemory, "find_faces", "cuda:0", "emptying caches") as caught:
        find_faces()
    [error] = caught
    print(error)
    assert 'fallback={"out_of_memory"}' in str(error)
    assert "100" in str(error).splitlines()[0]
    assert "pool" in str(error).lower()
    assert oakum.classify(error.__cause__) == "out_of_memory"
    assert "in find_faces" in error.__cause__.__notes__[0]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert find_faces().device == oakum.gpu()
    assert find_faces.stats() == GuardStats(gpu_calls=1, retries=1, failures=1)


@isolated
def test_a_hundred_failures_leave_no_memory_and_do_not_flood_the_log():
    lines = []
    handler = logging.Handler()
    handler.emit = lines.append
    logging.getLogger("oakum").addHandler(handler)

    @oakum.guard(fallback=True)
    def work():
        buffers = [oakum.allocate("100MiB") for _ in range(3)]
        return str(buffers[0].device)

    assert {work() for _ in range(100)} == {"cpu"}
    assert oakum.gpu().memory().used == 0
    assert 1 <= len(lines) <= 10


@isolated
def test_other_errors_and_host_memory_pass_through_untouched():
    vague = RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")
    others = [ValueError("out of memory"), MemoryError(), KeyboardInterrupt(), vague]
    others += [oakum.OutOfMemory("pinned", device="cpu"), oakum.ContextLost("of another process")]

    @oakum.guard(fallback=True, split="errors")
    def work(errors):
        raise errors[0]

    for error in others:
        with raises(type(error)) as caught:
            work([error, error])
        assert caught == [error]
        assert error.__traceback__ is not None
    assert work.stats() == GuardStats(failures=len(others))


@isolated
def test_a_vague_error_on_a_full_card_counts_as_out_of_memory():
    @oakum.guard(fallback=True)
    def work():
        if oakum.current().type == "cuda":
            raise RuntimeError(
                "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
            )
        return "cpu"

    with hog(leave="2MiB"):
        assert work() == "cpu"


@isolated
def test_a_vague_error_at_a_limit_that_binds_libraries_counts_as_out_of_memory():
    @oakum.guard(fallback=True)
    def work():
        if oakum.current().type == "cuda":
            raise RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR")
        return "cpu"

    oakum.install(limit="64MiB")
    driver.use()
    driver.allocate(32 * MIB)
    with raises(RuntimeError, "CUFFT_INTERNAL_ERROR"):
        work()
    driver.allocate(20 * MIB)
    assert work() == "cpu"


def test_a_vague_error_counts_as_out_of_memory_when_another_process_has_spent_the_limit():
    child = """
import oakum
from support import driver

@oakum.guard(fallback=True)
def work():
    if oakum.current().type == "cuda":
        driver.use()
        raise RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED")
    return "cpu"

print(work())
"""
    parent = f"""
import subprocess, sys
from support import driver

driver.use()
driver.allocate(60 << 20)
subprocess.run([sys.executable, "-c", {child!r}], check=True)
"""
    command = ["-m", "oakum", "run", "--limit=64MiB", "--", sys.executable, "-c", parent]
    assert run_python(command, gpus=1).stdout == "cpu\n"


@isolated
def test_without_retry_a_call_runs_once():
    runs = []

    @oakum.guard(retry=False, fallback=True, split="items")
    def work(items):
        runs.append(where())
        raise cuda_out_of_memory()

    with raises(oakum.OutOfMemory, "retry=False"):
        work([1, 2])
    assert runs == ["cuda:0"]


@isolated
def test_a_library_that_ignores_the_cpu_is_explained():
    @oakum.guard(fallback=True)
    def work():
        raise cuda_out_of_memory()

    with raises(oakum.OutOfMemory, "although it was given the CPU") as caught:
        work()
    assert oakum.classify(caught[0]) == "out_of_memory"


class Detector:
    """Like dlib's, it keeps what it allocated outside the pool until it is dropped."""

    def __init__(self):
        self.blocks = [driver.allocate(20 * MIB)]

    def detect(self, size, keep):
        for _ in range(size // 20):
            if driver.free_memory() < 20 * MIB:
                while not keep and len(self.blocks) > 1:
                    driver.free(self.blocks.pop())
                raise RuntimeError(
                    "Error while calling cudaMalloc(&data, size). code: 2, reason: out of memory"
                )
            self.blocks.append(driver.allocate(20 * MIB))

    def __del__(self):
        for block in self.blocks:
            driver.free(block)


@pytest.mark.parametrize(("warm", "nested"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("keep", [True, False])
@isolated
def test_an_object_is_rebuilt_only_if_the_failed_call_left_memory_held(keep, warm, nested):
    events = record_events()
    detector = oakum.per_device(lambda device: Detector())
    bystander = oakum.per_device(lambda device: object())
    untouched = bystander()

    @oakum.guard(fallback=True)
    def work(size):
        if oakum.current().type == "cuda":
            detector().detect(size, keep)
        return where()

    if nested:
        work = oakum.guard(work)
    if warm:
        work(0)
    with hog(leave="150MiB"), oakum.gpu():
        free = driver.free_memory()
        assert work(1000) == "cpu"
        assert work(0) == "cuda:0"
        assert driver.free_memory() == free - (0 if warm else 20 * MIB)
    assert steps(events).count("rebuild") == (2 if keep else 0)
    assert bystander() is untouched
    detector.clear()


@isolated
def test_one_slow_reading_of_the_card_does_not_leave_later_calls_with_a_stale_one():
    from oakum.memory import caches
    from oakum.recovery import leftovers

    held_bytes, now = caches.held_bytes, [1000.0]

    def held_up(index):
        now[0] += 0.1
        caches.held_bytes = held_bytes
        return held_bytes(index)

    copy = oakum.per_device(lambda device: object())
    with oakum.gpu():
        copy()
        leftovers.monotonic, caches.held_bytes = lambda: now[0], held_up
        before = leftovers.baseline(oakum.current())
        with hog(leave="150MiB"):
            assert leftovers.baseline(oakum.current()) == before + 106 * MIB


@isolated(gpus=2)
def test_a_dead_context_fails_later_calls_at_once_and_spares_the_other_gpu():
    runs = []
    guilty = oakum.guard(fault)
    later = oakum.guard(lambda: runs.append(where()))
    anywhere = oakum.guard(where, devices="all")

    with raises(oakum.ContextLost, "cuda:0", "ILLEGAL_ADDRESS") as first:
        guilty()
    with raises(oakum.ContextLost, "was not run") as second:
        later()
    assert second[0].__cause__ is first[0].__cause__ is not None
    assert runs == []
    assert [anywhere() for _ in range(3)] == ["cuda:1"] * 3


@isolated
def test_the_context_is_asked_about_a_suspect_error_and_waiting_calls_move_to_the_cpu():
    events, slots = record_events(), oakum.Slots(1)
    queued = oakum.guard(where, slots=slots, fallback={"context_lost"})
    futures = []

    @oakum.guard(slots=slots, fallback={"context_lost"})
    def guilty():
        if oakum.current().type == "cpu":
            return "cpu"
        futures.append(start(queued))
        wait_until(lambda: queued.stats().waiting)
        with raises(oakum.ContextLost):
            fault()
        raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")

    assert [guilty(), futures[0].result(30), queued()] == ["cpu"] * 3
    assert [(event.kind, event.reason) for event in events] == [("fallback", "context_lost")] * 3


@isolated
def test_words_alone_do_not_condemn_a_healthy_context():
    @oakum.guard
    def work(message):
        if message:
            raise RuntimeError(message)
        return where()

    with raises(oakum.ContextLost, "another process"):
        work("Caught in worker process 0: CUDA error: device-side assert triggered")
    assert work("") == "cuda:0"


@isolated(gpus=2)
def test_climbing_on_gpu_1_makes_no_context_on_gpu_0():
    work = oakum.guard(lambda items: [oakum.allocate("1GiB")], devices=[1], split="items", cost=len)
    with raises(oakum.TooLarge, "cuda:1"):
        work([1, 2])
    assert contexts() == [1]
