"""``install()``: puts the frameworks that allow it on Oakum's pool."""

from oakum import _native
from oakum.core.errors import Unavailable
from oakum.frameworks import GPU_ARRAYS
from oakum.frameworks.cupy_hook import route_cupy
from oakum.memory import caches
from oakum.memory.settings import configure


def install(*, adopt: bool = False, **settings: object) -> None:
    """Makes CuPy allocate from Oakum's pool, whether it is imported before or after::

        oakum.install(limit="4GiB")

    The settings are those of ``configure``, for every device. Arrays that CuPy has already made stay where
    they are, outside the limit. PyTorch and JAX keep their own allocators, which the limit does not bind.
    Calling it again is harmless. It does not start the driver.
    """
    for name, value in {"adopt": adopt, "spill": settings.pop("spill", None)}.items():
        if value:
            raise Unavailable(
                f"install({name}={value!r}) would have to serve other libraries' allocations, which this "
                f"version of Oakum cannot do. Nothing was changed. Leave {name} out to route CuPy alone."
            )
    configure(None, settings)
    route_cupy(_native.allocate_at, _native.begin_capture, _empty_former_pool)
    for index in _native.active_gpus():
        _empty_former_pool(index)


def _empty_former_pool(index: int) -> None:
    """No allocation will ever reuse what CuPy's own pool has cached."""
    with caches.visiting(index) as started:
        if GPU_ARRAYS in started and GPU_ARRAYS.usage(index).cached:
            GPU_ARRAYS.empty_cache(index)
