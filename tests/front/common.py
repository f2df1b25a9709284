"""Foreign libraries for the simulator. cuda-bindings finds the driver's functions as frameworks do."""

import functools

import oakum
from support import driver

MIB = 1 << 20
OUT_OF_MEMORY = 2
ROUTES = ("plain", "pitched", "managed", "ordered", "own pool", "pages")


def ok(answer):
    code, *values = answer
    assert code == 0, code
    return values[0] if len(values) == 1 else values


def foreign(index=0):
    """cuda-bindings, with that GPU's context current."""
    from cuda.bindings import driver as cuda

    ok(cuda.cuInit(0))
    ok(cuda.cuCtxSetCurrent(ok(cuda.cuDevicePrimaryCtxRetain(index))))
    return cuda


def on_gpu(cuda, properties):
    kind = "allocType" if hasattr(properties, "allocType") else "type"
    setattr(properties, kind, cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED)
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    return properties


@functools.cache
def own_pool(cuda):
    return ok(cuda.cuMemPoolCreate(on_gpu(cuda, cuda.CUmemPoolProps())))


def take(cuda, route, size):
    """Asks for memory. Returns the driver's code, and a function that gives the memory back."""

    def free_in_order(address):
        ok(cuda.cuMemFreeAsync(address, 0))
        return cuda.cuStreamSynchronize(0)

    ask, free = {
        "plain": (lambda: cuda.cuMemAlloc(size), cuda.cuMemFree),
        "pitched": (lambda: cuda.cuMemAllocPitch(1000, size // 1024, 4), cuda.cuMemFree),
        "managed": (lambda: cuda.cuMemAllocManaged(size, 1), cuda.cuMemFree),
        "ordered": (lambda: cuda.cuMemAllocAsync(size, 0), free_in_order),
        "own pool": (lambda: cuda.cuMemAllocFromPoolAsync(size, own_pool(cuda), 0), free_in_order),
        "pages": (
            lambda: cuda.cuMemCreate(size, on_gpu(cuda, cuda.CUmemAllocationProp()), 0),
            cuda.cuMemRelease,
        ),
    }[route]
    code, made, *_ = ask()
    return int(code), lambda: ok(free(made))


def marked(cuda, size, mark):
    """A plain allocation that begins and ends with ``mark``."""
    address = int(ok(cuda.cuMemAlloc(size)))
    for place in (address, address + size - len(mark)):
        driver.write(place, mark)
    return address


def has_mark(address, size, mark):
    return driver.read(address, len(mark)) == driver.read(address + size - len(mark), len(mark)) == mark


def holders(index=0):
    """Live bytes by name, as the report has them."""
    named = oakum.report(index).as_dict()[f"cuda:{index}"]["holders"]
    return {name: figures["live"] for name, figures in named.items() if figures["live"]}
