"""The scheduler, driven through every kind of event in any order. It needs no process and no clock."""

import itertools
import math

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from oakum.service.protocol import Cap, Plan, Problem, Rules
from oakum.service.scheduling import actions
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.scheduling.state import Client, Progress, Request, State

MIB = 1 << 20
ENDS = (actions.Pass, actions.Fail, actions.Drop)
METHODS = {"capped": Rules(slots=Cap("group", 1)), "sibling": Rules(slots=Cap("group", 1))}
picks = st.integers(0, 7)


def make_plan(**changes):
    plan = {"name": "model", "identity": "", "devices": None, "workers": 1, "standby": 0, "cpu_workers": 1}
    plan |= {"timeout": None, "load_timeout": 600, "idle": None, "queue": 4, "queue_bytes": 1000}
    return Plan(**plan | {"rules": Rules(), "is_limited": False, "learns_preload": True} | changes)


class World:
    """Stands for the supervisor, its processes and the clock, and checks each action as it comes."""

    def __init__(self, plan, devices=("cuda:0",)):
        self.plan, self.now = plan, 100.0
        self.scheduler = Scheduler(plan, devices, "first")
        self.ids = itertools.count(1)
        self.requests, self.outcomes = [], {}
        self.waiters = {}
        self.living, self.doomed = [], set()
        self.started = {}  # By worker: the request, and when.
        self.paused = {}
        self.has_run = set()
        self.tick()

    def act(self):
        due = self.scheduler.actions
        while due:
            match action := due.pop(0):
                case actions.Pass() | actions.Fail() | actions.Drop():
                    assert action.request not in self.outcomes, "answered twice"
                    self.outcomes[action.request] = action
                case actions.Send(worker, request):
                    assert worker in self.living
                    assert worker not in self.doomed or worker.request is not request
                    assert request not in self.has_run or (request.device, worker.device) == ("cpu", "cpu"), (
                        "ran twice"
                    )
                case actions.Resolve(client, id, problem):
                    assert self.waiters[client, id] == "waiting"
                    self.waiters[client, id] = problem
                case actions.Start(worker):
                    self.living.append(worker)
                case actions.Stop(worker, _):
                    assert worker.request is None
                    self.doomed.add(worker)
                case actions.Kill(worker):
                    self.doomed.add(worker)
                case actions.CloseStream(worker, _):
                    self.paused.pop(worker, None)

    def has_started(self, worker):
        return worker.request is not None and self.started.get(worker, [None])[0] is worker.request

    def tick(self, seconds=0.0):
        self.now += seconds
        progress = {}
        for worker in self.living:
            has_started = self.has_started(worker)
            is_running = has_started and worker not in self.paused
            deadline = self.started[worker][1] + worker.request.timeout if is_running else math.inf
            progress[worker] = Progress(has_started, deadline, self.paused.get(worker, math.inf))
        self.scheduler.tick(self.now, progress)
        self.act()

    def catch_up(self):
        self.act()
        for _ in range(20):
            if self.scheduler.due > self.now:
                return
            self.tick()
        raise AssertionError("The supervisor would spin.")

    def submit(self, client, method="", size=1, timeout=None, wait=None, device=None, is_stream=False):
        request = Request(client, next(self.ids), method, size, timeout, wait, device, is_stream, self.now)
        self.requests.append(request)
        self.scheduler.submit(request, self.now)
        self.catch_up()
        return request

    def wait_for(self, client, ask):
        self.waiters[key := (client, next(self.ids))] = "waiting"
        ask(*key)
        self.catch_up()
        return key

    def healthy(self, *states):
        return [worker for worker in self.living if worker not in self.doomed and worker.state in states]

    def busy(self):
        return [worker for worker in self.healthy(State.active, State.draining) if worker.request]

    def load(self, worker):
        limit = 100 * MIB if self.plan.is_limited and worker.device != "cpu" else None
        self.scheduler.loaded(worker, 2 * MIB, limit, METHODS, self.now)
        self.catch_up()

    def start(self, worker):
        if not self.has_started(worker):
            self.started[worker] = worker.request, self.now
            self.has_run.add(worker.request)

    def reply(self, worker, **outcome):
        self.start(worker)
        self.paused.pop(worker, None)
        self.scheduler.replied(worker, self.now, **outcome)
        self.catch_up()

    def exit(self, worker):
        has_started = self.has_started(worker)
        self.living.remove(worker)
        self.scheduler.exited(worker, Problem("WorkerDied", "died"), "", self.now, has_started=has_started)
        self.catch_up()

    def make_progress(self):
        """Every process does its next step well. Returns whether any had one."""
        if doomed := [worker for worker in self.living if worker in self.doomed]:
            self.exit(doomed[0])
        elif loading := self.healthy(State.loading):
            self.load(loading[0])
        elif busy := self.busy():
            self.reply(busy[0])
        else:
            return False
        return True


class Service(RuleBasedStateMachine):
    @initialize(
        workers=st.integers(1, 3),
        standby=st.integers(0, 1),
        gpus=st.integers(1, 2),
        timeout=st.sampled_from([None, 2.0]),
        idle=st.sampled_from([None, 1.0]),
        is_limited=st.booleans(),
        rules=st.sampled_from(
            [
                Rules(),
                Rules(wait=1.0),
                Rules(slots=Cap("", 1)),
                Rules(0, frozenset({"busy", "out_of_memory"})),
            ]
        ),
        is_warm=st.booleans(),
    )
    def start(self, gpus, is_warm, **options):
        self.world = World(make_plan(**options), tuple(f"cuda:{index}" for index in range(gpus)))
        self.scheduler, self.clients = self.world.scheduler, [Client() for _ in range(3)]
        while is_warm and self.world.make_progress():
            pass

    def pick(self, candidates, number):
        return candidates[number % len(candidates) :][:1] if candidates else []

    @rule(
        client=picks,
        count=st.integers(1, 4),
        method=st.sampled_from(["", "", "capped", "sibling"]),
        size=st.sampled_from([1, 1, 400]),
        timeout=st.sampled_from([None, 0.5, math.inf]),
        wait=st.sampled_from([None, None, 0, 0.5]),
        device=st.sampled_from([None, None, "cpu", "cuda:1"]),
        is_stream=st.booleans(),
    )
    def submit(self, client, count, **fields):
        for _ in range(count):
            self.world.submit(self.clients[client % 3], **fields)

    @rule(number=picks, kills=st.booleans())
    def cancel(self, number, kills):
        for request in self.pick(
            [each for client in self.clients for each in client.requests.values()], number
        ):
            self.scheduler.cancel(request, self.world.now, kills=kills)

    @rule(number=picks)
    def a_client_leaves(self, number):
        client, self.clients[number % 3] = self.clients[number % 3], Client()
        self.scheduler.leave(client, self.world.now)
        self.world.waiters = {key: value for key, value in self.world.waiters.items() if key[0] is not client}

    @rule(steps=st.integers(1, 6))
    def all_goes_well(self, steps):
        for _ in range(steps):
            self.world.make_progress()

    @rule(number=picks, lacked_room=st.booleans(), may_pass=st.booleans())
    def a_load_fails(self, number, **how):
        for worker in self.pick(self.world.healthy(State.loading), number):
            self.scheduler.load_failed(worker, Problem("Unavailable", "no"), self.world.now, **how)
            self.world.doomed.add(worker)

    @rule(number=picks, pauses=st.booleans())
    def a_request_starts(self, number, pauses):
        for worker in self.pick(self.world.busy(), number):
            self.world.start(worker)
            if pauses and worker.request.is_stream and worker.request.is_heard:
                self.world.paused[worker] = self.world.now

    @rule(number=picks, diverts=st.booleans(), kept=st.sampled_from([0, 0, MIB]))
    def a_worker_replies(self, number, diverts, kept):
        for worker in self.pick(self.world.busy(), number):
            self.world.reply(worker, diverts=diverts and worker.device != "cpu", kept=kept)

    @rule(number=picks, how=st.sampled_from(["fault", "hang up", "exit"]))
    def a_worker_dies(self, number, how):
        world = self.world
        for worker in self.pick(world.living, number):
            has_started = world.has_started(worker)
            if how == "fault" and worker.has_loaded:
                self.scheduler.faulted(
                    worker, Problem("ContextLost", ""), "", world.now, has_started=has_started
                )
            elif how == "hang up":
                self.scheduler.hung_up(worker, world.now, has_started=has_started)
            else:
                world.exit(worker)
            world.doomed.add(worker)

    @rule(seconds=st.sampled_from([0.01, 0.3, 1.5, 4.0, 700.0]))
    def time_passes(self, seconds):
        self.world.tick(seconds)

    @rule(number=picks, restarts=st.booleans())
    def await_ready(self, number, restarts):
        self.world.wait_for(
            self.clients[number % 3],
            lambda *key: self.scheduler.await_ready(*key, self.world.now, restarts=restarts),
        )

    @rule(number=picks)
    def reload(self, number):
        self.world.wait_for(
            self.clients[number % 3], lambda *key: self.scheduler.reload(*key, "next", self.world.now)
        )

    @precondition(lambda self: len(self.world.requests) > 12)
    @rule(at_once=st.booleans())
    def close(self, at_once):
        self.scheduler.close(self.world.now, at_once=at_once)

    @invariant()
    def every_request_is_in_exactly_one_place(self):
        self.world.catch_up()
        queue = self.scheduler.dispatcher.queue
        queued, running = list(queue), [worker.request for worker in self.world.living if worker.request]
        assert sorted(each.id for each in [*queued, *running, *self.world.outcomes]) == [
            each.id for each in self.world.requests
        ]
        assert (queue.length, queue.bytes) == (len(queued), sum(each.size for each in queued))
        assert self.scheduler.dispatcher.running == len(running)
        assert set(self.scheduler.versions.workers()) == set(self.world.living)

    @invariant()
    def none_waits_while_a_worker_could_take_it(self):
        self.world.catch_up()
        running = [worker.request.slot for worker in self.world.living if worker.request]
        for request, worker in itertools.product(
            self.scheduler.dispatcher.queue, self.world.healthy(State.active)
        ):
            if worker.pool.version is not self.scheduler.versions.current:
                continue
            cap = request.route.cap(worker.device)
            is_capped = cap is not None and running.count((worker.device, cap.group)) >= cap.count
            assert worker.request or is_capped or worker.device not in request.route.devices
            assert request.expires > self.world.now
        assert all(running.count(slot) == 1 for slot in running if slot)

    @invariant()
    def the_workers_stay_within_the_limit(self):
        self.world.catch_up()
        for device in ("cuda:0", "cuda:1") if self.world.plan.is_limited else ():
            loaded = [each for each in self.world.healthy(*list(State)[1:4]) if each.device == device]
            assert sum(worker.notice.allowance for worker in loaded) <= 100 * MIB

    def teardown(self):
        """With no more trouble every request and every wait ends, before the service is closed."""
        if not hasattr(self, "world"):
            return
        world = self.world
        for is_closing in (False, True):
            if is_closing:
                self.scheduler.close(world.now, at_once=False)
            world.catch_up()
            for _ in range(20):
                while world.make_progress():
                    pass
                world.tick(0.9 if len(world.outcomes) == len(world.requests) else 31)
            while world.make_progress():
                pass
            assert len(world.outcomes) == len(world.requests)
            assert "waiting" not in world.waiters.values()
        assert (self.scheduler.is_finished, world.living) == (True, [])


Service.TestCase.settings = settings(
    max_examples=400,
    stateful_step_count=60,
    derandomize=True,
    database=None,
    report_multiple_bugs=False,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
test_whatever_happens_every_request_ends_once = Service.TestCase


def warm(**changes):
    world = World(make_plan(**changes))
    while world.make_progress():
        pass
    return world


def test_clients_take_turns_and_each_keeps_its_order():
    world, flooder, other = warm(queue=100), Client(), Client()
    flood = [world.submit(flooder, method) for method in ["", "capped"] * 5]
    few = [world.submit(other) for _ in range(2)]
    while world.make_progress():
        pass
    order = list(world.outcomes)
    assert [each for each in order if each.client is flooder] == flood
    assert max(map(order.index, few)) <= 4


@pytest.mark.parametrize("size", [1, 250])
def test_a_full_queue_drops_the_floods_newest_request_for_another_clients(size):
    world, flooder, other = warm(queue=4 if size == 1 else 100), Client(), Client()
    flood = [world.submit(flooder, size=size) for _ in range(6)]
    assert list(world.outcomes) == flood[5:]
    theirs = [world.submit(other, size=size) for _ in range(3)]
    assert list(world.outcomes) == [flood[5], flood[4], flood[3], theirs[2]]
    assert all(each.is_refused and each.problem.kind == "Busy" for each in world.outcomes.values())


def test_entries_of_requests_that_have_left_the_queue_do_not_pile_up():
    world, client = warm(rules=Rules(wait=3600)), Client()
    world.submit(client, "capped"), world.submit(client, "capped", wait=60)
    for _ in range(1000):
        world.scheduler.cancel(world.submit(client), world.now, kills=False)
    assert len(world.scheduler.dispatcher.queue._expiries) < 100
