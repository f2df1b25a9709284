"""Starts workers, and tells the scheduler what they say and how they end."""

import os
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from oakum.frameworks import forking
from oakum.service import ledgers, processes, protocol, status
from oakum.service.logs import Output
from oakum.service.protocol import Block, Plan, Problem
from oakum.service.scheduling.actions import Emit
from oakum.service.scheduling.scheduler import NOT_AGAIN, Scheduler
from oakum.service.scheduling.state import Notice, Request, Worker
from oakum.service.scheduling.versions import Version
from oakum.service.supervisor.clients import Clients, Peer
from oakum.service.supervisor.loop import Loop
from oakum.service.supervisor.process import WorkerProcess
from oakum.service.supervisor.reporting import Reporter
from oakum.service.supervisor.templates import Template
from oakum.service.transport.blocks import too_many_files
from oakum.service.transport.channel import File
from oakum.service.weights.hints import explain_death

# With more packets than this unsent to a client, workers that have more for it must wait. Nothing is lost.
_MOST_UNSENT = 128


class Workers:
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
        self._templates: dict[Template, tuple[Version, str]] = {}
        self._free_rows = list(reversed(range(status.MOST_WORKERS)))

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
            process = WorkerProcess(
                self._loop, worker, self._free_rows[-1], partial(self._listen, worker), self._relay
            )
            worker.process = process
            process.notify(worker.notice or Notice(0, False, True, False))
            self._page.cells[status.WORKER_ROWS] = max(
                self._page.cells[status.WORKER_ROWS], self._free_rows.pop() + 1
            )
            pool.version.source.store.attach(worker, worker.device, process.store_socket)
            self._loop.watch(process.store_socket.fileno(), partial(self._serve_weights, worker))
            files, process.far_ends = process.far_ends, []
            order = protocol.Fork(worker.device, pool.is_fallback, self._devices > 1)
            self.template(pool.version, worker.device).fork(order, files)
        except OSError as error:
            self._end(worker, f"no worker could be started ({error}). See `ulimit -a`.", "")

    def send(self, worker: Worker, request: Request) -> None:
        process, (parcel, arena) = worker.process, request.payload
        self._page.set_running(
            process.row, request.client.peer.number, request.id, request.sent_at, request.arrived
        )
        order = protocol.Run(request.serial, request.method, request.timeout, request.is_stream, parcel)
        process.channel.tell(order, () if arena is None else (arena,))

    def pass_reply(self, worker: Worker, request: Request) -> None:
        process, clients, peer = worker.process, self._clients, request.client.peer
        (reply, files), process.reply = process.reply, None
        if reply.error is not None:
            clients.count(request, worker.device, reply.error.kind)
            clients.tell(peer, protocol.Raised(request.id, worker.device, reply.error))
        else:
            clients.count(request, worker.device, None)
            if type(reply.parcel) is Block:
                clients.lend(peer, reply.parcel, process.channel)
            clients.tell(peer, protocol.Answer(request.id, worker.device, reply.parcel), files or ())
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

    def note_exit(self, pid: int, code: int) -> None:
        for template, (version, device) in list(self._templates.items()):
            if template.pid == pid:
                self._replace_template(template, version, device, code)
        for worker in self._scheduler.versions.workers():
            if worker.process is not None and worker.process.pid == pid:
                process, ending = worker.process, processes.describe_exit(code)
                while process.channel.is_open and self._listen(worker, is_dead=True):
                    pass
                if worker.has_loaded:
                    text = f"The worker of {self._plan.name} on {worker.device} (pid {pid}) {ending}."
                else:
                    text = f"the worker {ending}."
                sentences = text, explain_death(process.stderr()), NOT_AGAIN if process.has_started else None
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
        process, has_started = worker.process, False
        if process is not None:
            process.kill()  # Whatever it has started.
            has_started = process.has_started
            self._loop.watch(process.store_socket.fileno(), None)
            worker.pool.version.source.store.detach(worker)
            process.close()
        problem = Problem("WorkerDied" if worker.has_loaded else "Unavailable", text, worker.device)
        self._scheduler.exited(worker, problem, ending, time.monotonic(), has_started=has_started)

    def forget(self, worker: Worker) -> None:
        if (process := worker.process) is not None:
            self._page.clear_running(process.row)
            self._free_rows.append(process.row)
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
                self._scheduler.hung_up(worker, time.monotonic(), has_started=process.has_started)
            return False
        if received is None:
            return False
        message, files = received
        if files:
            files = process.arena = process.arena or files
        if type(message) is not protocol.Reply:
            self._hear(worker, message, files)
            return True
        if files is None and isinstance(message.parcel, Block):
            message = self._refuse_block(process, message.parcel, message.kept)
        process.reply = message, files
        self._scheduler.replied(worker, time.monotonic(), diverts=message.may_divert, kept=message.kept)
        self._act()
        if process.reply is not None and type(message.parcel) is Block:  # Nobody was waiting for it.
            process.channel.tell(protocol.Release(message.parcel))
        process.reply = None
        if worker.request is None:
            self._page.clear_running(process.row)
        return True

    def _refuse_block(self, process: WorkerProcess, block: Block, kept: int) -> protocol.Reply:
        process.channel.tell(protocol.Release(block))
        error = too_many_files(f"The supervisor of {self._plan.name}, for a large result,")
        return protocol.Reply(
            error=protocol.PackedError(pickle.dumps(error), "Unavailable", str(error), ""), kept=kept
        )

    def _hear(self, worker: Worker, message: Any, files: list[File] | None) -> None:
        now, scheduler, process, request = time.monotonic(), self._scheduler, worker.process, worker.request
        version = worker.pool.version
        match message:
            case protocol.Note():
                self._reporter.count(message.event)
                peer = request.client.peer if request and message.is_the_requests else self._clients.owner
                self._pass_on(process, peer, message)
            case protocol.Yielded(parcel) if request is not None and request.is_heard:
                if isinstance(parcel, Block):
                    self._clients.lend(request.client.peer, parcel, process.channel)
                self._clients.tell(
                    request.client.peer, protocol.Item(request.id, worker.device, parcel), files or ()
                )
            case protocol.Yielded(Block() as block):
                process.channel.tell(protocol.Release(block))
            case protocol.Ready(footprint, limit, imports, methods):
                process.drain_pipes()
                self.template(version, worker.device).learn(imports)
                scheduler.loaded(worker, footprint, limit, methods, now)
            case protocol.Mismatch(variable):
                self.template(version, worker.device).unlearn(variable)
                scheduler.discard(worker, now)
            case protocol.LoadFailed(error, lacked_room, may_pass):
                problem = Problem("Unavailable", error.summary, worker.device, error)
                scheduler.load_failed(worker, problem, now, lacked_room=lacked_room, may_pass=may_pass)
            case protocol.Faulted(verdict, hint, error):
                subject = "A request to" if process.has_started else "A thread in a worker of"
                text = f"{subject} {self._plan.name} killed the context of {worker.device} ({verdict})."
                text = " ".join(filter(None, [text, hint, NOT_AGAIN if process.has_started else None]))
                problem = Problem("ContextLost", text + process.quote(), worker.device, error)
                scheduler.faulted(worker, problem, verdict, now, has_started=process.has_started)

    def _pass_on(self, process: WorkerProcess, peer: Peer, note: protocol.Note) -> None:
        if peer.is_stalled(time.monotonic()):
            peer = self._clients.owner
        self._clients.tell(peer, note)
        if len(peer.channel.unsent) > _MOST_UNSENT:
            process.channel.read(False)
            self._clients.hold_back(peer, partial(process.channel.read, True))
