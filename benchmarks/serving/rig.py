"""Starts and stops `oakum serve`, and gunicorn with the web example, on loopback."""

import contextlib
import http.client
import io
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples" / "web"
PATIENCE = 60


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()


def serve(load, path, *flags, folder=EXAMPLE):
    return running("oakum", "serve", load, "--socket", path, *flags, cwd=folder)


@contextlib.contextmanager
def gunicorn(path):
    """Yields a function that makes a ``Browser``."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = {"cwd": EXAMPLE, "env": {**os.environ, "PHOTO_SOCKET": path}}
        bind, port = f"fd://{listener.fileno()}", listener.getsockname()[1]
        with running("gunicorn", "app:app", "--bind", bind, pass_fds=[listener.fileno()], **options):
            listener.close()  # So that a gunicorn which has failed refuses, rather than hangs.
            yield lambda: Browser(port)


class Browser:
    """Each request has a new connection, so that they spread over the web workers."""

    def __init__(self, port):
        self._port, self.headers = port, None

    def ask(self, route, body=None):
        """The status and the JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request("GET" if body is None else "POST", route, body)
            answer = connection.getresponse()
            self.headers = answer.headers
            return answer.status, json.load(answer)


def encode(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels)).save(file, kind)
    return file.getvalue()
