"""The log in which workers note each request that they start. It outlives them."""

import contextlib
import os
from collections import Counter

import oakum


class RunLog:
    def __init__(self, path):
        self.path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    @contextlib.contextmanager
    def running(self, ticket):
        """An attempt that runs out of memory is struck out, since the guard may repeat it."""
        os.write(self._descriptor, b"%d\n" % ticket)
        try:
            yield
        except Exception as error:
            if oakum.classify(error) == "out_of_memory":
                os.write(self._descriptor, b"%d\n" % -ticket)
            raise

    def take(self):
        """Each ticket's runs since the last call. Nothing may be running."""
        runs = Counter()
        with open(self.path, "r+b") as file:
            for line in map(int, file):
                runs[abs(line)] += 1 if line > 0 else -1
            file.truncate(0)
        return runs

    def close(self):
        os.close(self._descriptor)
