"""What other libraries hold on a GPU: by the core's count of their driver calls, and by their own figures."""

from collections import Counter

from oakum import _native
from oakum.frameworks import Adapter
from oakum.frameworks.libraries import library_name

#: The rows of the core's count that are no library: the GPU's total, and the pool's pages.
TOTAL, POOL = "", "oakum"
POOL_NAME = "Oakum's pool"


def holder_name(holder: str) -> str:
    return POOL_NAME if holder == POOL else library_name(holder)


def by_library(index: int, *, pooled: bool | None = None) -> Counter[str]:
    """Bytes that each has been given: in all, or only those that are, or are not, from the pool."""
    held = Counter[str]()
    for _, holder, from_pool, size, _ in _native.holders(index):
        if size and holder not in (TOTAL, POOL) and pooled in (None, from_pool):
            held[library_name(holder)] += size
    return held


def peaks(index: int) -> Counter[str]:
    """The most that each has held outside the pool."""
    most = Counter[str]()
    for _, holder, from_pool, _, peak in _native.holders(index):
        if holder not in (TOTAL, POOL) and not from_pool:
            most[library_name(holder)] += peak
    return most


def adopted(index: int) -> int:
    """The part of the pool's ``used`` that other libraries hold."""
    return by_library(index, pooled=True).total()


def held_by_libraries(index: int, started: list[Adapter]) -> Counter[str]:
    """Live and cached. Where the core came too late to count, the frameworks still tell their own."""
    return by_library(index) | Counter({framework.name: sum(framework.usage(index)) for framework in started})


def binds_libraries() -> bool:
    """Whether other libraries are held to the limit."""
    return _native.front_mode() in ("count", "adopt")
