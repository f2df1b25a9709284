"""The types of a service's calls and options."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar

from oakum.devices.device import Device
from oakum.recovery.slots import Slots

if TYPE_CHECKING:  # So that a bare `Service` is a complete annotation, before Python 3.13 too.
    import typing_extensions

    P = typing_extensions.ParamSpec("P", default=...)
    R = typing_extensions.TypeVar("R", default=Any, covariant=True)
else:
    P, R = ParamSpec("P"), TypeVar("R", covariant=True)
Q = ParamSpec("Q")
T = TypeVar("T")

Loader = Callable[[Device], Any] | str
Size = int | str


class Options(TypedDict, total=False):
    devices: object
    workers: int
    standby: int
    concurrency: int
    timeout: float | None
    load_timeout: float | None
    idle: float | str | None
    queue: int
    queue_bytes: Size
    cpu_load: Loader | None
    preload: str | Iterable[str] | None
    warmup: tuple[Any, ...] | Callable[[Any], object] | str | None
    max_requests: int | None
    max_host_memory: Size | None

    slots: int | Slots | None
    fallback: bool | str | Iterable[str]
    cpu_slots: int | Slots | None
    wait: float | None
    cost: Callable[..., Any] | None
    split: str | Iterable[str] | None
    result_device: object
    retry: bool

    pool: str | None
    limit: Size | None
    reserve: Size | None
    spill: Size | None
    page_size: Size | None
    large_round_size: Size | None
    round_cutoff: int | None
