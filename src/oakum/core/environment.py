"""A variable that is misspelt would do nothing, in silence."""

import os

from oakum.core.spelling import suggest

_SETTINGS = (
    "DEVICE POOL LIMIT RESERVE SPILL PAGE_SIZE LARGE_ROUND_SIZE ROUND_CUTOFF HTTP_TOKEN NEIGHBOURS WAIT"
)
_OWN = (
    "FRONT IDLE GATE EVENTS RUNS RECORDING SIMULATOR_GPUS SIMULATOR_MEMORY SIMULATOR_DRIVER SIMULATOR_LEDGER"
)
_PREFIX = "OAKUM_"

_is_checked = False


def check() -> None:
    """Warns of each, once."""
    known = f"{_SETTINGS} {_OWN}".split()
    for name in () if _is_checked else list(os.environ):
        if name.upper().startswith(_PREFIX) and name.removeprefix(_PREFIX) not in known:
            import logging  # Slow to import.

            advice = suggest(name[len(_PREFIX) :], known, "See the manual's page of settings.")
            advice = advice.replace("mean ", f"mean {_PREFIX}")
            logging.getLogger("oakum").warning("Oakum reads no variable %a. %s", name, advice)
    skip_check()


def skip_check() -> None:
    """For a process whose parent has warned already."""
    global _is_checked
    _is_checked = True
