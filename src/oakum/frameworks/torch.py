"""PyTorch: its tensors and its caching allocator."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from oakum._native import CPU
from oakum.core.errors import Unavailable
from oakum.frameworks.adapter import Adapter, Switch, Usage
from oakum.frameworks.torch_settings import switches_of, thread_modes_of


class PyTorch(Adapter):
    name = "PyTorch"
    module_name = "torch"

    def owns(self, value: object) -> bool:
        return isinstance(value, self.module.Tensor)

    def join(self, arrays: Sequence[Any]) -> Any:
        return self.module.cat(list(arrays))

    def place_of(self, array: Any) -> int | None:
        return {"cpu": CPU, "cuda": array.device.index}.get(array.device.type)

    def move(self, array: Any, index: int) -> Any:
        if index == CPU:
            return array.cpu()
        if not self.module.backends.cuda.is_built():
            raise Unavailable(
                f"A tensor cannot move to cuda:{index}, because PyTorch {self.module.__version__} was built "
                "without CUDA. Install a CUDA build, or choose the CPU with OAKUM_DEVICE=cpu.",
                device=f"cuda:{index}",
            )
        return array.to(f"cuda:{index}")

    def switches(self, module: Any) -> dict[str, Switch]:
        return switches_of(module)

    def thread_modes(self) -> Callable[[], AbstractContextManager[object]]:
        return thread_modes_of(self.module)

    def device_text(self, spec: object) -> str | None:
        return str(spec) if isinstance(spec, self.module.device) else None

    def follow(self, index: int) -> AbstractContextManager[object] | None:
        # After switching back to a GPU that has no context, PyTorch remembers that GPU and stops asking CUDA.
        cuda = self.module.cuda
        return cuda.device(index) if cuda.is_initialized() and cuda.current_device() != index else None

    def started(self) -> bool:
        return bool(self.module.cuda.is_initialized())

    def usage(self, index: int) -> Usage:
        if self._is_pluggable():  # It keeps no statistics. The core still counts what it takes.
            return Usage(0, 0)
        statistics = self.module.cuda.memory_stats_as_nested_dict(index)
        live, held = (statistics[kind]["all"]["current"] for kind in ("allocated_bytes", "reserved_bytes"))
        return Usage(live, held - live)

    def empty_cache(self, index: int) -> None:
        # PyTorch can only empty every GPU's cache at once, so it is left alone unless this one has any.
        if self.usage(index).cached:
            self.module.cuda.empty_cache()

    def _is_pluggable(self) -> bool:
        return self.module.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync")


TORCH = PyTorch()
