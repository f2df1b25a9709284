"""GPU 0, straight through the driver, so that no allocator under test sees the harness."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

PAGE = 2 << 20
_NON_BLOCKING = 1


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorName(code, byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'').decode()} ({code})")


def _device() -> c_int:
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), 0)
    return device


def describe() -> dict[str, str]:
    """Makes no context."""
    device, name, total, version = _device(), ctypes.create_string_buffer(256), c_size_t(), c_int()
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceTotalMem_v2", byref(total), device)
    _call("cuDriverGetVersion", byref(version))
    cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return {"gpu": name.value.decode(), "gpu_memory": f"{total.value >> 20} MiB", "cuda": cuda}


class Card:
    def __init__(self) -> None:
        self._context = c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self._context), _device())
        self.bind_thread()

    def bind_thread(self) -> None:
        _call("cuCtxSetCurrent", self._context)

    def new_stream(self) -> c_void_p:
        stream = c_void_p()
        _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        return stream

    def synchronize(self) -> None:
        _call("cuCtxSynchronize")

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        _call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value


class Ballast:
    """Takes the rest of the card. Make it before the allocator under test has allocated anything."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._held: list[tuple[c_uint64, int]] = []  # Each block, and the free memory that it cost.
        self.capacity = card.free_bytes()

    def leave(self, size: int) -> int:
        """Leaves ``size`` bytes, or up to a page more, and returns how many. The allocator must be empty."""
        while self._held and self._available() < size:
            _call("cuMemFree_v2", self._held.pop()[0])
        # The first block stays through a search; only the small ones after it come and go.
        for keep in (size,) if self._held else (2 * size, size):
            if (excess := min(self._available() - keep, self._card.free_bytes()) // PAGE * PAGE) > 0:
                self._take(excess)
        return self._available()

    def _available(self) -> int:
        # Whatever an emptied allocator still holds is counted as memory that it was given.
        return max(self._card.free_bytes(), self.capacity - sum(cost for _, cost in self._held))

    def _take(self, size: int) -> None:
        block, before = c_uint64(), self._card.free_bytes()
        _call("cuMemAlloc_v2", byref(block), c_size_t(size))
        self._held.append((block, before - self._card.free_bytes()))
