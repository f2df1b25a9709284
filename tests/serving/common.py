"""Runs `oakum serve` and `oakum status` for the tests."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from service.common import LONG

CALL = "service.models:call"


def command(*arguments, **options):
    line = [sys.executable, "-m", "oakum", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=LONG, **options)


def status(path, *flags):
    """The exit status and the JSON."""
    done = command("status", "--socket", path, "--json", *flags)
    assert done.stderr == ""
    return done.returncode, json.loads(done.stdout)


@contextlib.contextmanager
def socket_path():
    """Pytest's own folders can be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield os.path.join(folder, "model.sock")


class Server(subprocess.Popen):
    def __init__(self, path, load, flags, setup):
        self.path, self.folder = path, os.path.dirname(path)
        descriptor, self.log_path = tempfile.mkstemp(dir=self.folder)
        with open(descriptor, "w") as log:
            program = ["-c", f"{setup}; from oakum.cli import main; main()"] if setup else ["-m", "oakum"]
            line = [sys.executable, *program, "serve", load, "--socket", path, *map(str, flags)]
            super().__init__(line, stdout=log, stderr=log)

    def log(self):
        return Path(self.log_path).read_text(errors="replace")


@contextlib.contextmanager
def serving(*flags, load=CALL, path=None, setup=None):
    """``setup`` is a line of Python to run first, in the server."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(path or stack.enter_context(socket_path()), load, flags, setup))
        try:
            yield server
            server.terminate()
            server.wait(LONG)
        finally:
            server.kill()
            print(server.log(), file=sys.stderr)


def dial(path):
    stream = socket.socket(socket.AF_UNIX)
    stream.settimeout(LONG)
    stream.connect(path)
    return stream


def read_to_end(stream):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := stream.recv(1 << 16):
            data += more
    return data


def in_fork(function):
    """Returns the child's pid, and a function that waits for it and gives what ``function`` returned."""
    near, far = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(far, json.dumps(function()).encode())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    os.close(far)

    def result():
        os.waitpid(pid, 0)
        with open(near) as pipe:
            return json.loads(pipe.read() or "null")

    return pid, result
