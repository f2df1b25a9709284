"""What GPUs this machine has. Asking starts no driver here, so it makes no context and spares ``fork``."""

import os
from typing import NamedTuple

from oakum import _native
from oakum.core.locks import new_lock


class Card(NamedTuple):
    name: str
    uuid: str
    total: int
    compute_capability: tuple[int, int]
    virtual_memory: bool
    exportable_memory: bool


class Machine(NamedTuple):
    """``visible`` is the value of ``CUDA_VISIBLE_DEVICES`` under which the driver was asked."""

    has_driver: bool
    error: str | None
    version: int
    path: str | None
    context_fence: bool
    checkpoints: bool
    cards: tuple[Card, ...]
    visible: str | None

    def why_absent(self) -> str:
        """Why there are no more GPUs than ``cards``, as a clause."""
        if not self.has_driver:
            return "no NVIDIA driver is installed (libcuda.so.1 was not found)"
        if self.error:
            return f"the NVIDIA driver failed to start ({self.error.rstrip('.')})"
        count = len(self.cards)
        seen = {0: "no GPU", 1: "only cuda:0"}.get(count, f"only cuda:0 to cuda:{count - 1}")
        hidden = "" if self.visible is None else f" with CUDA_VISIBLE_DEVICES={self.visible!r}"
        return f"the driver sees {seen}{hidden}"


_lock = new_lock()
_known: Machine | None = None


def describe() -> Machine:
    """The answer is kept until ``CUDA_VISIBLE_DEVICES`` changes, as programs often set it after imports."""
    global _known
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with _lock:
        if _known is None or _known.visible != visible:
            logged = _known and _known.error
            _known = _ask(visible)
            if _known.has_driver and _known.error and _known.error != logged:
                import logging

                logging.getLogger("oakum").warning(
                    "No GPU can be used, because %s. Run `oakum doctor` for advice.", _known.why_absent()
                )
        return _known


def _ask(visible: str | None) -> Machine:
    import json

    answer = json.loads(_native.describe_driver())
    cards = tuple(
        Card(**{**card, "compute_capability": tuple(card["compute_capability"])})
        for card in answer.get("gpus", ())
    )
    return Machine(
        has_driver=answer["present"],
        error=answer.get("error") if answer["present"] else None,
        version=answer.get("version") or 0,
        path=answer.get("path") or None,
        context_fence=answer.get("context_fence", False),
        checkpoints=answer.get("checkpoints", False),
        cards=cards,
        visible=visible,
    )


def _renew_lock() -> None:
    global _lock
    _lock = new_lock()


os.register_at_fork(after_in_child=_renew_lock)
