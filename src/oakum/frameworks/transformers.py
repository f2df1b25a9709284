"""Hugging Face's transformers, whose models do not survive pickling whole.

A model's constructor enters its class in a table of the process. In a process that only unpickles it the
entry is missing, and ``output_hidden_states`` and ``output_attentions`` silently give None.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

_HOME, _TABLE = "transformers.modeling_utils", "_CAN_RECORD_REGISTRY"


def reduce_model(module: Any) -> Any:
    """A way to pickle a PyTorch module together with its entry, or None if it has none."""
    key, table = str(type(module)), getattr(sys.modules.get(_HOME), _TABLE, {})
    if key not in table:
        return None
    make, arguments, *rest = module.__reduce_ex__(5)
    return _enter_and_make, (key, dict.get(table, key), make, arguments), *rest


def _enter_and_make(
    key: str, entry: object, make: Callable[..., object], arguments: tuple[Any, ...]
) -> object:
    dict.setdefault(getattr(importlib.import_module(_HOME), _TABLE), key, entry)
    return make(*arguments)
