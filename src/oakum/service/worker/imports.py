"""Importing frameworks ahead in the template, with the same outcome as if each worker had imported them.

The first worker notes the variables and the path under which ``load`` imported each module. The template
imports it under the same ones. What it cannot repeat, such as a patch or a stand-in module, it leaves alone.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType

from oakum.core.modules import is_library, namespace_of
from oakum.frameworks import forking
from oakum.service.protocol import Imports, Step
from oakum.service.variables import change, changes_from


@contextlib.contextmanager
def conditions_of(step: Step) -> Iterator[None]:
    before = {
        name: os.environ.get(name) for name, value in step.variables.items() if os.environ.get(name) != value
    }
    path = list(sys.path)
    change(step.variables)
    sys.path[:] = step.path or path
    try:
        yield
    finally:
        change(before)
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in (step.path or path))]


class Recorder:
    """Use it as a ``with`` block around loading. ``environment`` is the one that the template began with."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._steps: list[Step] = []
        self._seen: object = None
        self._inherited = set(sys.modules)

    def __enter__(self) -> "Recorder":
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.partition(".")[0] in forking.PRELOADABLE:
            if (now := (os.environb.copy(), list(sys.path))) != self._seen:
                self._seen = now
                entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
                self._steps.append(Step(changes_from(self._environment), entries, []))
            self._steps[-1].modules.append(name)

    def imports(self) -> Imports:
        names = [name for step in self._steps for name in step.modules if name in sys.modules]
        if names and self._has_stand_ins():
            names = []
        elif names and (patched := _patched_packages()):
            # Whatever was imported later may have taken the patch, or may have been meant to.
            packages = [name for name in names if "." not in name]
            names = packages[: min(packages.index(each) + 1 if each in packages else 0 for each in patched)]
        wanted = set(names)
        steps = [
            Step(step.variables, step.path, [each for each in step.modules if each in wanted])
            for step in self._steps
        ]
        steps = [step for step in steps if step.modules]
        return Imports(steps, {name: os.environ.get(name) for step in steps for name in step.variables})

    def _has_stand_ins(self) -> bool:
        """Whether the program has put into ``sys.modules`` something that a framework's import might meet."""
        return any(
            name in forking.PATCHERS or _is_stand_in(name, module)
            for name, module in list(sys.modules.items())
            if name not in self._inherited
        )


def _is_stand_in(name: str, module: object) -> bool:
    is_generated = "." in name or name.startswith(("_", "cython", "swig"))  # By compiled modules, mostly.
    return not is_generated and namespace_of(module).get("__spec__") is None and not is_library(module)


def _patched_packages() -> set[str]:
    """The frameworks in whose modules the user has put functions or classes."""
    patched = set()
    for name, module in list(sys.modules.items()):
        if (package := name.partition(".")[0]) in forking.PRELOADABLE:
            values = list(namespace_of(module).values())
            homes = {each.__globals__.get("__name__") for each in values if type(each) is FunctionType}
            homes |= {each.__module__ for each in values if type(each) is type}
            if any(map(_is_the_users, homes)):
                patched.add(package)
    return patched


def _is_the_users(name: object) -> bool:
    if not isinstance(name, str) or name.partition(".")[0] in forking.PRELOADABLE:
        return False
    module = sys.modules.get(name)
    return name == "__main__" or ("__file__" in namespace_of(module) and not is_library(module))
