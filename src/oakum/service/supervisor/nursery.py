"""Keeps a template running, with every module imported that is safe to fork with."""

import signal
import subprocess
import sys
import time

from oakum.service import processes
from oakum.service.messages import Fork, Importing, Imports, Plan, Spoiled, Step
from oakum.service.supervisor.callers import Callers
from oakum.service.supervisor.member import Member
from oakum.service.wire import Wire, close_all, pair


class Nursery:
    def __init__(self, plan: Plan, files: list[int], environment: dict[str, str], callers: Callers) -> None:
        self._plan, self._files, self._environment, self._callers = plan, files, environment, callers
        self._imports = [Imports([Step({}, [], list(plan.preload))], {})]
        self._learns = plan.learns_preload
        self._is_replaced = False
        self._unsafe: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._package: str | None = None
        self._spoiled: str | None = None
        self._imports_due = 0
        self._has_worked = self._was_given_up = False
        self._killed_during: set[str] = set()
        """The imports in which a template has been killed from outside, since one last got through them."""
        self.wire: Wire | None = None
        self.deadline: float | None = None
        """When the import in progress counts as hung."""

    @property
    def pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    @property
    def is_importing(self) -> bool:
        return self._imports_due > 0

    def start(self) -> Wire:
        if self.wire is None:
            near, far = pair()
            with far:
                self._process = processes.launch(
                    "oakum.service.template", [far.fileno(), *self._files], sys.path, self._environment
                )
            self.wire = Wire(near)
            for each in self._imports:
                self._import(each)
        return self.wire

    def fork(self, member: Member, order: Fork) -> None:
        self.start().post(order, member.far_ends)
        close_all(member.far_ends)

    def learn(self, imports: Imports) -> None:
        known = {name for each in self._imports for step in each.steps for name in step.modules}
        if self._learns and any(name not in known for step in imports.steps for name in step.modules):
            self._imports.append(imports)
            self._import(imports)

    def unlearn(self, device: str, variable: str) -> None:
        if self._learns:
            self._learns, self._is_replaced = False, self._process is not None
            why = f"load sets {variable} differently in each worker"
            self._callers.emit("preload", device, "left_to_workers", module="what load imports", why=why)
            del self._imports[1:]
            self.kill()

    def listen(self) -> None:
        for message, _ in self.wire.receive() if self.wire else ():
            if isinstance(message, Spoiled):
                self._spoiled = message.reason
            elif isinstance(message, Importing):
                self._package, self.deadline = message.package, None
                if message.package is None:
                    self._imports_due -= 1
                    self._has_worked = True
                    if not self._imports_due:
                        self._killed_during.clear()
                elif self._plan.load_timeout is not None:
                    self.deadline = time.monotonic() + self._plan.load_timeout

    def kill(self) -> None:
        self.deadline, self._was_given_up = None, True
        if self._process is not None:
            processes.kill_group(self._process.pid)

    def bury(self, code: int, *, closing: bool) -> bool:
        """Returns whether another template can be expected to do better."""
        assert self._process is not None
        assert self.wire is not None
        self.listen()
        is_from_outside = code == -signal.SIGKILL and not self._was_given_up
        self.kill()
        self.wire.close()
        self._process.returncode = code
        package, why, has_worked = self._package, self._spoiled, self._has_worked
        self._process = self.wire = self._package = self._spoiled = None
        self._imports_due, self._has_worked, self._was_given_up = 0, False, False
        if closing:
            return False
        if self._is_replaced:
            self._is_replaced = False
            self.start()
            return True
        ending = processes.describe_exit(code)
        # One kill may be chance, and blaming the import would slow every later worker's start for good.
        if package is None or (is_from_outside and package not in self._killed_during):
            self._callers.emit("restart", None, "template_died", ending=ending)
            self._killed_during.update(filter(None, [package]))
        else:
            self._unsafe.add(package)
            why = f"its import {why}" if why else f"the template {ending} while importing it"
            self._callers.emit("preload", None, "left_to_workers", module=package, why=why)
        if package is None and not has_worked:
            return False
        self.start()
        return True

    def _import(self, imports: Imports) -> None:
        if self.wire is not None:
            steps = [
                step._replace(modules=list(filter(self._is_safe, step.modules))) for step in imports.steps
            ]
            self.wire.post(imports._replace(steps=steps))
            self._imports_due += 1

    def _is_safe(self, module: str) -> bool:
        package, dot, _ = module.partition(".")
        return package not in self._unsafe and not (dot and f"{package}.*" in self._unsafe)
