"""The supervisor and the workers of ``inline``: the real ones, on threads in place of processes."""

import contextlib
import contextvars
import os
import pickle
import pkgutil
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from oakum.core.events import Event, on_event
from oakum.devices.device import device, use
from oakum.service import board, errors, processes, protocol
from oakum.service.client.connection import Connection
from oakum.service.client.origin import Owner
from oakum.service.client.service import Loader
from oakum.service.scheduling.state import Progress, Worker
from oakum.service.scheduling.versions import Version
from oakum.service.settings import Recipe, Settings, name_of, read_loader
from oakum.service.supervisor.process import WorkerProcess
from oakum.service.supervisor.supervisor import Supervisor
from oakum.service.supervisor.templates import Source
from oakum.service.supervisor.workers import Workers
from oakum.service.transport.channel import Channel, File, Socket, pair
from oakum.service.worker.forwarding import Forwarder
from oakum.service.worker.handlers import Handlers
from oakum.service.worker.memory import DeviceMemory
from oakum.service.worker.running import Runner
from oakum.service.worker.threads import make_server
from oakum.service.worker.warmup import warm_up

# It stands in the settings for the first `load`, which is not pickled, so that it may refer to a mock.
_FIRST = "oakum.testing:inline"


class InlineOwner(Owner):
    def __init__(self, load: Loader, read: Callable[[Loader], Settings]) -> None:
        self._load, settings = read_loader("load", load), read(_FIRST)
        plan = settings.plan
        plan.name, plan.standby, plan.load_timeout, plan.is_limited = name_of(self._load), 0, None, False
        super().__init__(settings, None)

    def connect(self) -> Connection:
        near, far = pair()
        sockets = Socket(far.detach()), Socket(os.dup(self._far_forks.fd)), None
        source, make_workers = (
            Source(self.version[0][0], self.version[0][1], ()),
            partial(_Workers, self._load),
        )
        page = File(os.dup(self._page_file.fd))
        supervisor = Supervisor(self.plan, source, page, *sockets, make_workers)

        def run() -> None:
            try:
                supervisor.run(lambda: True)
            finally:
                supervisor.hang_up()
                os.close(page.detach())

        threading.Thread(target=run, name="oakum-service", daemon=True).start()
        return Connection(near, self.plan, self.page)


class _Thread(WorkerProcess):
    """It cannot be killed, so it has no deadlines. One that is given up ends with its request."""

    def progress(self, now: float) -> Progress:
        return Progress(
            {each: (float("inf"), paused) for each, (_, paused) in self.assignments.progress().items()}
        )

    def kill(self) -> bool:
        self.board[board.UNWANTED] = 1
        return False


class _Workers(Workers):
    process_kind = _Thread

    def __init__(self, load: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first_load = load

    def template(self, version: Version, device: str) -> Any:
        return _Template(self._first_load, self._plan.name, processes.read_sealed(version.source.files[0]))

    def kill(self, worker: Worker) -> None:
        if worker in worker.pool.workers:
            self._end(worker, f"The worker of {self._plan.name} on {worker.device} has exited.", "exited")


class _Template:
    def __init__(self, first_load: Any, name: str, recipe: Recipe) -> None:
        self._first_load, self._name, self._recipe = first_load, name, recipe

    def start(self) -> None:
        pass

    def learn(self, imports: protocol.Imports) -> None:
        pass

    def fork(self, order: protocol.Fork, files: list[File]) -> None:
        board.view(files[2])[board.PID] = os.getpid()
        threading.Thread(target=self._work, args=[order, files], name="oakum-service", daemon=True).start()

    def _work(self, order: protocol.Fork, files: list[File]) -> None:
        channel, cells = Channel(Socket(files[0].detach()), protocol.to_worker), board.view(files[2])
        forwarder, memory = Forwarder(channel), DeviceMemory(device(order.device), cells)
        is_mine = contextvars.ContextVar("is_mine", default=False)
        is_mine.set(True)

        def count(event: Event) -> None:  # The caller has had the event itself.
            if is_mine.get():
                forwarder.tell(protocol.Note(pickle.dumps(None), event.kind))

        with channel.socket, contextlib.ExitStack() as stack, contextlib.suppress(SystemExit):
            stack.callback(on_event(count))
            try:
                use(memory.device)
                handlers = self._load(memory)
            except Exception as error:
                forwarder.tell(protocol.LoadFailed(errors.pack(error), False, False))
                return
            runner = Runner(cells, forwarder, memory, handlers, self._recipe.queue_bytes, files[4].fd)
            server = make_server(channel, runner, handlers, self._recipe.concurrency)
            forwarder.tell(handlers.announce(0, None, protocol.Imports([], {})))
            server.run()

    def _load(self, memory: DeviceMemory) -> Handlers:
        recipe = self._recipe
        load = pickle.loads(recipe.load if memory.is_gpu or recipe.cpu_load is None else recipe.cpu_load)
        load = self._first_load if load == _FIRST else load
        model = (pkgutil.resolve_name(load) if isinstance(load, str) else load)(memory.device)
        handlers = Handlers(self._name, model, pickle.loads(recipe.policy))
        if recipe.warmup is not None:
            contextvars.copy_context().run(warm_up, handlers, model, pickle.loads(recipe.warmup))
        return handlers
