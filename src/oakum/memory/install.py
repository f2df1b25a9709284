"""``install()``: takes charge of the whole process's GPU memory."""

from collections.abc import Mapping

from oakum import _native
from oakum.core.errors import Unavailable
from oakum.core.events import emit
from oakum.frameworks import GPU_ARRAYS
from oakum.frameworks.cupy_hook import announce_captures, route_cupy
from oakum.frameworks.libraries import imported_libraries
from oakum.memory import caches, counted, demands, notices
from oakum.memory.settings import after_changes, configure

_WAYS_OUT = "Call oakum.install() before importing any GPU library, or start the program with `oakum run`."

_has_warned = False


def install(*, adopt: bool = False, idle: float | str | None = None, **settings: object) -> None:
    """Holds every GPU library in this process to one limit. Call it before importing them::

        import oakum
        oakum.install(limit="4GiB")
        import torch

    Every library keeps its allocator and gets ordinary memory from the driver, which is counted: past
    ``limit`` the library raises its own out-of-memory error. With ``pool``, CuPy allocates from Oakum's pool.
    With ``adopt``, or ``spill``, all libraries' memory comes from there, so that it can spill and sleep.
    With ``idle`` the process leaves the card after so many quiet seconds, or with ``"needed"`` only for a
    neighbour, and its next CUDA call brings it back.

    The settings are those of ``configure``, for every device. Calling it again is harmless, and adoption
    stays on. It does not start the driver. If another library has already loaded the driver, it raises
    ``Unavailable`` for what it then cannot do. CuPy alone can still be routed and limited.
    """
    if not isinstance(adopt, bool):
        raise ValueError(f"adopt must be True or False, not {adopt!r}.")
    demands.check(settings)
    spills = demands.spills(settings)
    idle_seconds = demands.idle_seconds(idle)
    outcome = _native.take_charge(adopt=False)
    if idle_seconds and outcome != "no_driver" and not _native.has_gate():
        raise Unavailable(
            "install() comes too late for idle: another library has already used the NVIDIA driver. Nothing "
            f"was changed. {_WAYS_OUT.replace('`oakum run`', '`oakum run --idle`')}"
        )
    if outcome == "too_late":
        _refuse_what_needs_the_front(adopt, spills, settings)
    configure(None, settings)
    if outcome == "done" and (adopt or spills):  # Last, since it cannot be undone.
        notices.listen()
        _native.take_charge(adopt=True)
    if idle_seconds:
        _native.set_idle(idle_seconds)
    if outcome == "done" and _native.idle_setting():
        notices.listen()
    announce_captures(_native.begin_capture)
    # Legacy IPC refuses the pool's memory, so CuPy moves there only if a setting asks for that.
    if adopt or spills or demands.names_a_pool(settings):
        _route_cupy()
    if outcome == "too_late" and not _has_warned:
        after_changes.add(_limit_cupy_alone)
        _limit_cupy_alone()


def _route_cupy() -> None:
    route_cupy(_native.allocate_at, _used_by_own_blocks, _empty_former_pool)
    for index in _native.active_gpus():
        _empty_former_pool(index)


def _used_by_own_blocks(index: int) -> int:
    return _native.pool_memory(index)[0] - counted.adopted(index)


def _refuse_what_needs_the_front(adopt: bool, spills: bool, settings: Mapping[str, object]) -> None:
    imported = imported_libraries()
    if adopt or spills:
        wish = "spill other libraries' memory" if spills else "adopt other libraries' memory"
    elif demands.limits(settings) and imported != [GPU_ARRAYS.name]:
        wish = "hold other libraries to the limit"
    else:
        return
    suspects = f" (imported so far: {', '.join(imported)})" if imported else ""
    raise Unavailable(
        f"install() comes too late to {wish}: another library has already loaded the NVIDIA driver"
        f"{suspects}. Nothing was changed. {_WAYS_OUT}"
    )


def _limit_cupy_alone() -> None:
    """Once the driver has been loaded, the pool is the only way to hold CuPy to a limit."""
    global _has_warned
    if any(_native.pool_limit(index, 1) is not None for index in {0, *_native.active_gpus()}):
        _has_warned = True
        after_changes.discard(_limit_cupy_alone)
        _route_cupy()
        text = f"The driver was loaded first, so the limit holds only CuPy and Oakum's buffers. {_WAYS_OUT}"
        emit("partial_limit", None, "install", "too_late", text=text)


def _empty_former_pool(index: int) -> None:
    """No allocation will ever reuse what CuPy's own pool has cached."""
    with caches.visiting(index) as started:
        if GPU_ARRAYS in started and GPU_ARRAYS.usage(index).cached:
            GPU_ARRAYS.empty_cache(index)
