"""The guard's options and the memory settings, for a whole service."""

import os

import oakum
from recovery.common import raises
from service import models
from service.common import LONG, MIB, free_memory, kinds, on_the_card, pids, quietly, tidy
from service.models import Gate, call, die, gpu_array, lines, tally, whereabouts
from support import isolated
from support.driver import wait_until


@isolated
@tidy
def test_out_of_memory_climbs_the_ladder_up_to_a_cpu_worker_that_sees_no_gpu():
    events = quietly()

    def load(device):
        def weigh(sizes):
            oakum.allocate(sum(sizes) * MIB)
            return ["gpu"] * len(sizes)

        return weigh

    def cpu_load(device):
        return lambda sizes: [f"{device} with {oakum.gpus()}"] * len(sizes)

    with oakum.Service(load, cpu_load=cpu_load, split="sizes", fallback="Out of memory") as service:
        assert service([100] * 4) == ["gpu"] * 4
        assert kinds(events) == [("retry", "out_of_memory"), ("split", "out_of_memory")]
        (worker,) = pids(service)
        future = service.submit([1000])
        assert (future.result(LONG), future.device) == (["cpu with []"], oakum.cpu())
        assert (kinds(events)[-1], events[-1].device) == (("fallback", "out_of_memory"), "cuda:0")
        assert service([1000]) == ["cpu with []"]
        assert service([1]) == ["gpu"]
        health = service.health()
        assert (health.splits, health.fallbacks, health.workers[0].pid) == (1, 2, worker)
        assert [process.pid for process in on_the_card()] == [worker]


@isolated
@tidy
def test_cpu_workers_start_on_first_need_and_take_the_overflow(tmp_path):
    events = quietly()
    gate = Gate(tmp_path)
    with oakum.Service(call, fallback={"busy"}, cpu_slots=2) as service:
        assert service(whereabouts)[1] == "cuda:0"  # Starting is not being busy.
        assert len(pids(service)) == 1
        with oakum.cpu():
            assert service(whereabouts)[1] == "cpu"
        wait_until(lambda: len(pids(service)) == 3)
        assert events == []
        held = service.submit(gate.hold)
        assert service(whereabouts)[1] == "cpu"
        gate.open()
        assert (held.result(LONG), held.device) == (None, oakum.gpu())
        assert service(whereabouts)[1] == "cuda:0"
    assert kinds(events) == [("fallback", "busy")]


@isolated
@tidy
def test_a_methods_own_guard_sets_its_policy(tmp_path):
    quietly()
    gate = Gate(tmp_path)

    class Model:
        def plain(self):
            die("out_of_memory")

        @oakum.guard(fallback={"out_of_memory"}, cost=lambda self, size: size)
        def costly(self, size):
            return whereabouts()[1]

        @oakum.guard(slots=1, wait=0)
        def alone(self):
            gate.hold()

    with oakum.Service(lambda device: Model(), workers=2) as service:
        with raises(oakum.OutOfMemory, "test_policy.plain", "cuda:0"):
            service.method("plain")()
        assert [service.method("costly")(size) for size in ("1MiB", "1GiB")] == ["cuda:0", "cpu"]
        service.wait_ready(LONG).method("alone").submit()
        with raises(oakum.Busy):
            service.method("alone")()
        assert service.method("costly")(0) == "cuda:0"
        gate.open()


@isolated
@tidy
def test_a_stream_is_retried_only_before_its_first_item(tmp_path):
    quietly()

    def items(path, fail_at):
        attempt = tally(path)
        for number in range(3):
            if (attempt, number) == (1, fail_at):
                die("out_of_memory")
            yield number

    with oakum.Service(call, fallback=True) as service:
        assert list(service.stream(items, tmp_path / "early", 0)) == [0, 1, 2]
        stream = service.stream(items, tmp_path / "late", 1)
        assert next(stream) == 0
        with raises(oakum.OutOfMemory):
            next(stream)
    assert (len(lines(tmp_path / "early")), len(lines(tmp_path / "late"))) == (2, 1)


@isolated
@tidy
def test_a_worker_that_keeps_memory_after_running_out_is_replaced():
    events = quietly()

    def keep_and_fail():
        from support import driver

        driver.allocate(40 * MIB)  # As dlib does, out of sight of every cache.
        die("out_of_memory")

    with oakum.Service(call) as service:
        worker, free = service(os.getpid), free_memory()
        with raises(oakum.OutOfMemory):
            service(die, "out_of_memory")
        assert service(os.getpid) == worker
        with raises(oakum.OutOfMemory):
            service(keep_and_fail)
        assert (service(os.getpid) != worker, free_memory()) == (True, free)
    restarts = [(event.reason, event.details.get("kept")) for event in events if event.kind == "restart"]
    assert restarts == [("out_of_memory", 80 * MIB)], events


@isolated
@tidy
def test_a_worker_is_not_replaced_for_what_another_process_takes_while_it_runs_out(tmp_path):
    events, gate = quietly(), Gate(tmp_path)

    def wait_and_fail():
        gate.hold()
        die("out_of_memory")

    with oakum.Service(call) as service, oakum.Service(call) as neighbour:
        worker, failing = service(os.getpid), service.submit(wait_and_fail)
        gate.await_arrivals()
        neighbour(lambda: setattr(models, "held", oakum.allocate(40 * MIB)))
        gate.open()
        with raises(oakum.OutOfMemory):
            failing.result(LONG)
        assert service(os.getpid) == worker
    assert "restart" not in [event.kind for event in events]


@isolated
@tidy
def test_a_standby_is_not_failed_by_the_memory_that_its_predecessor_still_holds():
    quietly()

    def fill(then=None):
        models.held = oakum.allocate(200 * MIB)
        return then and die(then)

    for retry in (True, False):
        with oakum.Service(call, standby=1, retry=retry) as service:
            guilty, innocent = service.wait_ready(LONG).submit(fill, "fault"), service.submit(fill)
            assert isinstance(guilty.exception(LONG), oakum.ContextLost)
            assert innocent.result(LONG) is None


@isolated
@tidy
def test_the_limit_covers_workers_standbys_and_shared_weights_together(tmp_path):
    quietly()
    empty, gate = free_memory(), Gate(tmp_path)

    def load(device):
        weights = oakum.shared_weights(lambda: gpu_array(device, 60 * MIB))
        private = oakum.allocate(8 * MIB)
        return lambda function, *args, keep=(weights, private): function(*args)

    def take_all():
        held = []
        try:
            while True:
                held.append(oakum.allocate(2 * MIB))
        except oakum.OutOfMemory:
            return gate.hold(len(held) * 2)

    with oakum.Service(load, workers=2, standby=1, limit="50%") as service:
        for round_ in (1, 2):
            futures = [service.wait_ready(LONG).submit(take_all) for _ in range(2)]
            gate.await_arrivals(2 * round_)
            assert 120 * MIB <= empty - free_memory() <= 128 * MIB
            gate.open()
            assert [future.result(LONG) for future in futures] == [20, 20]
            gate.shut()
            with raises(oakum.ContextLost):
                service(die, "fault")


@isolated
@tidy
def test_a_limit_with_no_room_for_the_standby_says_so_and_the_worker_serves():
    quietly()

    def load(device):
        private = oakum.allocate(40 * MIB)
        return lambda: private.size

    with oakum.Service(load, standby=1, limit="64MiB") as service:
        with raises(oakum.Unavailable, "limit of 64.0 MiB", "room for 1 of"):
            service.wait_ready(LONG)
        assert (service(), service.health().state) == (40 * MIB, "degraded")


@isolated
def test_a_dead_context_outside_a_service_points_to_one():
    quietly()
    for attempt in (oakum.guard(lambda: die("fault")), lambda: oakum.allocate(64 * MIB), oakum.gpu().reset):
        with raises(oakum.ContextLost, "Service"):
            attempt()


@isolated(gpus=3)
@tidy
def test_requests_spread_over_gpus_and_each_worker_touches_only_its_own():
    quietly()

    def contexts():
        oakum.allocate(512)
        return oakum.current().index, models.oakum_testing().contexts()

    with raises(oakum.NoDevice, "cuda:5"):
        oakum.Service(call, devices=[5])
    with oakum.Service(call, devices="gpu:1, GPU:2", standby=1) as service:
        service.wait_ready(LONG)
        assert sorted(service(contexts) for _ in range(4)) == [(1, [1])] * 2 + [(2, [2])] * 2
        assert on_the_card(0) == []
        with oakum.gpu(2):  # This starts CUDA in the caller.
            with raises(oakum.ContextLost, "cuda:2"):
                service(die, "fault")
            assert [service(contexts)[0] for _ in range(3)] == [2] * 3
            with oakum.Service(call) as second:
                assert second(contexts) == (2, [2])
    with oakum.Service(call, devices="all") as service:
        assert [worker.device for worker in service.wait_ready(LONG).health().workers] == [
            f"cuda:{index}" for index in range(3)
        ]
