"""Checks a service's options, and turns them into what its processes need."""

import dataclasses
import inspect
import logging
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from oakum.core.counts import whole_number
from oakum.core.sizes import format_size, parse_size
from oakum.core.spelling import suggest
from oakum.devices.builders import why_unfit
from oakum.devices.device import cpu, current, preferred, usable
from oakum.frameworks import forking, generators, switches
from oakum.memory import demands
from oakum.memory.settings import configure
from oakum.recovery.policy import OPTIONS as POLICY_OPTIONS
from oakum.recovery.policy import Policy, read_policy
from oakum.recovery.slots import Slots
from oakum.service import logs
from oakum.service.protocol import MOST_AT_ONCE, Cap, Plan, Rules
from oakum.service.times import seconds
from oakum.service.transport.program import SettingsPickler

_GUARD_OPTIONS = tuple(name for name in POLICY_OPTIONS if name != "devices")
_MEMORY_SETTINGS = ("pool", "limit", "reserve", "spill", "page_size", "large_round_size", "round_cutoff")
_OWN_OPTIONS = """
    devices workers standby concurrency timeout load_timeout idle queue queue_bytes cpu_load preload warmup
    max_requests max_host_memory
"""
OPTIONS = (*_OWN_OPTIONS.split(), *_GUARD_OPTIONS, *_MEMORY_SETTINGS)

# The core checks settings as it stores them. These go to a device that no machine has.
_NO_SUCH_DEVICE = 1 << 20
_MOST_PROCESSES = 128
_SMALLEST_SIZE = 1024
_HEAVY_LOADER = 64 << 20

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_NAMED = rf"\s*({_DOTTED})\s*:\s*({_DOTTED})\s*"


class Recipe(NamedTuple):
    """What a worker needs. The user's objects stay pickled until it has been forked and has its device."""

    name: str
    load: bytes
    cpu_load: bytes | None
    warmup: bytes | None
    policy: bytes
    memory: dict[str, Any]
    queue_bytes: int
    concurrency: int
    max_host_memory: int | None
    preload: tuple[str, ...]
    logs: logs.LogSettings
    argv: list[str]
    homes: dict[tuple[str, int], str]
    definitions: dict[str, bytes]
    switches: switches.Switches
    generators: generators.States


class Settings(NamedTuple):
    plan: Plan
    recipe: Recipe
    preload: tuple[str, ...]
    """What the template imports from the start."""
    slots: list[Slots]
    """Those of the user's that go to the workers."""
    own_slots: list[Slots]
    """Those among them that were given as options."""


def read_settings(
    load: object,
    *,
    devices: object,
    workers: object,
    standby: object,
    concurrency: object,
    timeout: object,
    load_timeout: object,
    idle: object,
    queue: object,
    queue_bytes: object,
    cpu_load: object,
    preload: object,
    warmup: object,
    max_requests: object,
    max_host_memory: object,
    options: dict[str, Any],
) -> Settings:
    _refuse_unknown(options)
    policy = read_policy(
        devices=devices, **{name: options[name] for name in _GUARD_OPTIONS if name in options}
    )
    if policy.result_device not in (None, cpu()):
        raise ValueError("result_device can only be the CPU, since a service's caller never starts CUDA.")
    if isinstance(warmup, str) and re.fullmatch(_NAMED, warmup):
        warmup = read_loader("warmup", warmup)
    elif not (warmup is None or isinstance(warmup, tuple) or callable(warmup)):
        raise ValueError(
            "warmup must be a tuple of arguments, such as (batch,), or a function of the model, not "
            f"{type(warmup).__name__}."
        )
    largest = _size("queue_bytes", queue_bytes)
    memory = _memory_settings(options)
    modules = _modules(preload)
    load = read_loader("load", load)
    pickler, carried = SettingsPickler(), switches.read()
    forking.leave_threads_to_the_service(carried)
    recipe = Recipe(
        name=name_of(load),
        load=pickler.dumps("load", load),
        cpu_load=None if cpu_load is None else pickler.dumps("cpu_load", read_loader("cpu_load", cpu_load)),
        warmup=None if warmup is None else pickler.dumps("warmup", warmup),
        policy=pickler.dumps("cost", dataclasses.replace(policy, devices=None)),
        memory=memory,
        queue_bytes=largest,
        concurrency=whole_number("concurrency", concurrency, 1, MOST_AT_ONCE),
        max_host_memory=None if max_host_memory is None else _size("max_host_memory", max_host_memory),
        preload=modules,
        logs=logs.read_settings(),
        argv=list(sys.argv),
        homes=pickler.homes(),
        definitions=pickler.definitions(),
        switches=carried,
        generators=generators.read(),
    )
    if len(recipe.load) > _HEAVY_LOADER:
        logging.getLogger("oakum").warning(
            "load refers to %s that was made outside it, such as a model. Every worker is sent a copy, which "
            "stays on the device where it was. Make it inside load, with shared_weights.",
            format_size(len(recipe.load)),
        )
    worker_count = whole_number("workers", workers, 1, _MOST_PROCESSES)
    cpu_slots = policy.cpu_slots and whole_number("cpu_slots", policy.cpu_slots.count, 1, _MOST_PROCESSES)
    plan = Plan(
        name=recipe.name,
        identity=os.urandom(8).hex(),
        devices=_devices(policy),
        workers=worker_count,
        standby=whole_number("standby", standby, 0, _MOST_PROCESSES),
        cpu_workers=cpu_slots or worker_count,
        timeout=seconds("timeout", timeout),
        load_timeout=seconds("load_timeout", load_timeout),
        idle=demands.idle_seconds(idle),
        queue=whole_number("queue", queue),
        queue_bytes=largest,
        rules=rules_of(dataclasses.replace(policy, devices=None), lambda slots: ""),
        is_limited="limit" in memory,
        learns_preload=preload is None,
        concurrency=recipe.concurrency,
        max_requests=None if max_requests is None else whole_number("max_requests", max_requests),
        levels=recipe.logs.levels,
    )
    own_slots = [each for each in map(options.get, ("slots", "cpu_slots")) if isinstance(each, Slots)]
    imports = _frameworks_among(pickler.named_modules) if preload is None else modules
    return Settings(plan, recipe, imports, pickler.slots, own_slots)


def rules_of(policy: Policy, name_group: Callable[[Slots], str]) -> Rules:
    """``name_group`` gives one name to the ``Slots`` that several methods share."""
    slots, cpu_slots = (
        Cap(name_group(each), each.count) if each else None for each in (policy.slots, policy.cpu_slots)
    )
    return Rules(
        wait=None if policy.wait == math.inf else policy.wait,
        fallback=frozenset(map(str, policy.fallback)),
        slots=slots,
        cpu_slots=cpu_slots,
        devices=frozenset(map(str, policy.devices)) if isinstance(policy.devices, tuple) else None,
        retry=policy.retry,
    )


def _size(name: str, value: object) -> int:
    if (size := parse_size(name, value)) < _SMALLEST_SIZE:
        raise ValueError(f'{name} is {size} bytes, which cannot be meant. Write it as "{size}MiB".')
    return size


def _refuse_unknown(options: dict[str, Any]) -> None:
    for name in options:
        if name not in OPTIONS:
            advice = suggest(name, OPTIONS, f"Its settings are {', '.join(OPTIONS)}.")
            raise ValueError(f"Service has no setting {name!r}. {advice}")


def _memory_settings(options: dict[str, Any]) -> dict[str, Any]:
    settings = {name: options.get(name) for name in _MEMORY_SETTINGS}
    configure(_NO_SUCH_DEVICE, settings)
    configure(_NO_SUCH_DEVICE, dict.fromkeys(settings))
    if settings["limit"] is None:
        settings["limit"] = os.environ.get("OAKUM_LIMIT", "").strip() or None
    return {name: value for name, value in settings.items() if value is not None}


def _devices(policy: Policy) -> tuple[str, ...] | str | None:
    """The supervisor settles "all" and the default, since asking the driver takes a while."""
    if isinstance(policy.devices, str):
        return policy.devices
    named = current() if os.environ.get("OAKUM_DEVICE", "").strip() else preferred()
    devices = policy.devices or (named and (named,))
    if not devices:
        return None
    return tuple(str(device if policy.fallback else usable(device)) for device in devices)


def read_loader(name: str, value: object) -> object:
    if callable(value):
        if problem := why_unfit(value):
            raise ValueError(f"{name} must be a function of one argument, the device, {problem}")
        return value
    if isinstance(value, str) and (found := re.fullmatch(_NAMED, value)):
        module = found[1].removesuffix(".py")
        # A worker's __main__ is not the user's script.
        return (
            operator.attrgetter(found[2])(sys.modules[module])
            if module == "__main__"
            else f"{module}:{found[2]}"
        )
    raise ValueError(
        f'{name} must be a function of the device, or text such as "module:load", not {value!r:.80}.'
    )


def name_of(load: Any) -> str:
    """For messages and events: the function's name, or its file's if that says more."""
    if isinstance(load, str):
        return load
    named = getattr(load, "func", load)
    name = str(getattr(named, "__name__", type(named).__name__))
    if name not in ("<lambda>", "load"):
        return name
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    stem = inspect.getmodulename(file or "")
    return stem if stem and not stem.startswith("__") else "Service"


def _modules(preload: object) -> tuple[str, ...]:
    if preload is None:
        return ()
    listed = preload.split(",") if isinstance(preload, str) else preload
    names = [getattr(each, "__name__", each) for each in listed] if isinstance(listed, Iterable) else [None]
    if not all(isinstance(name, str) and re.fullmatch(_DOTTED, name.strip()) for name in names):
        raise ValueError(f"preload must be the names of modules, not {preload!r:.80}.")
    return tuple(str(name).strip() for name in names)


def _frameworks_among(modules: set[str]) -> tuple[str, ...]:
    """Unpickling the settings imports these before ``load`` runs, so importing them ahead changes nothing."""
    return tuple(sorted(name for name in modules if name.partition(".")[0] in forking.PRELOADABLE))
