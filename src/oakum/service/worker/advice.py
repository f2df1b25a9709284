"""Notes for errors whose own words do not show that a service is the reason."""

import contextlib
import inspect
import re
from collections.abc import Callable

from oakum.core.classification import summarize
from oakum.core.notes import add_note

ON_THE_HOST = (
    "A service's arguments arrive on the host: move them with oakum.to(...) in what load returns. "
    "oakum.to does not move a model: use model.to(device) in load."
)

# PyTorch's operators, its convolutions, CuPy's kernels, and CuPy's functions.
_MIXED_DEVICES = re.compile(
    r"RuntimeError: (Expected all tensors to be on the same device|Input type \(.*cuda)"
    r"|TypeError: (Unsupported type <class 'numpy\.ndarray|Argument .*expected cupy.*got numpy\.ndarray)"
)


def explain_request(error: BaseException) -> None:
    """For a GPU's worker. The same code works on the CPU, so the first GPU is where people meet this."""
    if _MIXED_DEVICES.match(summarize(error)):
        add_note(error, ON_THE_HOST)


def explain_load(error: BaseException, load: Callable[..., object]) -> None:
    """A function whose parameter is named for data is probably the one that should answer requests."""
    with contextlib.suppress(TypeError, ValueError):  # It has no signature.
        name = next(iter(inspect.signature(load).parameters), "")
        if not re.search(r"^(d?|_.*|args)$|dev|gpu", name.lower()):
            add_note(
                error,
                f"load is called once in each worker, with the device as its {name!r}. "
                "It must return the function or model that answers requests.",
            )
