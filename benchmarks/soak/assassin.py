"""Kills a service's processes from outside, and tells which errors that explains."""

import contextlib
import os
import re

import psutil

import oakum
from benchmarks.soak.audit import Spell
from benchmarks.soak.lanes import wait_until


class Assassin:
    """It waits for the service to be whole after each blow, since loads that keep failing rightly fail it."""

    def __init__(self, stage, name, service, restart):
        self._audit, self._patience = stage.audit, stage.patience
        self._name, self._service, self._restart = name, service, restart
        self._killed = set()
        self._leaderless = Spell()

    def scenes(self):
        return [self.active, self.standby, self.loading, self.template, self.supervisor, self.restart]

    def excuse(self):
        """Killing a worker explains one ``WorkerDied``, which must name its pid."""
        lost_its_supervisor = self._leaderless.since_now()

        def explain(error):
            if type(error) is not oakum.WorkerDied:
                return None
            if "The supervisor of" in str(error) and lost_its_supervisor():
                return "its supervisor was killed"
            found = re.search(r"\(pid (\d+)\) was killed by SIGKILL", str(error))
            if found and int(found[1]) in self._killed:
                self._killed.remove(int(found[1]))
                return "its worker was killed"
            return None

        return explain

    def forget(self):
        self._killed.clear()

    def active(self, chance):
        self._kill("active", lambda: chance.choice(self._workers("active")))

    def standby(self, chance):
        self._kill("standby", lambda: chance.choice(self._workers("standby")))

    def loading(self, chance):
        def successor():
            supervisor = self._supervisor()
            known = set(supervisor.children())
            self._strike(self._workers("standby")[0])
            return (wait_until(lambda: list(set(supervisor.children()) - known), 5) or [])[0]

        self._kill("loading", successor)

    def template(self, chance):
        # It leads a session. A worker that has just been forked has its name, but does not.
        def leader():
            return [each for each in self._supervisor().children() if os.getsid(each.pid) == each.pid][0]  # noqa: RUF015

        self._kill("template", leader)

    def supervisor(self, chance):
        with self._leaderless.cast():
            self._kill("supervisor", self._supervisor)

    def restart(self, chance):
        before = {worker.pid for worker in self._service.health().workers}
        self._restart()
        self._audit.require(
            wait_until(lambda: before.isdisjoint(self._pids()), self._patience),
            f"A restart of {self._name} kept some of {before}.",
        )
        self._service.wait_ready(self._patience)
        self._audit.fault(f"{self._name}.restart")

    def _kill(self, role, find):
        def attempt():
            self._service.wait_ready(self._patience)
            with contextlib.suppress(IndexError, psutil.NoSuchProcess, ProcessLookupError):  # It died first.
                return self._strike(find())

        victim = wait_until(attempt, self._patience)
        self._audit.require(victim, f"{self._name} had no {role} process to kill.")
        self._audit.fault(f"{self._name}.kill_{role}")
        self._audit.require(
            wait_until(lambda: not (victim and victim.is_running()), self._patience),
            f"Nothing reaped the {role} process of {self._name}.",
        )
        self._service.wait_ready(self._patience)

    def _strike(self, victim):
        if psutil.Process() not in victim.parents():  # It has gone, and its pid may be a stranger's by now.
            raise psutil.NoSuchProcess(victim.pid)
        self._killed.add(victim.pid)
        victim.kill()
        return victim

    def _pids(self, role=None):
        return [worker.pid for worker in self._service.health().workers if role in (None, worker.role)]

    def _workers(self, role=None):
        return [psutil.Process(pid) for pid in self._pids(role)]

    def _supervisor(self):
        parent = self._workers()[0].parent()
        if parent is None or parent.name() != "oakum-super":
            raise ProcessLookupError
        return parent
