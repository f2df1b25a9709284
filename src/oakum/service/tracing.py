"""Carries an OpenTelemetry trace from a caller to its handler. Nothing is imported unless one is in use."""

import functools
import importlib
import importlib.util
import sys

MODULE = "opentelemetry.trace"

# Baggage is the user's, and a request's envelope must fit in one packet.
_LONGEST = 4096


def read() -> dict[str, str] | None:
    """In the caller: the headers that continue its current span."""
    get_span = getattr(sys.modules.get(MODULE), "get_current_span", None)
    if get_span is None or not get_span().get_span_context().is_valid:
        return None
    headers: dict[str, str] = {}
    importlib.import_module("opentelemetry.propagate").inject(headers)
    return within_bounds(headers)


def within_bounds(headers: dict[str, str]) -> dict[str, str]:
    """The longest are left out, as the W3C's rules allow."""
    kept, size = {}, 0
    for name, value in sorted(headers.items(), key=lambda header: len(header[1])):
        if (size := size + len(name) + len(value.encode())) <= _LONGEST:
            kept[name] = value
    return kept


def resume(headers: dict[str, str]) -> None:
    """In the request's own context, in a worker."""
    if _is_installed():
        context = importlib.import_module("opentelemetry.propagate").extract(headers)
        importlib.import_module("opentelemetry.context").attach(context)


@functools.cache
def _is_installed() -> bool:
    return bool(importlib.util.find_spec("opentelemetry") and importlib.util.find_spec(MODULE))
