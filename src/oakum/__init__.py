"""Oakum keeps long-running GPU programs answering.

Each name is loaded on first use, so importing this loads no framework, no driver and not even NumPy.
"""

TYPE_CHECKING = False  # Importing it from typing would take longer than everything else here.

if TYPE_CHECKING:
    from oakum._native import Buffer, allocate
    from oakum.core.classification import Fault, classify
    from oakum.core.errors import (
        BadRequest,
        Busy,
        ContextLost,
        DeadlineExceeded,
        InUse,
        NoDevice,
        OakumError,
        OutOfMemory,
        TooLarge,
        Unavailable,
        WorkerDied,
    )
    from oakum.core.events import Event, on_event
    from oakum.devices.device import (
        Device,
        Memory,
        cpu,
        current,
        device,
        empty_cache,
        gpu,
        gpus,
        set_default,
        use,
    )
    from oakum.devices.per_device import per_device
    from oakum.devices.report import Report, report
    from oakum.devices.resources import HandlePool, configure, handle
    from oakum.devices.transfer import to
    from oakum.memory.install import install
    from oakum.memory.paths import get_include, get_library
    from oakum.recovery.guard import guard
    from oakum.recovery.sleeping import sleep, wake
    from oakum.recovery.slots import Slots
    from oakum.service.batching.decorator import batched
    from oakum.service.client.client import Client
    from oakum.service.client.remote import connect
    from oakum.service.client.service import Service
    from oakum.service.current import current_batch, current_request
    from oakum.service.health import Health
    from oakum.service.weights import shared_weights
    from oakum.timeline.recording import record

__version__ = "0.1.0"

__all__ = [
    "BadRequest",
    "Buffer",
    "Busy",
    "Client",
    "ContextLost",
    "DeadlineExceeded",
    "Device",
    "Event",
    "Fault",
    "HandlePool",
    "Health",
    "InUse",
    "Memory",
    "NoDevice",
    "OakumError",
    "OutOfMemory",
    "Report",
    "Service",
    "Slots",
    "TooLarge",
    "Unavailable",
    "WorkerDied",
    "allocate",
    "batched",
    "classify",
    "configure",
    "connect",
    "cpu",
    "current",
    "current_batch",
    "current_request",
    "device",
    "empty_cache",
    "get_include",
    "get_library",
    "gpu",
    "gpus",
    "guard",
    "handle",
    "install",
    "on_event",
    "per_device",
    "record",
    "report",
    "set_default",
    "shared_weights",
    "sleep",
    "to",
    "use",
    "wake",
]

_NAMES_BY_MODULE = {
    "_native": "Buffer allocate",
    "core.classification": "Fault classify",
    "core.errors": "BadRequest Busy ContextLost DeadlineExceeded InUse NoDevice OakumError OutOfMemory "
    "TooLarge Unavailable WorkerDied",
    "core.events": "Event on_event",
    "devices.device": "Device Memory cpu current device empty_cache gpu gpus set_default use",
    "devices.per_device": "per_device",
    "devices.report": "Report report",
    "devices.resources": "HandlePool configure handle",
    "devices.transfer": "to",
    "memory.install": "install",
    "memory.paths": "get_include get_library",
    "recovery.guard": "guard",
    "recovery.sleeping": "sleep wake",
    "recovery.slots": "Slots",
    "service.batching.decorator": "batched",
    "service.client.service": "Service",
    "service.client.client": "Client",
    "service.current": "current_batch current_request",
    "service.health": "Health",
    "service.client.remote": "connect",
    "service.weights": "shared_weights",
    "timeline.recording": "record",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if not TYPE_CHECKING:  # Type checkers would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'oakum' has no attribute {name!r}", name=name)
        from importlib import import_module
        from os import environ

        if not _HOMES[name].startswith("core."):
            import_module("oakum.core.environment").check()
            import_module("oakum.devices.device")  # It tells the native core how devices are named.
            if "OAKUM_RECORDING" in environ:
                import_module("oakum.timeline.joining")
        value = globals()[name] = getattr(import_module(f"oakum.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
