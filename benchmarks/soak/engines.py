"""The work that requests ask for, done on a device, and its answers worked out apart from any device."""

import numpy as np

import oakum
from benchmarks.soak import machine

ROWS = 1 << 17
_WINDOW = 512
_FACTOR, _MODULUS = 2_654_435_761, (1 << 31) - 1


def some_rows(chance, most=64):
    """Close together, so that an engine without kernels has little to copy."""
    start = chance.randrange(ROWS - _WINDOW)
    return np.array([start + chance.randrange(_WINDOW) for _ in range(chance.randint(1, most))], np.int64)


def looked_up(rows, ticket):
    return np.array([int(row) * _FACTOR % _MODULUS + ticket for row in rows], np.int64)


def shifted(frame, ticket):
    return frame + np.uint8(ticket % 251)


def choose(preferred):
    """The name of the engine that does the most on this machine."""
    if machine.is_simulated():
        return "mapped" if preferred == "torch" and machine.has("cupy") else "copies"
    return next(filter(machine.has, (preferred, "cupy")), "copies")


def start(name, device):
    return ENGINES["copies" if device.type == "cpu" else name](device)


def _table():
    return np.arange(ROWS, dtype=np.int64) * _FACTOR % _MODULUS


class Copies:
    """Runs no kernel: values pass through the pool's memory, and the host does the arithmetic."""

    module = "numpy"

    def __init__(self, device):
        self.device = device
        self.table = oakum.shared_weights(self.build)

    def build(self):
        return _table()

    def look_up(self, rows, ticket):
        return self.table[self._through_the_device(rows)] + ticket

    def shift(self, frame, ticket):
        return self._through_the_device(frame) + np.uint8(ticket % 251)

    def kill_the_context(self):
        from oakum.testing import fault

        fault()

    def _through_the_device(self, array):
        buffer = oakum.allocate(array.nbytes, self.device)
        buffer.write(array)
        return np.frombuffer(buffer.read(), array.dtype).reshape(array.shape)


class Mapped(Copies):
    """CuPy cannot compute on the simulator, but its arrays can hold weights there, to be parked and woken."""

    module = "cupy"

    def build(self):
        import cupy

        buffer = oakum.allocate(ROWS * 8, self.device)
        buffer.write(_table())
        memory = cupy.cuda.UnownedMemory(buffer.ptr, buffer.size, buffer, self.device.index)
        return cupy.ndarray(ROWS, np.int64, cupy.cuda.MemoryPointer(memory, 0))

    def look_up(self, rows, ticket):
        rows = self._through_the_device(rows)
        first, count = int(rows.min()), int(np.ptp(rows)) + 1
        window = machine.read_at(self.device, self.table.data.ptr + 8 * first, 8 * count)
        return np.frombuffer(window, np.int64)[rows - first] + ticket


class CuPy(Copies):
    module = "cupy"

    def build(self):
        return oakum.to(_table(), self.device)

    def look_up(self, rows, ticket):
        return (self.table[oakum.to(rows, self.device)] + np.int64(ticket)).get()

    def shift(self, frame, ticket):
        return (oakum.to(frame, self.device) + np.uint8(ticket % 251)).get()


class PyTorch(Copies):
    module = "torch"

    def build(self):
        return self._tensor(_table())

    def look_up(self, rows, ticket):
        return (self.table[self._tensor(rows)] + ticket).cpu().numpy()

    def shift(self, frame, ticket):
        return (self._tensor(frame) + ticket % 251).cpu().numpy()

    def kill_the_context(self):
        """A device-side assert that nothing here waits for, so only the worker's own check can see it."""
        self.table[self._tensor(np.array([2 * ROWS]))]

    def _tensor(self, array):
        import torch

        return torch.tensor(array, device=str(self.device))


ENGINES = {"copies": Copies, "mapped": Mapped, "cupy": CuPy, "torch": PyTorch}
