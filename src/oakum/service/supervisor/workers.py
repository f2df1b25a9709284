"""Starts workers, and tells the scheduler what they say and how they end."""

import os
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from oakum import _native
from oakum.frameworks import forking
from oakum.service import ledgers, processes, protocol, status
from oakum.service.logs import Output
from oakum.service.protocol import CPU, Block, Plan, Problem
from oakum.service.scheduling.actions import Emit
from oakum.service.scheduling.pool import Pool
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.scheduling.state import Notice, Request, State, Worker, id_of
from oakum.service.scheduling.versions import Version
from oakum.service.supervisor.assignments import PageRows
from oakum.service.supervisor.clients import Clients, Peer
from oakum.service.supervisor.loop import Loop
from oakum.service.supervisor.neighbours import Neighbours
from oakum.service.supervisor.process import WorkerProcess
from oakum.service.supervisor.reporting import Reporter
from oakum.service.supervisor.templates import Template
from oakum.service.transport.blocks import too_many_files
from oakum.service.weights.hints import explain_death

# With more packets than this unsent to a client, workers that have more for it must wait. Nothing is lost.
_MOST_UNSENT = 128
# Starting the driver holds it up for others, so a new worker's first request has this long to itself.
_PREFORK_SECONDS = 0.5


class Workers:
    process_kind = WorkerProcess

    def __init__(
        self,
        loop: Loop,
        scheduler: Scheduler,
        plan: Plan,
        clients: Clients,
        reporter: Reporter,
        act: Callable[[], None],
    ) -> None:
        """``act`` carries out the scheduler's actions."""
        self._loop, self._scheduler, self._plan, self._clients = loop, scheduler, plan, clients
        self._reporter, self._page, self._act = reporter, reporter.page, act
        self._devices = len(scheduler.versions.current.primary)
        self._environment = os.environ | forking.thread_counts(plan.workers * self._devices)
        self._environment |= {"OAKUM_GATE": "1"} if plan.idle else {}
        self.neighbours = Neighbours(loop, scheduler, plan)
        self._templates: dict[Template, tuple[Version, str]] = {}
        self._rows = PageRows(self._page)
        self._replies: dict[Request, protocol.Reply] = {}
        self._batch = 0
        """What a worker has just sent, while the scheduler decides who gets it."""

    @property
    def has_templates(self) -> bool:
        return any(template.pid for template in self._templates)

    def template(self, version: Version, device: str) -> Template:
        templates = version.source.templates
        if device not in templates:

            def emit(kind: str, reason: str, details: dict[str, object]) -> None:
                self._scheduler.actions.append(Emit(kind, None, reason, details))

            def on_change() -> None:
                self._scheduler.importing(version, device, templates[device].is_importing, time.monotonic())

            templates[device] = Template(
                self._loop, version.source, self._plan, self._environment, emit, on_change
            )
            self._templates[templates[device]] = version, device
        return templates[device]  # type: ignore[no-any-return]

    def start(self, worker: Worker) -> None:
        pool = worker.pool
        try:
            process = self.process_kind(
                self._loop, worker, self._rows, partial(self._listen, worker), self._relay
            )
            worker.process = process
            process.notify(worker.notice or Notice(0, False, True, False))
            pool.version.source.store.attach(worker, worker.device, process.store_socket)
            self._loop.watch(process.store_socket.fileno(), partial(self._serve_weights, worker))
            files, process.far_ends = process.far_ends, []
            # Under `oakum run --idle`, the workers of a service with no idle go as any program does.
            is_apart = worker.device == CPU or (not self._plan.idle and _native.idle_setting())
            group = 0 if is_apart else self.neighbours.group(worker.device)
            order = protocol.Fork(worker.device, pool.is_fallback, self._devices > 1, group)
            self.template(pool.version, worker.device).fork(order, files)
        except OSError as error:
            self._end(worker, f"no worker could be started ({error}). See `ulimit -a`.", "")

    def recall(self, worker: Worker, requests: list[Request]) -> None:
        if requests := [request for request in requests if request.worker is worker]:
            started = worker.process.assignments.recall(requests)
            self._scheduler.recalled(worker, requests, started, time.monotonic())

    def pass_replies(self, worker: Worker, requests: list[Request]) -> None:
        process, clients, device, batch = worker.process, self._clients, worker.device, self._batch
        answers: dict[Peer, list[protocol.Answer]] = {}
        borrowers = set()
        for request in requests:
            reply, peer = self._replies.pop(request), request.client.peer
            clients.count(request, device, reply.error.kind if reply.error else None, batch)
            if reply.error is not None:
                clients.tell(peer, protocol.Raised(request.id, device, reply.error, id_of(request)))
            else:
                if type(reply.parcel) is Block:
                    clients.lend(peer, reply.parcel, process.channel)
                    borrowers.add(peer)
                answers.setdefault(peer, []).append(protocol.Answer(request.id, device, reply.parcel, batch))
        for peer, own in answers.items():
            files = process.arena if peer in borrowers else ()
            clients.tell(peer, own[0] if len(own) == 1 else protocol.Answers(own), files)
        for request in requests:
            self._page.observe(status.TIME_QUEUED, request.sent_at - request.arrived)
            self._page.observe(status.TIME_RUNNING, worker.used_at - request.sent_at)

    def kill(self, worker: Worker) -> None:
        if worker in worker.pool.workers and not worker.process.kill():
            self._end(worker, "no worker could be forked. See this process's stderr.", "")

    def count_weights(self, version: Version, device: str) -> None:
        self._scheduler.weights_changed(
            version, device, version.source.store.shared_bytes(device), time.monotonic()
        )
        ledgers.count_weights(
            device, sum(each.pools[device].shared_bytes for each in self._scheduler.versions)
        )

    def check_templates(self, now: float) -> None:
        for template, (version, device) in list(self._templates.items()):
            if template.pid is None and version.source.is_closed:
                del self._templates[template]
            else:
                template.check(now, is_forking=bool(self._unforked(version, device)))
                pool = version.pools[device]
                is_calm = all(now > each.since + _PREFORK_SECONDS for each in pool.workers)
                is_loaded = pool.is_settled and not pool.having(State.loading, State.exiting)
                if not (pool.is_awake or _is_parked(pool)):
                    template.drop_prefork()
                elif device != protocol.CPU and is_loaded and is_calm:
                    template.prefork()

    def end_prefork(self, version: Version, device: str) -> None:
        if (template := version.source.templates.get(device)) and not _is_parked(version.pools[device]):
            # A sleeping service must hold nothing, but an old version must not hold up the new one.
            template.drop_prefork(waits=version is self._scheduler.versions.current)

    def note_exit(self, pid: int, code: int) -> None:
        for template, (version, device) in list(self._templates.items()):
            if template.pid == pid:
                self._replace_template(template, version, device, code)
            template.note_other_exit(pid)
        for worker in self._scheduler.versions.workers():
            if worker.process is not None and worker.process.pid == pid:
                process, ending = worker.process, processes.describe_exit(code)
                while process.channel.is_open and self._listen(worker, is_dead=True):
                    pass
                if worker.has_loaded:
                    text = f"The worker of {self._plan.name} on {worker.device} (pid {pid}) {ending}."
                else:
                    text = f"the worker {ending}."
                sentences = text, explain_death(process.stderr())
                self._end(worker, " ".join(filter(None, sentences)) + process.quote(), ending)

    def _unforked(self, version: Version, device: str) -> list[Worker]:
        return [each for each in version.pools[device].workers if each.process and not each.process.pid]

    def _replace_template(self, template: Template, version: Version, device: str, code: int) -> None:
        may_go_on, now = template.note_exit(code), time.monotonic()
        for worker in self._unforked(version, device):
            if may_go_on:
                self._scheduler.discard(worker, now)
            else:
                self.kill(worker)
        self._scheduler.importing(version, device, False, now)
        if may_go_on and not version.source.is_closed and not self._scheduler.versions.is_stopped:
            try:
                template.start()
            except OSError:  # The next worker meets the same error, and reports it.
                return

    def _end(self, worker: Worker, text: str, ending: str) -> None:
        process, started = worker.process, set[Request]()
        if process is not None:
            process.kill()  # Whatever it has started.
            started = _recall_all(worker)
            self._loop.watch(process.store_socket.fileno(), None)
            worker.pool.version.source.store.detach(worker)
            process.close()
        problem = Problem("WorkerDied" if worker.has_loaded else "Unavailable", text, worker.device)
        self._scheduler.exited(worker, problem, ending, started, time.monotonic())

    def forget(self, worker: Worker) -> None:
        if (process := worker.process) is not None:
            process.assignments.free_the_lost()
            worker.process = None

    def _serve_weights(self, worker: Worker) -> None:
        version, stream = worker.pool.version, worker.process.store_socket
        if not version.source.store.serve(stream):
            self._loop.watch(stream.fileno(), None)
        self.count_weights(version, worker.device)

    def _relay(self, output: Output) -> None:
        owner = self._clients.owner
        self._clients.tell(owner, protocol.Note(pickle.dumps(output)))
        if len(owner.channel.unsent) > _MOST_UNSENT:
            for process in filter(None, (each.process for each in self._scheduler.versions.workers())):
                process.read_pipes(False)
                self._clients.hold_back(owner, partial(process.read_pipes, True))

    def _listen(self, worker: Worker, *, is_dead: bool = False) -> bool:
        """Returns whether there was a message."""
        process = worker.process
        try:
            received = process.channel.receive()
        except EOFError:
            process.channel.close()
            if process.pid and not is_dead:  # One that was never forked ends with its template.
                self._scheduler.hung_up(worker, _recall_all(worker), time.monotonic())
            return False
        if received is None:
            return False
        message, files = received
        if files:
            process.arena = process.arena or files
        if type(message) is protocol.Replies:
            self._take_replies(worker, message)
        else:
            self._hear(worker, message)
        return True

    def _take_replies(self, worker: Worker, message: protocol.Replies) -> None:
        process, replies, assignments = worker.process, self._replies, worker.process.assignments
        diverted: set[Request] = set()
        gave_way: set[Request] = set()
        for reply in message.replies:
            request = assignments.find(reply.ticket)
            if type(reply.parcel) is Block and not (request and process.arena):
                process.channel.tell(protocol.Release(reply.parcel))
                error = too_many_files(f"The supervisor of {self._plan.name}, for a large result,")
                packed = protocol.PackedError(pickle.dumps(error), "Unavailable", str(error), "")
                reply = protocol.Reply(reply.ticket, error=packed)
            if request is not None:
                replies[request] = reply
                if reply.may_divert:
                    diverted.add(request)
                elif reply.gave_way:
                    gave_way.add(request)
        requests, self._batch = list(replies), message.batch
        if message.batch:
            self._page.observe(status.BATCH_SIZES, message.batch)
        self._scheduler.replied(
            worker,
            requests,
            time.monotonic(),
            diverted=diverted,
            gave_way=gave_way,
            kept=message.kept,
            is_too_large=message.is_too_large,
        )
        for request in gave_way:
            if request.id in request.client.requests:  # It is to run again, perhaps in this very worker.
                assignments.free(request)
        self._act()
        while replies:  # Nobody was waiting for these.
            if type(block := replies.popitem()[1].parcel) is Block:
                process.channel.tell(protocol.Release(block))
        for request in requests:
            if request.worker is not worker:
                assignments.free(request)

    def _hear(self, worker: Worker, message: Any) -> None:
        now, scheduler, process = time.monotonic(), self._scheduler, worker.process
        version = worker.pool.version
        match message:
            case protocol.Note():
                self._reporter.count(message.event)
                request = process.assignments.find(message.ticket)
                self._pass_on(process, request, message)
            case protocol.Yielded(ticket, parcel):
                request = process.assignments.find(ticket)
                if request is not None and request.is_heard:
                    peer, files = request.client.peer, []
                    scheduler.yielded(worker, request, now)
                    if isinstance(parcel, Block):
                        self._clients.lend(peer, parcel, process.channel)
                        files = process.arena
                    self._clients.tell(peer, protocol.Item(request.id, worker.device, parcel), files)
                elif isinstance(parcel, Block):
                    process.channel.tell(protocol.Release(parcel))
            case protocol.OnCard(card):
                self.neighbours.note_card(worker.device, card)
            case protocol.Ready(footprint, limit, imports, methods, yields):
                if version.source.yields is None or not worker.pool.is_fallback:
                    version.source.yields = yields
                process.drain_pipes()
                self.template(version, worker.device).learn(imports)
                scheduler.loaded(worker, footprint, limit, methods, now)
            case protocol.Mismatch(variable):
                self.template(version, worker.device).unlearn(variable)
                scheduler.discard(worker, now)
            case protocol.Parked():
                scheduler.parked(worker, now)
            case protocol.Left(size):
                scheduler.left(worker, size, now)
            case protocol.Returned():
                scheduler.returned(worker, now)
            case protocol.GaveWay():
                scheduler.gave_way(worker, now)
            case protocol.StepAside():
                scheduler.stepped_aside(worker, now)
            case protocol.LoadFailed(error, lacked_room, may_pass):
                problem = Problem("Unavailable", error.summary, worker.device, error)
                scheduler.load_failed(worker, problem, now, lacked_room=lacked_room, may_pass=may_pass)
            case protocol.Faulted(verdict, hint, error):
                started = _recall_all(worker)
                subject = "A request to" if started else "A thread in a worker of"
                text = f"{subject} {self._plan.name} killed the context of {worker.device} ({verdict})."
                text = " ".join(filter(None, [text, hint])) + process.quote()
                scheduler.faulted(
                    worker, Problem("ContextLost", text, worker.device, error), verdict, started, now
                )

    def _pass_on(self, process: WorkerProcess, request: Request | None, note: protocol.Note) -> None:
        peer = self._clients.owner
        if request is not None and not request.client.peer.is_stalled(time.monotonic()):
            peer, note.id = request.client.peer, request.id
        self._clients.tell(peer, note)
        if len(peer.channel.unsent) > _MOST_UNSENT:
            process.channel.read(False)
            self._clients.hold_back(peer, partial(process.channel.read, True))


def _is_parked(pool: Pool) -> bool:
    return pool.keeps_contexts and bool(pool.on_device)


def _recall_all(worker: Worker) -> set[Request]:
    return worker.process.assignments.recall(list(worker.requests))  # type: ignore[no-any-return]
