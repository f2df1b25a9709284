"""JAX: its arrays and its allocator, which never gives memory back."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from oakum._native import CPU
from oakum.core.errors import Unavailable
from oakum.frameworks.adapter import Adapter, Switch, Usage

_GPU = ("gpu", "cuda")
# A caller may use these to stay off the GPU, and each worker has its own device.
_PLACEMENT = ("jax_platforms", "jax_platform_name", "jax_default_device", "jax_cuda_visible_devices")


class Jax(Adapter):
    name = "JAX"
    module_name = "jax"

    def owns(self, value: object) -> bool:
        return isinstance(value, self.module.Array)

    def join(self, arrays: Sequence[Any]) -> Any:
        return self.module.numpy.concatenate(list(arrays))

    def place_of(self, array: Any) -> int | None:
        device, *others = array.devices()
        if others:
            return None
        return device.local_hardware_id if device.platform in _GPU else {"cpu": CPU}.get(device.platform)

    def move(self, array: Any, index: int) -> Any:
        if index == CPU:
            return self.module.device_put(array, self.module.local_devices(backend="cpu")[0])
        device = self._gpus().get(index)
        if device is None:
            raise Unavailable(
                f"An array cannot move to cuda:{index}, because JAX does not see that GPU. "
                "Install its CUDA plugin, or choose the CPU with OAKUM_DEVICE=cpu.",
                device=f"cuda:{index}",
            )
        return self.module.device_put(array, device)

    def switches(self, module: Any) -> dict[str, Switch]:
        config = module.config
        return {
            name: Switch(partial(_setting, config, name), partial(config.update, name))
            for name, value in config.values.items()
            if isinstance(value, int | float | str | None) and name not in _PLACEMENT
        }

    def keep_to(self, index: int, module: Any) -> None:
        """Left alone, it makes a context on every GPU and computes on the first."""
        if module.config.values.get("jax_cuda_visible_devices") == "all":
            module.config.update("jax_cuda_visible_devices", str(index))

    def device_text(self, spec: Any) -> str | None:
        if not isinstance(spec, self.module.Device):
            return None
        return f"cuda:{spec.local_hardware_id}" if spec.platform in _GPU else str(spec.platform)

    def started(self) -> bool:
        return bool(self._gpus())

    def usage(self, index: int) -> Usage:
        device = self._gpus().get(index)
        statistics = (device and device.memory_stats()) or {}
        live = statistics.get("bytes_in_use", 0)
        return Usage(live, max(0, statistics.get("pool_bytes", 0) - live))

    def _gpus(self) -> dict[int, Any]:
        # Every public way to ask would start JAX, which then takes most of each GPU.
        backend = sys.modules["jax._src.xla_bridge"]._backends.get("cuda")
        return {device.local_hardware_id: device for device in backend.local_devices()} if backend else {}


def _setting(config: Any, name: str) -> object:
    value = config.values[name]
    return getattr(value, "value", value)  # An enumeration's class would make the receiver import JAX.


JAX = Jax()
