"""What replicas and actors have in common: whose option is whose, and a service on the assigned GPUs."""

import inspect
import logging
import os
from dataclasses import dataclass
from typing import Any

import ray

from oakum.core.errors import Unavailable
from oakum.devices.device import Device, cpu, gpu
from oakum.service import settings
from oakum.service.client.service import Loader, Service

# With this set, Ray leaves every GPU visible, and only tells the actor which are its own.
_ALL_VISIBLE = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True, slots=True)
class Blueprint:
    """A service's checked settings, on their way to an actor."""

    load: Loader
    options: dict[str, Any]
    name: str
    lanes: int
    """How many requests its workers on one device run at once."""
    queue_bytes: int

    def start(self) -> Service:
        """Returns once it has loaded. One that is degraded will do, since it answers."""
        service = Service(self.load, devices=_assigned_devices(), **self.options)
        try:
            service.wait_ready()
        except Unavailable as error:
            if not service.health().ok:
                service.close(0)
                raise
            logging.getLogger("oakum").warning("%s starts degraded. %s", self.name, error)
        return service


def take_blueprint(load: Loader, options: dict[str, Any]) -> Blueprint:
    """Takes the service's options out of ``options``. A wrong one raises here, and not on some far node."""
    if "devices" in options:
        raise ValueError("devices cannot be set, because Ray chooses them. Say how many with num_gpus.")
    own = {name: options.pop(name) for name in settings.OPTIONS if name in options}
    arguments = inspect.signature(Service).bind(load, devices=[cpu()], **own)
    arguments.apply_defaults()
    checked = settings.read_settings(**arguments.arguments)
    plan = checked.plan
    return Blueprint(load, own, plan.name, plan.workers * plan.concurrency, plan.queue_bytes)


def _assigned_devices() -> list[Device]:
    """An actor that was given no GPU must keep off those that it can see."""
    assigned = ray.get_gpu_ids()
    if os.environ.get(_ALL_VISIBLE, "").strip().lower() in ("", "0", "false"):
        return [gpu(index) for index in range(len(assigned))] or [cpu()]
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return [gpu(visible.index(str(name)) if visible else int(name)) for name in assigned] or [cpu()]
