"""Passes ``configure``'s settings to the core, which checks them and also reads the ``OAKUM_*`` variables."""

from collections.abc import Callable, Mapping

from oakum import _native
from oakum.core.sizes import size_text

after_changes: set[Callable[[], None]] = set()


def configure(index: int | None, settings: Mapping[str, object]) -> None:
    """For one device, or with None for all. A value of None restores that setting's default."""
    _native.configure(index, {name: _as_text(name, value) for name, value in settings.items()})
    for follow in list(after_changes):
        follow()


def _as_text(name: str, value: object) -> str | None:
    if value is None:
        return None
    return str(value) if name in ("pool", "round_cutoff") else size_text(name, value)
