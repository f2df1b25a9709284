"""Kills a service's processes from outside, and tells which errors that explains."""

import contextlib
import os
import re
import time

import psutil

import oakum
from benchmarks.soak.audit import Spell
from benchmarks.soak.lanes import wait_until

# What looking for a victim raises if it has died first.
_GONE = (IndexError, psutil.NoSuchProcess, ProcessLookupError)


class Assassin:
    """It waits for the service to be whole after each blow, since loads that keep failing rightly fail it."""

    def __init__(self, stage, name, service):
        self._audit, self._patience = stage.audit, stage.patience
        self._name, self._service = name, service
        self._killed = set()
        self._leaderless = Spell()
        self._leader = None

    def scenes(self):
        one = [self.active, self.standby, self.loading, self.template, self.supervisor]
        return [*one, self.restart, self.reload, self.volley]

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
            def born():
                return {child for child in self._supervisor().children() if child.name() != "oakum-prefork"}

            known = born()
            self._strike(self._workers("standby")[0])
            return wait_until(lambda: next(iter(born() - known), None), 5)

        self._kill("loading", successor)

    def template(self, chance):
        def leader():  # A worker that has just been forked has the template's name, but leads no session.
            children = self._supervisor().children()
            return next((child for child in children if os.getsid(child.pid) == child.pid), None)

        self._kill("template", leader)

    def supervisor(self, chance):
        with self._leaderless.cast():
            self._kill("supervisor", self._supervisor)

    def restart(self, chance):
        self._replace_workers("restart", self._service.restart)

    def reload(self, chance):
        version = self._service.health().version
        self._replace_workers("reload", self._service.reload)
        health = self._service.health()
        self._audit.require(health.version == version + 1, f"Version {version} was followed by {health}.")

    def volley(self, chance):
        """The second blow lands while the service is recovering from the first."""
        self._service.wait_ready(self._patience)
        self.strike_blindly(chance)
        time.sleep(chance.uniform(0, 0.3))
        self.strike_blindly(chance)
        self._audit.fault(f"{self._name}.volley")
        self._service.wait_ready(self._patience)

    def strike_blindly(self, chance):
        """Any child of the supervisor, whatever it is doing."""
        with contextlib.suppress(*_GONE):
            self._strike(chance.choice(self._supervisor().children()))

    def _replace_workers(self, name, replace):
        before = set(self._pids())
        replace(timeout=self._patience)
        self._audit.require(
            wait_until(lambda: before.isdisjoint(self._pids()), self._patience),
            f"A {name} of {self._name} kept some of {before}.",
        )
        self._service.wait_ready(self._patience)
        self._audit.fault(f"{self._name}.{name}")

    def _kill(self, role, find):
        def attempt():
            self._service.wait_ready(self._patience)
            with contextlib.suppress(*_GONE):
                return (victim := find()) and self._strike(victim)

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
        """It is found through a worker, and remembered for when there is none."""
        if self._leader is None or not self._leader.is_running():
            parent = self._workers()[0].parent()
            if parent is None or parent.name() != "oakum-super":
                raise ProcessLookupError
            self._leader = parent
        return self._leader
