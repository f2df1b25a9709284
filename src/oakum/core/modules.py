"""Tells the user's own modules from installed libraries."""

import functools
import os
import site
import sys
from types import ModuleType
from typing import Any


def namespace_of(module: object) -> dict[str, Any]:
    """Unlike ``vars``, it does not make a lazy module load. Empty for a stand-in that is no module."""
    if not issubclass(type(module), ModuleType):
        return {}
    return ModuleType.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def is_library_file(path: str) -> bool:
    return path.startswith(_library_folders())


def is_library(module: object) -> bool:
    """Whether it is part of Python, of Oakum or of an installed package."""
    namespace = namespace_of(module)
    if isinstance(path := namespace.get("__file__"), str):
        return namespace.get("__name__") != "__main__" and is_library_file(path)
    return namespace.get("__name__") in sys.builtin_module_names


def user_modules() -> dict[str, dict[str, Any]]:
    """The namespace of each imported module that has a file and is no library's, the script aside."""
    found = {name: namespace_of(module) for name, module in list(sys.modules.items())}
    return {
        name: namespace
        for name, namespace in found.items()
        if namespace is not found["__main__"]
        and namespace.get("__name__") == name
        and isinstance(path := namespace.get("__file__"), str)
        and os.path.isabs(path)
        and not is_library_file(path)
    }


@functools.cache
def _library_folders() -> tuple[str, ...]:
    installed = [entry for entry in sys.path if str(entry).endswith(("site-packages", "dist-packages"))]
    own = os.path.dirname(os.path.dirname(__file__))
    # An import hook calls this, so it must not import anything, as sysconfig does on first use.
    folders = [os.path.dirname(functools.__file__), *site.getsitepackages(), *installed, own]
    return tuple(os.path.join(folder, "") for folder in folders)
