"""Keeps a template running, with every module imported that is safe to fork with."""

import signal
import subprocess
import sys
import time

from oakum.service import processes
from oakum.service.messages import Fork, Import, Importing, Plan, Spoiled
from oakum.service.supervisor.callers import Callers
from oakum.service.supervisor.member import Member
from oakum.service.wire import Wire, close_all, pair


class Nursery:
    def __init__(self, plan: Plan, recipe: int, callers: Callers) -> None:
        self._plan, self._recipe, self._callers = plan, recipe, callers
        self._modules = dict.fromkeys(plan.preload)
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
                    "oakum.service.template", [far.fileno(), self._recipe], sys.path
                )
            self.wire = Wire(near)
            self._import(list(self._modules))
        return self.wire

    def fork(self, member: Member, is_fallback: bool) -> None:
        self.start().post(Fork(member.device, is_fallback), member.far_ends)
        close_all(member.far_ends)

    def learn(self, modules: list[str]) -> None:
        new = [name for name in modules if name not in self._modules]
        if new and self._plan.learns_preload:
            self._modules.update(dict.fromkeys(new))
            self._import(new)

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

    def _import(self, modules: list[str]) -> None:
        if self.wire is not None:
            self.wire.post(Import(list(filter(self._is_safe, modules))))
            self._imports_due += 1

    def _is_safe(self, module: str) -> bool:
        package, dot, _ = module.partition(".")
        return package not in self._unsafe and not (dot and f"{package}.*" in self._unsafe)
