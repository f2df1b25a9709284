"""What to tell someone whose code wrote to shared weights."""

import re

_WAY_OUT = (
    "Change weights inside build(), before they are shared, or change a copy. "
    "An embedding with max_norm writes its weights at every call."
)

#: The host knows the address of a fault, so this is certain.
WROTE = f"The worker wrote to shared_weights, which are read-only. {_WAY_OUT}"
#: A GPU does not say which address it was, and an array does not say why it is read-only.
MAY_HAVE_WRITTEN = f"A write to shared_weights, which are read-only, fails in this way. {_WAY_OUT}"

GPU_SIGNS = re.compile(r"illegal memory access|illegal_?address", re.IGNORECASE)
HOST_SIGNS = re.compile(r"read-?only|not writ(e)?able", re.IGNORECASE)


def explain_death(stderr: str) -> str | None:
    """Why a worker crashed, if the end of its stderr shows that it wrote to shared weights."""
    return WROTE if WROTE in stderr else None
