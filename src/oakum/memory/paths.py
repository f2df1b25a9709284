"""Where a C or C++ build finds Oakum."""

import os

from oakum import _native


def get_include() -> str:
    """The folder that holds ``oakum.h``."""
    return os.path.join(os.path.dirname(_native.__file__), "include")


def get_library() -> str:
    """The path of ``liboakum.so``. Code that links to it shares Python's pool."""
    return os.path.join(os.path.dirname(_native.__file__), "lib", "liboakum.so")
