"""Library handles that outlive threads: each is lent to one borrower at a time, and then kept."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from oakum import _native
from oakum.core.classification import Fault, classify
from oakum.memory import caches

T = TypeVar("T")


@contextlib.contextmanager
def handle(library: str, index: int, stream: object) -> Iterator[int]:
    """Lends the address of one of ``library``'s handles on that GPU, bound to ``stream``."""
    if not isinstance(library, str):
        raise TypeError(f'library must be a name such as "cublas", not {library!r}.')
    if not _native.library_loaded(library) and index != _native.CPU:
        _load(library.strip().lower())
    yield from _lend(index, lambda: _native.borrow_handle(library, index, stream))


class HandlePool(Generic[T]):
    """Handles of the user's own: ``create(index)`` makes one and ``destroy(handle)`` ends it."""

    def __init__(self, create: Callable[[int], T], destroy: Callable[[T], object]) -> None:
        self._pool = _native.HandlePool(create, destroy)

    @contextlib.contextmanager
    def borrow(self, index: int) -> Iterator[T]:
        yield from _lend(index, lambda: self._pool.borrow(index))

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():
            self._pool.close()


def _lend(index: int, borrow: Callable[[], _native.Loan]) -> Iterator[Any]:
    loan = _making_room(index, borrow)
    try:
        yield loan.value
    finally:
        loan.give_back()


def _making_room(index: int, borrow: Callable[[], _native.Loan]) -> _native.Loan:
    try:
        return borrow()
    except Exception as error:
        if classify(error) not in (Fault.out_of_memory, Fault.host_memory):
            raise
    caches.empty_cache(index)
    return borrow()


def _load(library: str) -> None:
    """NVIDIA's wheels are not on the loader's path. If there is none, the core says what is missing."""
    if "OAKUM_SIMULATOR_LEDGER" in os.environ:
        return  # The simulator's stand-ins are on the path, and NVIDIA's libraries cannot run on it.
    from cuda import pathfinder

    with contextlib.suppress(pathfinder.DynamicLibNotFoundError):
        pathfinder.load_nvidia_dynamic_lib("cublasLt" if library == "cublaslt" else library)
