"""Runs one ``@isolated`` test. Importing pytest costs more than most tests do, so it waits for first use."""

import faulthandler
import importlib
import marshal
import os
import pickle
import sys
import threading
import types
import warnings

from support import isolation
from support.processes import TESTS


class Deferred(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if isinstance(sys.modules.get("pytest"), Deferred):
            del sys.modules["pytest"]
        return getattr(importlib.import_module(self.__name__), name)


class IgnoredMark:
    """Marks have had their effect in the parent."""

    def __getattr__(self, name):
        return self

    def __call__(self, *args, **kwargs):
        return args[0] if len(args) == 1 and isinstance(args[0], types.FunctionType) else self


def main():
    faulthandler.enable()
    with open(sys.argv.pop(), "rb") as file:
        module_name, path, code, test_name, arguments, strict = marshal.load(file)
    isolation.in_child = True
    sys.path.append(os.path.dirname(TESTS))  # pytest names the module from there.
    if strict:
        warnings.simplefilter("error")

    pytest = sys.modules["pytest"] = Deferred("pytest")
    pytest.mark = pytest.param = IgnoredMark()
    module = sys.modules[module_name] = types.ModuleType(module_name)
    vars(module).update({"__file__": path, "@pytest_ar": Deferred("_pytest.assertion.rewrite")})

    failed_threads = []

    def remember(failure):
        threading.__excepthook__(failure)
        failed_threads.append(failure.exc_type.__name__)

    threading.excepthook = remember
    try:
        exec(code, vars(module))
        getattr(module, test_name)(**pickle.loads(arguments))
    except BaseException as error:
        if isinstance(error, pytest.skip.Exception):
            print(f"\n{error}")
            sys.exit(isolation.SKIPPED)
        raise
    if failed_threads:
        sys.exit(f"A thread of the test raised {failed_threads[0]}.")
