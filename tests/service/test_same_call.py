"""A request is the call that the user made, and what a worker wrote is kept."""

import atexit
import contextvars
import errno
import functools
import io
import json
import logging
import subprocess
import sys
import threading
import time

import pytest

import oakum
from recovery.common import cuda_out_of_memory, raises
from service.common import LONG, family, quietly, tidy
from service.models import call, die, echo, lines
from support import isolated, run_python
from support.driver import wait_until


@isolated(on="none")
@tidy
def test_map_takes_an_argument_from_each_iterable():
    with oakum.Service(lambda device: pow) as service:
        assert list(service.map([2, 3, 4], iter([5, 2]))) == [32, 9]
        with raises(TypeError, "return_exceptions=True"):
            service.map([1], True)


@isolated(on="none")
@tidy
def test_a_context_variable_that_a_request_sets_does_not_reach_the_next():
    def load(device):
        user = contextvars.ContextVar("user")
        user.set("from load")

        def answer(name):
            yield user.get()
            user.set(name)
            yield user.get()

        return answer

    with oakum.Service(load, warmup=("warm",)) as service:
        assert [list(service.stream(name)) for name in "ab"] == [["from load", "a"], ["from load", "b"]]


@isolated(on="none")
@tidy
def test_exceptions_arrive_as_what_they_were_raised_returned_or_sent():
    class Missing(FileNotFoundError):
        def __init__(self, shard):
            super().__init__(errno.ENOENT, "no such shard", f"{shard}.bin")

    class Slotted(Exception):
        __slots__ = ("row",)

        def __init__(self, *, row):
            super().__init__(f"row {row}")
            self.row = row

    def facts(error):
        names = ("errno", "filename", "row", "returncode", "pos", "name", "start", "__notes__")
        inner = [facts(each) for each in getattr(error, "exceptions", ())]
        return type(error), str(error), [getattr(error, name, None) for name in names], inner

    def throw(error):
        raise error

    errors = [
        Missing(4),
        Slotted(row=3),
        subprocess.CalledProcessError(returncode=2, cmd="decode"),
        json.JSONDecodeError("bad", "{x", 1),
        ModuleNotFoundError("gone", name="module"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
    ]
    errors.append(ExceptionGroup("rows", [ExceptionGroup("inner", errors[:2]), KeyError("k")]))
    errors[0].add_note("a note")
    with oakum.Service(call) as service:
        for error in errors:
            assert facts(service.submit(throw, error).exception(LONG)) == facts(error)
            assert facts(service(lambda each: each, error)) == facts(error)
        locked = service.submit(lambda: throw(ExceptionGroup("g", [ValueError(threading.Lock())])))
        assert type(locked.exception(LONG).exceptions[0]) is ValueError


@isolated(on="none")
@tidy
def test_an_argument_that_cannot_be_read_raises_its_own_error():
    from PIL import Image

    Image.effect_noise((256, 256), 50).save(file := io.BytesIO(), "JPEG")
    truncated = Image.open(io.BytesIO(file.getvalue()[:2000]))
    with oakum.Service(echo) as service:
        with raises(OSError, "truncated"):
            service(truncated)
        with raises(TypeError, "cannot be pickled"):
            service(threading.Lock())


@pytest.mark.parametrize("how", ["hang", "abort"])
@isolated(on="none")
@tidy
def test_an_error_quotes_only_its_own_requests_stderr(how):
    quietly()

    def say(text, how=None):
        print(text, file=sys.stderr)
        return how and die(how)

    with oakum.Service(lambda device: say, timeout=1) as service:
        earlier = [service.submit("private") for _ in range(50)]
        message = str(service.submit("my own", how).exception(LONG))
    assert ("my own" in message, "private" in message) == (True, False)
    assert [future.result() for future in earlier] == [None] * 50


@pytest.mark.parametrize("size", [4, 1 << 22])
@pytest.mark.parametrize("options", [{}, {"split": "x"}, {"fallback": {"out_of_memory"}}], ids=str)
@isolated
@tidy
def test_a_request_that_runs_again_gets_its_arguments_as_they_were_sent(size, options):
    import numpy

    quietly()

    def load(device):
        failures = (
            [] if device.type == "cpu" else [None] * (99 if "fallback" in options else 1 + len(options))
        )

        def add(x, seen):
            x += 1
            seen.append(None)
            if failures and not failures.pop():
                raise cuda_out_of_memory()
            return x if "split" in options else x * len(seen)

        return add

    with oakum.Service(load, **options) as service:
        assert (service(numpy.ones(size), []) == 2).all()


def write_lines(folder, linger, device):
    log = open(folder / "log", "w")  # noqa: SIM115
    cycle = [log]
    cycle.append(cycle)
    atexit.register(log.write, "bye\n")
    if linger:
        threading.Thread(target=time.sleep, args=[600]).start()
    return lambda number, cycle=cycle: log.write(f"{number}\n")


@pytest.mark.parametrize(
    ("how", "linger"), [("close", False), ("idle", False), ("exit", False), ("close", True)]
)
@isolated(on="none")
@tidy
def test_a_worker_that_is_stopped_in_good_order_flushes_its_files_and_runs_atexit(how, linger, tmp_path):
    quietly()
    load = functools.partial(write_lines, tmp_path, linger)
    service = oakum.Service(load, idle=0.5 if how == "idle" else None)
    list(service.map(range(100)))
    if how == "idle":
        wait_until(lambda: service.health().state == "asleep")
    elif how == "exit":
        del service
        wait_until(lambda: not family())
    else:
        service.close()
    assert lines(tmp_path / "log") == [*map(str, range(100)), "bye"]


LOGGING = """
import logging, sys, oakum

log = logging.getLogger("model")
{in_the_caller}

def load(device):
    {in_load}
    return lambda: (log.info("info-line"), log.warning("warning-line"))

if sys.argv[1] == "direct":
    load("cpu")()
else:
    with oakum.Service(load) as service:
        service()
"""


@pytest.mark.parametrize(
    ("in_the_caller", "in_load"),
    [
        ("", "pass"),
        ("", "logging.basicConfig(filename=sys.argv[2])"),
        ("", "logging.basicConfig(level=logging.INFO)"),
        ("", "log.addHandler(logging.StreamHandler())"),
        ("logging.basicConfig()", "logging.basicConfig(level=logging.INFO)"),
        ("logging.basicConfig()", "log.setLevel(logging.INFO)"),
        ("logging.basicConfig()", "log.addHandler(logging.FileHandler(sys.argv[2]))"),
        ("logging.basicConfig()", "log.propagate = False"),
    ],
)
def test_each_log_line_appears_where_and_as_often_as_in_a_direct_call(in_the_caller, in_load, tmp_path):
    def written(how):
        code = LOGGING.format(in_the_caller=in_the_caller, in_load=in_load)
        return run_python(["-c", code, how, tmp_path / how]).stderr, lines(tmp_path / how)

    assert written("service") == written("direct") != ("", [])


@isolated(on="none")
@tidy
def test_a_handler_that_a_module_adds_in_both_processes_writes_once(tmp_path):
    setup = f"log = logging.getLogger('m')\nlog.addHandler(logging.FileHandler({str(tmp_path / 'log')!r}))"
    (tmp_path / "app.py").write_text(f"import logging\n{setup}\ndef load(device): return log.warning")
    sys.path.append(str(tmp_path))
    with oakum.Service(__import__("app").load) as service:
        service("once")
    logging.shutdown()
    assert lines(tmp_path / "log") == ["once"]
