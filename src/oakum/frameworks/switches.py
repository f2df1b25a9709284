"""Process-wide settings that change answers, such as a default dtype, for carrying to another process."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from oakum.frameworks.adapter import Switch
from oakum.frameworks.imports import imported, when_imported
from oakum.frameworks.jax import JAX
from oakum.frameworks.numpy import NUMPY
from oakum.frameworks.torch import TORCH

#: By module, and then by name. The values are plain data.
Switches = dict[str, dict[str, Any]]


def _attributes(*names: str) -> Callable[[ModuleType], dict[str, Switch]]:
    return lambda module: {name: Switch.of_attribute(module, name) for name in names}


def _of_python(module: ModuleType) -> dict[str, Switch]:
    return {
        "recursion_limit": Switch(sys.getrecursionlimit, sys.setrecursionlimit),
        "int_digits": Switch(sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    }


_TABLES: dict[str, Callable[[ModuleType], dict[str, Switch]]] = {
    "sys": _of_python,
    "PIL.Image": _attributes("MAX_IMAGE_PIXELS"),
    "PIL.ImageFile": _attributes("LOAD_TRUNCATED_IMAGES"),
    **{adapter.module_name: adapter.switches for adapter in (NUMPY, TORCH, JAX)},
}


def read() -> Switches:
    """Those of the modules that have been imported. It imports nothing, and starts no GPU."""
    found: Switches = {}
    for name, table in _TABLES.items():
        if (module := imported(name)) is not None:
            values = {each: _get(switch) for each, switch in table(module).items()}
            found[name] = {each: value for each, value in values.items() if value is not _UNREADABLE}
    return found


def changes_from(before: Switches) -> Switches:
    return {
        module: {
            name: value
            for name, value in values.items()
            if before.get(module, {}).get(name, _UNREADABLE) != value
        }
        for module, values in read().items()
    }


def apply(switches: Switches) -> None:
    """Each module gets its own now, or when it is imported."""
    for name, values in switches.items():
        if values:
            when_imported(name, partial(_set_all, _TABLES[name], values))


_UNREADABLE = object()


def _get(switch: Switch) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            return switch.get()
    except (AttributeError, RuntimeError):  # This version lacks it, or a newer switch has taken its place.
        return _UNREADABLE


def _set_all(
    table: Callable[[ModuleType], dict[str, Switch]], values: dict[str, Any], module: ModuleType
) -> None:
    for name, switch in table(module).items():
        if name in values and _get(switch) != values[name]:
            switch.set(values[name])
