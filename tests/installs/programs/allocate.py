"""Knows nothing of Oakum. Prints the driver's answers to asking for 8 MiB, and then for 32 MiB."""

import ctypes

cuda = ctypes.CDLL("libcuda.so.1")
context, block = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
print(*(cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size << 20)) for size in (8, 32)))
