"""Allocating and dropping 4 KiB from Python, by each library's most direct call."""

import timeit
from collections.abc import Iterator

from benchmarks.records import Job, Row

CASE = "4 KiB"
CALLS = 40_000
REPEATS = 9

_RMM = (
    "import rmm; resource = rmm.mr.{}(rmm.mr.CudaMemoryResource(), 64 << 20);"
    "allocate, free = resource.allocate, resource.deallocate"
)
# The setup binds local names, so that no attribute lookup is timed.
CODE = {
    "oakum": ("import oakum; oakum.set_default(oakum.gpu(0)); allocate = oakum.allocate", "allocate(4096)"),
    "cupy": ("import cupy; allocate = cupy.get_default_memory_pool().malloc", "allocate(4096)"),
    "pytorch": (
        "import torch; torch.cuda.init(); stream = torch.cuda.current_stream().cuda_stream;"
        "allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc;"
        "free = torch._C._cuda_cudaCachingAllocator_raw_delete",
        "free(allocate(4096, stream))",
    ),
    "rmm-pool": (_RMM.format("PoolMemoryResource"), "free(allocate(4096), 4096)"),
    "rmm-arena": (_RMM.format("ArenaMemoryResource"), "free(allocate(4096), 4096)"),
}


def allocate_and_drop(job: Job) -> Iterator[Row]:
    setup, statement = CODE[job.allocators[0]]
    # The statement also ends the setup, so that a pool's first allocation is not timed.
    seconds = timeit.repeat(statement, f"{setup}; {statement}", number=CALLS, repeat=REPEATS + 1)
    yield Row(job.allocators[0], CASE, [1e9 * each / CALLS for each in seconds[1:]])
