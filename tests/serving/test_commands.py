"""The flags of `oakum serve`, and `oakum status`."""

import inspect
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

import oakum
from oakum.cli.app import app
from oakum.cli.flags import read_seconds
from oakum.cli.serve import serve
from oakum.devices import nvml
from oakum.service import settings, usage
from service import models
from service.common import LONG, quietly
from serving.common import CALL, command, serving, socket_path, status
from support import isolated
from support.driver import wait_until


def test_every_plain_option_of_a_service_is_a_flag():
    assert set(settings.OPTIONS) - set(inspect.signature(serve).parameters) == {"cost", "result_device"}


def test_times_are_read_as_people_type_them():
    typed = ["90", " 90 S", "1.5m", "1.5 min", "90000ms", "0.025h", "9e1", "1m30s", "1 Minute 30 seconds"]
    assert [read_seconds("idle", text) for text in typed] == pytest.approx([90] * len(typed))
    assert read_seconds("idle", "None") is None
    for text in ("", "-1", "nan", "5 parsecs", "1,5", "1m30", "1:30", "1" * 999 + "!"):
        with pytest.raises(ValueError, match="idle must be a time"):
            read_seconds("idle", text)


def test_a_list_flag_that_is_repeated_keeps_every_value(monkeypatch):
    given = []
    monkeypatch.setattr("oakum.cli.serving.run", lambda load, options, *_: given.append(options))
    for flags in (["--preload", "json", "--preload", "csv,re", "--devices", "0", "--devices", "1"], []):
        assert CliRunner().invoke(app, ["serve", CALL, "--socket", "s", *flags]).exit_code == 0
    assert given == [
        {"preload": "json,csv,re", "devices": "0,1", "retry": True, "timeout": 300},
        {"retry": True, "timeout": 300},
    ]


def test_the_command_tells_its_version_and_has_the_short_flag_for_help():
    assert CliRunner().invoke(app, ["--version"]).output == f"oakum {oakum.__version__}\n"
    assert CliRunner().invoke(app, ["status", "-h"]).exit_code == 0


@isolated(on="none")
def test_a_wrong_flag_is_named_and_leaves_no_socket():
    with socket_path() as path:
        for arguments, code, words in [
            ([CALL, "--workers", 0], 2, "workers must be"),
            ([CALL, "--warmup", "{}"], 2, "warmup must be a JSON list"),
            (["model"], 2, '"module:load"'),
            ([CALL, "--socket", f"{path}/deeper/s"], 1, "No socket can be made"),
        ]:
            done = command("serve", "--socket", path, *arguments)
            assert (done.returncode, len(done.stderr.splitlines())) == (code, 1), done.stderr
            assert words in done.stderr
            assert not os.path.exists(path)


@isolated(gpus=1)
def test_status_shows_workers_memory_and_faults_and_never_wakes_the_service():
    quietly()
    with serving("--idle", 2, "--limit", "128 MiB") as server, oakum.connect(server.path) as call:
        call.wait_ready(LONG).submit(models.die, "fault").exception(LONG)
        gate = models.Gate(server.folder)
        call.submit(lambda: (oakum.allocate(32 << 20), gate.hold())[1])
        (pid,) = gate.await_arrivals()
        wait_until(lambda: call.health().running == 1)
        code, found = status(server.path)
        shown = command("status", "--socket", server.path, env={**os.environ, "COLUMNS": "200"}).stdout
        gate.open()
        (worker,) = found["workers"]
        assert (code, found["state"], found["running"], found["failed"]) == (0, "ready", 1, 1)
        assert (worker["pid"], worker["role"], worker["memory"] >= 32 << 20) == (pid, "active", True)
        assert found["devices"]["cuda:0"]["free"] <= (256 - 32) << 20
        assert [fault["kind"] for fault in found["recent_faults"]] == ["context_lost"]
        for words in (f"active on cuda:0, pid {pid}", "1 running", "limit 128", "context_lost on cuda:0"):
            assert words in shown

        wait_until(lambda: call.health().state == "asleep")
        line = [sys.executable, "-m", "oakum", "status", "--socket", server.path, "--json", "--watch"]
        with subprocess.Popen(line, stdout=subprocess.PIPE) as watching:
            seen = [json.loads(watching.stdout.readline()) for _ in range(2)]
            watching.send_signal(signal.SIGINT)
            assert watching.wait(LONG) == 0
        assert [(each["state"], each["workers"]) for each in seen] == [("asleep", [])] * 2
        assert "wake" not in server.log()


@isolated(gpus=1)
def test_a_driver_that_hangs_costs_status_only_its_memory_figures():
    released, meter = threading.Event(), usage.Meter()
    nvml.free_memory, usage._PATIENCE = lambda uuid: released.wait() and 7, 0.01
    assert [meter.read([]).cards for _ in range(3)] == [{}] * 3
    assert [thread.name for thread in threading.enumerate()].count("oakum-meter") == 1
    released.set()
    wait_until(lambda: meter.read([]).cards == {"cuda:0": (256 << 20, 7)})


@isolated(on="none")
def test_readiness_and_liveness_tell_loading_from_failed_and_absent():
    def codes():
        return status(path)[0], status(path, "--live")[0]

    with socket_path() as path:
        folder = os.path.dirname(path)
        os.chdir(folder)
        with open("slow.py", "w") as module:
            module.write(
                "from service.models import Gate\n"
                f"def load(device):\n    Gate({folder!r}).hold()\n"
                "    raise OSError('[red]no\\x1b[2J weights')\n"
            )
        code, found = status(path, "--live")
        assert (code, found["state"], "Nothing is serving" in found["error"]) == (1, "unreachable", True)
        with serving(load="slow:load", path=path) as server:
            models.Gate(folder).await_arrivals()
            assert codes() == (1, 0)
            models.Gate(folder).open()
            wait_until(lambda: "The service is failed" in server.log())
            assert codes() == (1, 1)
            shown = command("status", "--socket", path, env={**os.environ, "COLUMNS": "200"}).stdout
            assert "[red]no" in shown
            assert "\x1b" not in shown
