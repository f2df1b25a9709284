"""The scheduler, driven through every kind of event in any order. It needs no process and no clock."""

import itertools
import math
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from oakum.service.protocol import Cap, Plan, Problem, Rules
from oakum.service.scheduling import actions
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.scheduling.state import Client, Progress, Request, State

MIB = 1 << 20
METHODS = {
    "capped": Rules(slots=Cap("group", 1)),
    "sibling": Rules(slots=Cap("group", 1), batch=2),
    "batched": Rules(batch=3),
    "once": Rules(batch=3, retry=False),
}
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
        self.living, self.doomed, self.lost = [], set(), set()
        self.started = {}  # By request: when. Only while its worker has it.
        self.paused = {}
        self.deaths = Counter()  # By request: the workers that were lost while it was running.
        self.leaving = []  # A step for each message that a worker has yet to send.
        self.may_run_again = {}  # By request, once it has run.
        self.tick()

    def act(self):
        due = self.scheduler.actions
        while due:
            match action := due.pop(0):
                case actions.Pass(_, requests):
                    self.end(requests, action)
                case actions.Fail(request) | actions.Drop(request):
                    self.end([request], action)
                case actions.Send(worker, request) if request.worker is worker:
                    assert worker in self.living
                    assert worker not in self.doomed
                    assert self.may_run_again.get(request, True), "ran twice"
                    assert not request.is_suspect or list(worker.requests) == [request]
                    self.started.pop(request, None)
                case actions.Recall(worker, requests):
                    if requests := [each for each in requests if each.worker is worker]:
                        started = self.lose(worker) if worker.verdict else self.started
                        self.scheduler.recalled(worker, requests, started, self.now)
                case actions.Emit("restart", _, "max_requests" | "max_host_memory", _, worker):
                    loaded = worker.pool.having(State.active, State.standby)
                    assert len(loaded) >= worker.pool.size - 1, "recycled together"
                case actions.Resolve(client, id, problem):
                    assert self.waiters[client, id] == "waiting"
                    self.waiters[client, id] = problem
                case actions.Start(worker):
                    self.living.append(worker)
                case actions.Stop(worker, _):
                    assert not worker.requests
                    self.doomed.add(worker)
                case actions.Park(worker):
                    assert not worker.requests
                    self.leaving.append((worker, "parked"))
                case actions.Leave(worker):
                    assert worker not in dict(self.leaving)
                    self.leaving.append((worker, "left"))
                case actions.Return(worker):
                    assert worker in self.living
                    assert worker not in dict(self.leaving)
                case actions.Vacate(version, device):
                    mapped = [
                        each for each in version.pools[device].workers if (each, "parked") in self.leaving
                    ]
                    assert not [each for each in mapped if each not in self.doomed], (
                        "weights freed while mapped"
                    )
                case actions.Kill(worker):
                    self.doomed.add(worker)
                case actions.CloseStream(_, request):
                    self.paused.pop(request, None)

    def end(self, requests, action):
        for request in requests:
            assert request not in self.outcomes, "answered twice"
            self.outcomes[request] = action

    def running(self, worker):
        return [request for request in worker.requests if request in self.started]

    def lose(self, worker):
        """What it had started. Only a request that had company may run again."""
        started = self.running(worker)
        for request in started if worker not in self.lost else ():
            self.deaths[request] += 1
            self.may_run_again[request] = len(started) > 1 and request.rules.retry and not request.has_yielded
        self.lost.add(worker)
        return started

    def tick(self, seconds=0.0):
        self.now += seconds
        progress = {
            worker: Progress({each: self.times(each) for each in self.running(worker)})
            for worker in self.living
        }
        self.scheduler.tick(self.now, progress)
        self.act()

    def times(self, request):
        if request in self.paused:
            return math.inf, self.paused[request]
        return self.started[request] + request.timeout, math.inf

    def catch_up(self):
        self.act()
        for _ in range(20):
            if self.scheduler.due > self.now:
                return
            self.tick()
        raise AssertionError("The supervisor would spin.")

    def submit(
        self, client, method="", size=1, timeout=None, wait=None, device=None, is_stream=False, priority=0
    ):
        request = Request(client, next(self.ids), method, size, timeout, wait, device, is_stream, self.now)
        request.priority = priority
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
        return [
            worker for worker in self.healthy(State.active, State.draining, State.standby) if worker.requests
        ]

    def load(self, worker):
        limit = 100 * MIB if self.plan.is_limited and worker.device != "cpu" else None
        if worker.has_loaded:
            self.scheduler.returned(worker, self.now)
        else:
            self.scheduler.loaded(worker, 2 * MIB, limit, METHODS, self.now)
        self.catch_up()

    def go_on_leaving(self):
        worker, step = self.leaving.pop(0)
        if worker in self.living:
            self.scheduler.parked(worker, self.now) if step == "parked" else self.scheduler.left(
                worker, MIB, self.now
            )
        self.catch_up()

    def start(self, worker, count=3):
        """Its oldest requests, of which it runs a batch or several at once."""
        for request in list(worker.requests)[:count]:
            self.started.setdefault(request, self.now)
            self.may_run_again[request] = False

    def reply(self, worker, count=3, diverts=False, gives_way=False, **outcome):
        self.start(worker, count)
        requests = list(worker.requests)[:count]
        for request in requests:
            del self.started[request]
            self.paused.pop(request, None)
        diverted, gave_way = requests[:diverts], requests[diverts:] if gives_way else []
        self.may_run_again |= dict.fromkeys(diverted + gave_way, True)
        self.scheduler.replied(worker, requests, self.now, diverted=diverted, gave_way=gave_way, **outcome)
        self.catch_up()

    def fault(self, worker):
        self.doomed.add(worker)
        self.scheduler.faulted(
            worker, Problem("ContextLost", "Lost.\nsecret"), "", self.lose(worker), self.now
        )
        self.catch_up()

    def exit(self, worker):
        self.living.remove(worker)
        self.scheduler.exited(worker, Problem("WorkerDied", "died"), "", self.lose(worker), self.now)
        self.catch_up()

    def make_progress(self):
        """Every process does its next step well. Returns whether any had one."""
        if doomed := [worker for worker in self.living if worker in self.doomed]:
            self.exit(doomed[0])
        elif self.leaving:
            self.go_on_leaving()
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
        standby=st.integers(0, 2),
        concurrency=st.sampled_from([1, 1, 3]),
        max_requests=st.sampled_from([None, None, 2]),
        gpus=st.integers(1, 2),
        timeout=st.sampled_from([None, 2.0]),
        idle=st.sampled_from([None, 1.0, math.inf]),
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
        count=st.integers(1, 6),
        method=st.sampled_from(["", "", *METHODS, "batched"]),
        size=st.sampled_from([1, 1, 400]),
        timeout=st.sampled_from([None, 0.5, math.inf]),
        wait=st.sampled_from([None, None, 0, 0.5]),
        device=st.sampled_from([None, None, "cpu", "cuda:1"]),
        priority=st.sampled_from([0, 0, 0, 1, -1]),
        is_stream=st.sampled_from([False, False, True]),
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
            if worker.has_loaded or (how["lacked_room"] and number > 5):
                self.scheduler.stepped_aside(worker, self.world.now)
            else:
                self.scheduler.load_failed(worker, Problem("Unavailable", "no"), self.world.now, **how)
            self.world.doomed.add(worker)

    @rule(parks=st.booleans())
    def a_neighbour_asks(self, parks):
        self.scheduler.leave_for("neighbour", "cuda:0", self.world.now + 2, self.world.now, parks=parks)

    @rule(number=picks)
    def a_parked_worker_gives_way(self, number):
        returning = [each for each in self.world.healthy(State.loading) if each.has_loaded]
        for worker in self.pick([each for each in returning if not each.size_away], number):
            self.scheduler.gave_way(worker, self.world.now)

    @rule(number=picks, count=st.integers(1, 3), pauses=st.booleans())
    def requests_start(self, number, count, pauses):
        for worker in self.pick(self.world.busy(), number):
            self.world.start(worker, count)
            for request in self.world.running(worker):
                if pauses and request.is_stream and request.is_heard:
                    self.world.paused[request] = self.world.now
                    self.scheduler.yielded(worker, request, self.world.now)
                    self.world.act()

    @rule(number=picks)
    def a_reader_of_paused_streams_waits(self, number):
        for request in self.pick(list(self.scheduler.dispatcher.queue), number):
            streams = [each for each in self.world.paused if each.worker and each.client is request.client]
            self.scheduler.blocked(request.client, request.id, streams, self.world.now)

    @rule(
        number=picks,
        count=st.integers(1, 3),
        diverts=st.booleans(),
        gives_way=st.sampled_from([False, False, True]),
        outcome=st.sampled_from([{}, {}, {"kept": MIB}, {"is_too_large": True}]),
    )
    def a_worker_replies(self, number, count, diverts, gives_way, outcome):
        for worker in self.pick(self.world.busy(), number):
            is_gpu = worker.device != "cpu"
            self.world.reply(worker, count, diverts and is_gpu, gives_way and is_gpu, **outcome)

    @rule(number=picks, is_busy=st.booleans(), how=st.sampled_from(["fault", "hang up", "exit"]))
    def a_worker_dies(self, number, is_busy, how):
        world = self.world
        for worker in self.pick(world.busy() if is_busy else world.living, number):
            if is_busy:
                world.start(worker)
            world.doomed.add(worker)
            if how == "fault" and worker.has_loaded:
                world.fault(worker)
            elif how == "hang up":
                self.scheduler.hung_up(worker, world.lose(worker), world.now)
            else:
                world.exit(worker)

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
        queued, running = list(queue), [each for worker in self.world.living for each in worker.requests]
        assert sorted(each.id for each in [*queued, *running, *self.world.outcomes]) == [
            each.id for each in self.world.requests
        ]
        assert (queue.length, queue.bytes) == (len(queued), sum(each.size for each in queued))
        assert self.scheduler.dispatcher.placement.requests == len(running)
        assert set(self.scheduler.versions.workers()) == set(self.world.living)

    @invariant()
    def none_waits_while_a_worker_could_take_it(self):
        self.world.catch_up()
        running = [lane.slot for worker in self.world.living for lane in worker.lanes.values()]
        for request, worker in itertools.product(
            self.scheduler.dispatcher.queue, self.world.healthy(State.active)
        ):
            if worker.pool.version is not self.scheduler.versions.current:
                continue
            cap = request.route.cap(worker.device)
            is_capped = cap is not None and running.count((worker.device, cap.group)) >= cap.count
            is_held_back = worker.pool.isolating if request.is_suspect else self.scheduler.dispatcher.suspects
            assert worker.requests or is_capped or is_held_back or worker.device not in request.route.devices
            assert request.expires > self.world.now
        assert all(running.count(slot) == 1 for slot in running if slot)

    @invariant()
    def a_request_costs_at_most_two_workers_and_a_suspect_runs_alone(self):
        self.world.catch_up()
        # A suspect is cleared, and may meet a loss again, only when another has failed for the last one.
        failed = sum(isinstance(each, actions.Fail | actions.Drop) for each in self.world.outcomes.values())
        assert max(self.world.deaths.values(), default=0) <= 2 + failed
        for worker in self.world.living:
            assert len(worker.lanes) <= self.world.plan.concurrency
            assert len(worker.requests) < 2 or not any(each.is_suspect for each in worker.requests)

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


def test_a_higher_priority_goes_first_and_lower_ones_cannot_fill_the_queue_against_it():
    world, bulk, live = warm(), Client(), Client()
    low = [world.submit(bulk, priority=-1) for _ in range(5)]
    urgent = [
        world.submit(client, priority=priority)
        for client, priority in [(live, 0), (bulk, 5), (live, 1), (live, 0)]
    ]
    assert list(world.outcomes) == low[:0:-1]
    late = world.submit(Client(), priority=-1)
    assert world.outcomes[late].problem.kind == "Busy"
    while world.make_progress():
        pass
    assert list(world.outcomes)[5:] == [low[0], urgent[1], urgent[2], urgent[0], urgent[3]]


def test_workers_are_recycled_one_at_a_time_and_a_count_waits_for_the_standby():
    world, client = warm(workers=2, standby=1, max_requests=1), Client()
    first, second, standby = world.living
    world.submit(client), world.submit(client)
    world.reply(first), world.reply(second)
    assert [each.state for each in (first, second, standby)] == [State.exiting, State.active, State.active]
    world.submit(client), world.submit(client)
    world.reply(standby, is_too_large=True), world.reply(second, is_too_large=True)
    assert [each.state for each in (second, standby)] == [State.active, State.exiting]
    assert world.scheduler.state() == ("ready", True, None)


def test_a_service_that_recycles_all_the_time_is_ready_whenever_its_standby_comes():
    world, client = warm(standby=1, max_requests=1), Client()
    for _ in range(2):
        world.reply(world.submit(client).worker)
    waiter = world.wait_for(client, lambda *key: world.scheduler.await_ready(*key, world.now, restarts=False))
    world.tick(0.1)
    world.load(*world.healthy(State.loading))
    assert world.waiters[waiter] is None


@pytest.mark.parametrize(("idle", "runs"), [(math.inf, 11), (None, 1)])
def test_a_request_that_keeps_giving_way_to_a_neighbour_ends(idle, runs):
    world = warm(idle=idle)
    request = world.submit(Client())
    for _ in range(runs):
        assert request not in world.outcomes
        while not world.busy():
            assert world.make_progress()
        world.reply(world.busy()[0], gives_way=True)
    assert isinstance(world.outcomes[request], actions.Pass)


@pytest.mark.parametrize("how", ["gives_way", "diverts"])
def test_a_request_that_is_to_run_again_is_never_refused_as_one_that_has_not_run(how):
    world = warm(idle=math.inf, queue=1)
    request = world.submit(Client(), wait=0.5)
    world.reply(request.worker, **{how: True})
    world.submit(Client(), priority=5), world.tick(1)
    assert request not in world.outcomes
    world.scheduler.close(world.now, at_once=True), world.act()
    assert not world.outcomes[request].is_refused


def test_a_cancelled_request_that_gave_way_does_not_end_the_turn():
    world = warm(idle=math.inf)
    worker = (request := world.submit(Client())).worker
    world.start(worker), world.scheduler.cancel(request, world.now, kills=False), world.act()
    world.reply(worker, gives_way=True)
    assert (worker.state, type(world.outcomes[request])) == (State.active, actions.Drop)
