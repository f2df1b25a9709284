import cupy
from stages import CHUNK, go_through


def compute():
    values = cupy.linspace(0, 1, 1 << 18).reshape(512, 512)
    return [float((values @ values).sum()), float(cupy.abs(cupy.fft.rfft2(values)).sum())]


go_through(compute, lambda step: cupy.ones(CHUNK, cupy.uint8), cupy.get_default_memory_pool().free_all_blocks)
