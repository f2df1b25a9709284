"""The supervisor's loop, and what it does for each of the scheduler's actions."""

import contextlib
import os
import select
import time
from collections.abc import Callable
from typing import Any

from oakum.devices import machine
from oakum.service import code, ledgers, protocol, status
from oakum.service.protocol import CPU, Plan, Problem
from oakum.service.scheduling import actions
from oakum.service.scheduling.scheduler import Scheduler
from oakum.service.scheduling.state import Request, State, Worker, id_of
from oakum.service.supervisor.access import Access
from oakum.service.supervisor.clients import Clients, Peer
from oakum.service.supervisor.loop import Loop
from oakum.service.supervisor.reporting import Reporter
from oakum.service.supervisor.templates import Source
from oakum.service.supervisor.workers import Workers
from oakum.service.transport.blocks import too_many_files
from oakum.service.transport.channel import File, Socket

# How long an exit waits for processes that cannot be killed, and for clients to read their answers.
_LONGEST_EXIT = 30.0
_LAST_WORDS_SECONDS = 2.0
_FLOW = (actions.Send, actions.Pass)


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        source: Source,
        page: File,
        channel: Socket,
        forks: Socket,
        listener: Socket | None,
        make_workers: Callable[..., Workers],
    ) -> None:
        self._plan, self.loop = plan, Loop()
        # Asking the driver takes a while, which is why the owner leaves it to this process.
        needs_cards = (
            not isinstance(plan.devices, tuple) or listener is not None or ledgers.of_innermost_run()
        )
        found = machine.describe().cards if needs_cards else ()
        cards = {f"cuda:{index}": (card.uuid, card.total) for index, card in enumerate(found)}
        gpus = tuple(cards) if plan.devices == "all" else tuple(cards)[:1]
        devices = plan.devices if isinstance(plan.devices, tuple) else gpus or (CPU,)

        self._page = status.Page(page)
        # Serials are the ids that users see, so they differ from one supervisor to the next.
        first_serial = int.from_bytes(os.urandom(8)) >> 2
        self._scheduler = Scheduler(plan, devices, source, self._page.summary().version, first_serial)
        self._reporter = Reporter(self._page, self._scheduler, devices, cards if listener else None)
        self._clients = clients = Clients(self.loop, self._scheduler, plan, self._page, page, self._obey)
        clients.owner = clients.admit(channel)
        self.workers = make_workers(self.loop, self._scheduler, plan, clients, self._reporter, self.act)
        self._access = Access(
            self.loop, forks, listener, page, lambda: len(clients.all), clients.admit, clients.log
        )
        self._published = -1
        self._stopped_at: float | None = None

        if plan.rules.fallback:
            with contextlib.suppress(OSError):
                self.workers.template(self._scheduler.versions.current, CPU).start()

    def run(self, has_owner: Callable[[], bool]) -> None:
        scheduler, run_once, act, beat_at = self._scheduler, self.loop.run_once, self.act, 0.0
        while not (scheduler.is_closing and self._is_finished()):
            now = time.monotonic()
            if now >= beat_at:
                beat_at = now + status.BEAT_SECONDS
                self._beat(now, has_owner())
                self._tick(now)
            elif now >= (due := scheduler.due):
                self._tick(now)
            else:
                run_once(min(due, beat_at) - now, act)
                continue
            run_once(0, act)
        self._finish()

    def _beat(self, now: float, has_owner: bool) -> None:
        self._page.cells[status.BEAT] = now
        if not has_owner:
            self._close(at_once=True)
        self._access.tick(now)
        self._clients.tick(now)
        self.workers.check_templates(now)
        self._reporter.forget_memory()
        self.workers.neighbours.publish()

    def _tick(self, now: float) -> None:
        self.act()
        watched = (
            each
            for each in self._scheduler.versions.workers()
            if each.requests or each.state is State.loading
        )
        self._scheduler.tick(now, {worker: worker.process.progress(now) for worker in watched})
        self.act()

    def _obey(self, peer: Peer, order: Any, files: list[File] | None) -> None:
        if isinstance(order, protocol.Reload):
            self._page.cells[peer.cell] = order.id
            self._reload(peer, order, files)
        elif peer is self._clients.owner:
            self._close(
                at_once=order is None or order.at_once, is_bounded=order is not None and order.is_bounded
            )

    def _reload(self, peer: Peer, order: protocol.Reload, files: list[File] | None) -> None:
        current = self._scheduler.versions.current.source
        if files is None:
            self._resolve(peer, order.id, Problem("Unavailable", str(too_many_files("A reload"))))
            return
        archive = files[0] if files else File(code.create(with_imported=False))
        recipe, preload = (
            (files[1], order.preload or ()) if len(files) > 1 else (current.files[0], current.preload)
        )
        source = Source(recipe, archive, preload)
        self._scheduler.reload(peer.client, order.id, source, time.monotonic())

    def _close(self, *, at_once: bool, is_bounded: bool = False) -> None:
        if not self._scheduler.is_closing:
            self._access.close()
            for peer in self._clients.all:
                self._clients.tell(peer, protocol.Draining())
        self._scheduler.close(time.monotonic(), at_once=at_once, is_bounded=is_bounded)

    def _is_finished(self) -> bool:
        if not self._scheduler.versions.is_stopped:
            return False
        self._stopped_at = self._stopped_at or time.monotonic()
        is_empty = self._scheduler.is_finished and not self.workers.has_templates
        return is_empty or time.monotonic() > self._stopped_at + _LONGEST_EXIT

    def _finish(self) -> None:
        """Hands over the last answers and output."""
        self.workers.neighbours.close()
        began = time.monotonic()
        for peer in self._clients.all:
            deadline = began + (_LONGEST_EXIT if peer is self._clients.owner else _LAST_WORDS_SECONDS)
            while peer.channel.flush() and time.monotonic() < deadline:
                self._page.cells[status.BEAT] = time.monotonic()
                peer.channel.wait(select.POLLOUT, status.BEAT_SECONDS)

    def hang_up(self) -> None:
        """For one that does not end with its process."""
        self._access.close()
        for peer in self._clients.all:
            peer.channel.close()
        self.loop.close()

    # Actions

    def act(self) -> None:
        scheduler, cells = self._scheduler, self._page.cells
        due, dispatcher = scheduler.actions, scheduler.dispatcher
        while due or scheduler.changes != self._published:
            batch = due.copy()
            due.clear()
            cells[status.QUEUED], cells[status.QUEUED_BYTES] = dispatcher.queue.length, dispatcher.queue.bytes
            cells[status.RUNNING] = dispatcher.placement.requests
            has_changed = scheduler.changes != self._published
            # The page changes first, so that whoever hears of a fault sees which worker has taken over.
            for action in batch:
                if type(action) not in _FLOW:
                    self._note(action)
            if has_changed:
                self._published = scheduler.changes
                self._reporter.publish()
            self._carry_out_all(batch)
            if has_changed:
                self.workers.neighbours.publish()
                for worker in scheduler.versions.workers():
                    if worker.process is not None:
                        worker.process.assignments.free_the_lost()
            self._clients.finish_announcing()

    def _carry_out_all(self, batch: list[actions.Action]) -> None:
        """Requests that go to one worker in a row travel in one message."""
        sends: dict[Worker, list[Request]] = {}
        for action in batch:
            if type(action) is actions.Send:
                sends.setdefault(action.worker, []).append(action.request)
                continue
            if sends:
                _send(sends)
            if type(action) is actions.Pass:
                self.workers.pass_replies(action.worker, action.requests)
            else:
                self._carry_out(action)
        if sends:
            _send(sends)

    def _note(self, action: actions.Action) -> None:
        match action:
            case actions.Fault(kind, problem):
                self._reporter.note_fault(kind, problem)
            case actions.Emit(kind, device, reason, details):
                self._reporter.note_event(kind, device, reason, details)
            case actions.Vacate(version, device):  # Before the page says that it is asleep.
                self.workers.end_prefork(version, device)
                version.source.store.vacate(device)
                self.workers.count_weights(version, device)
            case actions.Notify(worker, notice) if worker.process is not None:
                worker.process.notify(notice)

    def _carry_out(self, action: actions.Action) -> None:
        workers, clients = self.workers, self._clients
        match action:
            case actions.Recall(worker, requests):
                workers.recall(worker, requests)
            case actions.Fail():
                clients.fail(action)
            case actions.Drop(request):
                clients.tell(request.client.peer, protocol.Answer(request.id, None, None))
            case actions.CloseStream(worker, request):
                worker.process.assignments.give_credit(request, 0)
            case actions.Resolve(client, id, problem, is_refused):
                self._resolve(client.peer, id, problem, is_refused=is_refused)
            case actions.Start(worker):
                workers.start(worker)
            case actions.Stop(worker, parks):
                worker.process.channel.tell(protocol.Exit(parks))
            case actions.Park(worker, copies, reason):
                worker.process.channel.tell(protocol.Park(copies, reason))
            case actions.Leave(worker, reason):
                worker.process.channel.tell(protocol.Leave(reason))
            case actions.Return(worker, others):
                worker.process.channel.tell(protocol.Return(others))
            case actions.Kill(worker):
                workers.kill(worker)
            case actions.Promote(version):
                clients.tell(clients.owner, protocol.Promoted(version.source.preload), version.source.files)
            case actions.Retire(version):
                version.source.close()
            case actions.Emit():
                self._emit(action)
            case actions.Forget(worker):
                workers.forget(worker)

    def _resolve(self, peer: Peer, id: int, problem: Problem | None, *, is_refused: bool = False) -> None:
        answer = (
            protocol.Answer(id, None, None)
            if problem is None
            else protocol.Failed(id, None, problem, is_refused)
        )
        self._clients.tell(peer, answer)

    def _emit(self, action: actions.Emit) -> None:
        name, details, request = self._plan.name, action.details, action.request
        if action.worker is not None:
            details = {"pid": action.worker.process.pid, **details}
        if request is not None and request.method:
            name = f"{name}.{request.method}"
        note = self._clients.note_event(
            action.kind,
            action.device,
            name,
            action.reason,
            details,
            id_of(request) if request else action.request_id,
        )
        if request is not None:
            note.id = request.id
            self._clients.tell(request.client.peer, note)
        else:
            self._clients.announce(note)


def _send(sends: dict[Worker, list[Request]]) -> None:
    for worker, requests in sends.items():
        if worker.process is not None:
            worker.process.assignments.send(requests)
    sends.clear()
