"""What each version starts its workers from: a recipe, its code, a template for each device, and weights."""

import contextlib
import math
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping

from oakum.service import processes, protocol
from oakum.service.protocol import Fork, Imports, Plan, Step
from oakum.service.supervisor.loop import Loop, WatchedChannel
from oakum.service.supervisor.prefork import Prefork
from oakum.service.transport.channel import File, pair
from oakum.service.weights.store import Store

# A template that has work to do, and uses no processor time for so long, is stuck.
_STUCK_SECONDS = 3.0

Emit = Callable[[str, str, dict[str, object]], None]


class Source:
    def __init__(self, recipe: File, code: File, preload: tuple[str, ...]) -> None:
        self.files, self.preload = [recipe, code], preload
        self.store, self.is_closed = Store(), False
        self.templates: dict[str, Template] = {}
        self.yields: dict[str, bool] | None = None

    def close(self) -> None:
        for template in self.templates.values():
            template.close()
        # Now, since its version is part of a cycle and may be collected much later.
        self.files, self.is_closed = [], True
        # Freeing gigabytes takes seconds, and the next version is serving meanwhile.
        threading.Thread(target=self.store.close, daemon=True).start()


class Template:
    """Keeps a template process running, with every module imported that is safe to fork with."""

    def __init__(
        self,
        loop: Loop,
        source: Source,
        plan: Plan,
        environment: Mapping[str, str],
        emit: Emit,
        on_change: Callable[[], None],
    ) -> None:
        """``on_change`` is called when ``is_importing`` may have changed."""
        self._loop, self._source, self._plan, self._environment = loop, source, plan, environment
        self._emit, self._on_change = emit, on_change
        self._imports = [Imports([Step({}, [], list(source.preload))], {})]
        self._learns = plan.learns_preload
        self._unsafe: set[str] = set()
        self._killed_during: set[str] = set()
        """The imports in which a template has been killed from outside, since one last got through them."""
        self._is_closed = False
        self._process: subprocess.Popen[bytes] | None = None
        self._prefork: Prefork | None = None
        self._dropped: list[Prefork] = []
        """Those that have been killed, and may not have exited."""
        self._reset()

    def _reset(self) -> None:
        self._channel: WatchedChannel | None = None
        self._package: str | None = None
        self._verdict: str | None = None
        """What was wrong with it, if that is why it ended."""
        self._imports_due = 0
        self._has_worked = self._is_replaced = False
        self._deadline = math.inf
        self._activity: tuple[object, float] = None, 0.0

    @property
    def pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    @property
    def is_importing(self) -> bool:
        return self._imports_due > 0

    def start(self) -> WatchedChannel:
        """Raises ``OSError``."""
        if self._channel is None:
            near, far = pair()
            files = [far, *self._source.files]
            self._process = processes.launch(
                "oakum.service.worker.template", files, sys.path, self._environment
            )
            self._channel = WatchedChannel(self._loop, near, protocol.from_template, self._listen)
            for each in self._imports:
                self._import(each)
        return self._channel

    def fork(self, order: Fork, files: list[File]) -> None:
        if self._prefork and self._prefork.become(order, files):
            self._prefork = None
        else:
            self.drop_prefork()
            self.start().tell(order, files)

    def prefork(self) -> None:
        """One that dies is replaced only after the next worker, so a sick driver is not tried in a loop."""
        if self._prefork is None and self._channel is not None:
            with contextlib.suppress(OSError):  # Workers start without it too.
                self._prefork = Prefork(self._channel)

    def drop_prefork(self, *, waits: bool = False) -> None:
        if self._prefork is not None:
            self._prefork.kill()
            self._dropped, self._prefork = [*self._dropped, self._prefork], None
        while waits and self._dropped:
            self._dropped.pop().await_exit()

    def note_other_exit(self, pid: int) -> None:
        for each in filter(None, [self._prefork, *self._dropped]):
            each.note_exit(pid)
        self._dropped = [each for each in self._dropped if each.pid]

    def learn(self, imports: Imports) -> None:
        known = {name for each in self._imports for step in each.steps for name in step.modules}
        if self._learns and any(name not in known for step in imports.steps for name in step.modules):
            self._imports.append(imports)
            self._import(imports)

    def unlearn(self, variable: str) -> None:
        if self._learns:
            why = f"load sets {variable} differently in each worker"
            self._emit("preload", "left_to_workers", {"module": "what load imports", "why": why})
            self._learns, self._is_replaced = False, self._process is not None
            del self._imports[1:]
            self._kill(None)

    def check(self, now: float, *, is_forking: bool) -> None:
        if self._process is None or not (is_forking or self.is_importing):
            self._activity = None, now
            return
        if (activity := processes.activity(self._process.pid)) is None or activity != self._activity[0]:
            self._activity = activity, now
        if now >= self._activity[1] + _STUCK_SECONDS:
            self._kill("gets stuck")
        elif now >= self._deadline:
            self._kill("takes longer than load_timeout")

    def close(self) -> None:
        self._is_closed = True
        self._kill(None)

    def note_exit(self, code: int) -> bool:
        """Returns whether another template can be expected to do better."""
        assert self._process is not None
        assert self._channel is not None
        while self._channel.is_open and self._listen():
            pass
        self._kill(None)
        self._channel.close()
        self._process.returncode, self._process = code, None
        package, why, has_worked, is_replaced = (
            self._package,
            self._verdict,
            self._has_worked,
            self._is_replaced,
        )
        self._reset()
        if self._is_closed or is_replaced:
            return True
        ending = processes.describe_exit(code)
        # One kill may be chance, and blaming the import would slow every later worker's start for good.
        if package is None or (code == -signal.SIGKILL and not why and package not in self._killed_during):
            self._emit("restart", "template_died", {"ending": "was stuck" if why else ending})
            self._killed_during.update(filter(None, [package]))
        else:
            self._unsafe.add(package)
            why = f"its import {why}" if why else f"the template {ending} while importing it"
            self._emit("preload", "left_to_workers", {"module": package, "why": why})
        return package is not None or has_worked

    def _kill(self, verdict: str | None) -> None:
        self._verdict = self._verdict or verdict
        self.drop_prefork()
        if self._process is not None:
            processes.kill_group(self._process.pid)

    def _listen(self) -> bool:
        assert self._channel is not None
        try:
            received = self._channel.receive()
        except EOFError:
            self._channel.close()
            return False
        match received and received[0]:
            case protocol.Spoiled(reason):
                self._verdict = reason
            case protocol.Importing(None):
                self._package, self._deadline, self._has_worked = None, math.inf, True
                self._imports_due -= 1
                if not self._imports_due:
                    self._killed_during.clear()
                    self._on_change()
            case protocol.Importing(package):
                self._package, self._deadline = (
                    package,
                    time.monotonic() + (self._plan.load_timeout or math.inf),
                )
        return received is not None

    def _import(self, imports: Imports) -> None:
        self.drop_prefork()  # It would lack these modules.
        if self._channel is not None:
            steps = [
                Step(step.variables, step.path, list(filter(self._is_safe, step.modules)))
                for step in imports.steps
            ]
            self._channel.tell(Imports(steps, imports.expected))
            self._imports_due += 1
            self._on_change()

    def _is_safe(self, module: str) -> bool:
        package, dot, _ = module.partition(".")
        return package not in self._unsafe and not (dot and f"{package}.*" in self._unsafe)
