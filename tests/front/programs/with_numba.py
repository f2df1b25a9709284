import numpy as np
from numba import cuda
from stages import CHUNK, go_through

np.row_stack = np.vstack  # numba-cuda cannot compile without this name, which NumPy has dropped.


@cuda.jit
def square(values):
    place = cuda.grid(1)
    values[place] *= values[place]


def compute():
    values = cuda.to_device(np.linspace(0, 1, 1 << 20))
    square[1 << 12, 1 << 8](values)
    return [float(values.copy_to_host().sum())]


go_through(
    compute,
    lambda step: cuda.device_array(CHUNK, np.uint8),
    lambda: cuda.current_context().memory_manager.deallocations.clear(),
)
