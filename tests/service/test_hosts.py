"""The programs that a service lives in: scripts, notebooks and forking servers, and what they get to see."""

import contextlib
import io
import logging
import os
import sys

import pytest

import oakum
from recovery.common import raises
from service.common import LONG, pids, quietly, tidy
from service.models import call, die, echo
from support import isolated, run_python
from support.driver import wait_until

SCRIPT = """
import dataclasses, socket
import oakum

print("The script runs once.")
socket.setdefaulttimeout(0.001)

@dataclasses.dataclass
class Box:
    size: int

class Refused(Exception):
    pass

def load(device):
    def grow(box):
        if box.size < 0:
            raise Refused(box)
        print("growing", box)
        return Box(box.size + 1)
    return grow

service = oakum.Service(load)
assert service(Box(1)) == Box(2)
try:
    service(Box(-1))
except Refused as error:
    print("refused", error)
service.submit(Box(5))  # Never waited for, and the service is never closed.
"""

PRINTED = ["The script runs once.", "growing Box(size=1)", "refused Box(size=-1)", "growing Box(size=5)"]


@pytest.mark.parametrize("how", ["file", "-c"])
def test_a_script_needs_no_main_guard_and_its_own_classes_travel(how, tmp_path):
    (tmp_path / "app.py").write_text(SCRIPT)
    done = run_python(["-W", "error", *(["-c", SCRIPT] if how == "-c" else [tmp_path / "app.py"])], gpus=1)
    assert (done.stdout.splitlines(), done.stderr) == (PRINTED, "")


@isolated(on="none")
@tidy
def test_load_may_be_named_as_text_and_is_imported_only_by_workers(tmp_path):
    quietly()
    (tmp_path / "elsewhere.py").write_text("def load(device):\n    return str.upper\n")
    sys.path.append(str(tmp_path))
    with oakum.Service(" elsewhere.py : load ") as service:
        assert service("a") == "A"
    assert "elsewhere" not in sys.modules
    for load, words in (("elsewhere:missing", "missing"), (lambda device: None, "must return a callable")):
        with oakum.Service(load) as service, raises(oakum.Unavailable, words):
            service()


@isolated(on="none")
@tidy
def test_output_and_log_records_reach_the_callers_streams_and_handlers():
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger().addHandler(handler)
    logging.getLogger("model").setLevel(logging.INFO)

    def load(device):
        print("loading")
        logging.getLogger("model").info("loaded %d%%", 100)
        return call(device)

    def talk():
        import ctypes

        print("naïve " * 20_000)
        print("to stderr", file=sys.stderr)
        ctypes.CDLL(None).puts(b"from C")
        logging.getLogger("other").info("below the level")
        try:
            {}[lambda: "cannot be pickled"]
        except KeyError:
            logging.getLogger("model.part").exception("failed on %s", "50%", extra={"request": {"id": 7}})

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        with oakum.Service(load) as service:
            service(talk)
            assert out.getvalue().count("naïve ") == 20_000
            assert [record.getMessage() for record in records] == ["loaded 100%", "failed on 50%"]
            assert (records[1].name, records[1].request, records[1].process) == (
                "model.part",
                {"id": 7},
                *pids(service),
            )
            assert "KeyError" in logging.Formatter().format(records[1])
        assert (out.getvalue()[:8], out.getvalue().count("from C\n")) == ("loading\n", 1)
        assert err.getvalue() == "to stderr\n"


@isolated
@tidy
def test_a_workers_event_is_published_and_logged_once_in_the_caller():
    records, events = [], quietly()
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("oakum").addHandler(handler)
    logging.getLogger("oakum").setLevel(logging.INFO)
    with oakum.Service(call) as service, raises(oakum.OutOfMemory):
        service(die, "out_of_memory")
    assert [(event.kind, event.name) for event in events] == [("retry", "call")]
    assert [record.getMessage() for record in records] == [str(events[0])]


@isolated(on="none", env={"PYTHONWARNINGS": "ignore"})
@tidy
def test_forked_children_share_the_parents_workers_and_cannot_close_them():
    import multiprocessing
    import warnings

    quietly()
    warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside a thread.

    def child(seed):
        values = [(seed, bytes(number * 1000)) for number in range(100)]
        assert list(service.map(values)) == [service(value) for value in values] == values
        assert pids(service) == workers
        service.close()

    with oakum.Service(echo, workers=2) as service:
        workers = pids(service.wait_ready(LONG))
        children = [
            multiprocessing.get_context("fork").Process(target=child, args=[seed]) for seed in range(3)
        ]
        for process in children:
            process.start()
        assert list(service.map(range(200))) == list(range(200))
        for process in children:
            process.join(LONG)
            assert process.exitcode == 0
            process.close()
        assert (service("still open"), pids(service)) == ("still open", workers)


CELLS = (
    "import oakum, os, time\ndef load(device):\n    return lambda function: function()",
    "service = oakum.Service(load, standby=1)",
    "service(lambda: print('from the worker'))",
    "from oakum.testing import fault\nservice(fault)",
    "print(await service.acall(lambda: str(oakum.current())))",
    "service(lambda: (print('sleeping'), time.sleep(600)))",
    "print(service(lambda: 6 * 7))",
)


@isolated
def test_a_real_jupyter_kernel_survives_a_fault_and_an_interrupt_and_leaves_nothing(tmp_path):
    import warnings

    from jupyter_client import KernelManager

    from oakum.service.processes import adopt_orphans
    from service.common import family, reap_orphans

    warnings.simplefilter("ignore")
    adopt_orphans()
    os.environ.update(
        IPYTHONDIR=str(tmp_path), JUPYTER_DATA_DIR=str(tmp_path), JUPYTER_RUNTIME_DIR=str(tmp_path)
    )
    os.chdir(tmp_path)  # The sockets' paths must be short.
    manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
    manager.start_kernel()
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(LONG)
        outcomes = []
        for cell in CELLS:
            printed = []

            def collect(message, printed=printed):
                if message["content"].get("name") == "stdout":
                    printed.append(message["content"]["text"])
                    if "sleeping" in printed[-1]:
                        manager.interrupt_kernel()

            reply = client.execute_interactive(cell, timeout=LONG, output_hook=collect, stop_on_error=False)
            outcomes.append(reply["content"].get("ename") or "".join(printed).strip())
    finally:
        client.stop_channels()
        os.kill(manager.provisioner.pid, 9)
    assert outcomes == ["", "", "from the worker", "ContextLost", "cuda:0", "KeyboardInterrupt", "42"]
    wait_until(lambda: reap_orphans() or not family())
