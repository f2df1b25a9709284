"""Checks the functions that make a model for a device, as ``per_device`` and ``Service`` take them."""

import inspect
from collections.abc import Callable

from oakum.frameworks.sharing import is_model


def why_unfit(build: Callable[..., object]) -> str | None:
    """The end of a sentence about ``build``, if calling it with a device cannot work."""
    if is_model(build):
        return (
            f"not the {type(build).__name__} itself. "
            "Make the model in that function, and return model.to(device)."
        )
    try:
        inspect.signature(build, follow_wrapped=False).bind(None)
    except TypeError as error:
        return f"and {build!r:.80} is not one ({error})."
    except ValueError:  # A native function may have no signature to check.
        pass
    return None
