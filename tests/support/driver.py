"""The CUDA driver through ctypes, real or simulated, for tests to set a scene behind Oakum's back.

Handles and addresses are plain integers. Calls act in the thread's current context: see ``context``.
"""

import contextlib
import ctypes
import functools
import threading
import time

LEGACY, PER_THREAD = 1, 2
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2
NO_ACCESS, READ, READ_WRITE = 0, 1, 3
PAGE = 2 << 20

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_callbacks = []  # The driver may call them at any later time.


class DriverError(Exception):
    def __init__(self, function, code):
        super().__init__(f"{function} returned {code}")
        self.code = code


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def status(function, *arguments):
    """Calls the exported symbol and returns its code. Integers go as 64 bits, which suits narrower ones."""
    wide = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
    return getattr(library(), function)(*wide)


def call(function, *arguments):
    if code := status(function, *arguments):
        raise DriverError(function, code)


def get(function, *arguments):
    """Calls with ``...`` in place of each integer or handle that comes back, and returns those."""
    values = [ctypes.c_uint64() if value is ... else None for value in arguments]
    call(function, *(a if v is None else ctypes.byref(v) for a, v in zip(arguments, values, strict=True)))
    results = [value.value for value in values if value is not None]
    return results[0] if len(results) == 1 else tuple(results)


def refusal(function, *arguments):
    """The code with which ``get`` fails, or 0."""
    try:
        get(function, *arguments)
    except DriverError as error:
        return error.code
    return 0


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"Still false after {timeout} s: {condition}"
        time.sleep(0.001)


def retain(index=0):
    """Starts the driver, and returns a new reference to that GPU's primary context."""
    call("cuInit", 0)
    return get("cuDevicePrimaryCtxRetain", ..., index)


def use(index=0):
    """Makes that GPU's context current for the rest of the thread, as a framework would."""
    handle = retain(index)
    call("cuCtxSetCurrent", handle)
    return handle


@contextlib.contextmanager
def context(index=0):
    """The same for a block. The context is destroyed afterwards, unless something else holds it."""
    handle = retain(index)
    call("cuCtxPushCurrent_v2", handle)
    try:
        yield handle
    finally:
        call("cuCtxPopCurrent_v2", None)
        call("cuDevicePrimaryCtxRelease_v2", index)


def current_device():
    """The index of the thread's current GPU, or None."""
    return None if refusal("cuCtxGetDevice", ...) else get("cuCtxGetDevice", ...)


def free_memory():
    return get("cuMemGetInfo_v2", ..., ...)[0]


def allocate(size):
    return get("cuMemAlloc_v2", ..., size)


def free(address):
    call("cuMemFree_v2", address)


def write(address, data):
    call("cuMemcpyHtoD_v2", address, bytes(data), len(data))


def read(address, size):
    """Waits for the legacy stream, and so not for non-blocking ones."""
    data = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH_v2", data, address, size)
    return data.raw


def fill(address, byte, size, stream=0):
    """Queues a memset."""
    call("cuMemsetD8Async", address, byte, size, stream)


def copy(to, source, size, stream=0):
    """Queues a copy on the device."""
    call("cuMemcpyDtoDAsync_v2", to, source, size, stream)


def create_stream(blocking=False):
    return get("cuStreamCreate", ..., 0 if blocking else 1)


def destroy_stream(stream):
    call("cuStreamDestroy_v2", stream)


def synchronize(stream=None):
    """Waits for a stream, or for the whole context."""
    if stream is None:
        call("cuCtxSynchronize")
    else:
        call("cuStreamSynchronize", stream)


def record_event(stream=0):
    event = get("cuEventCreate", ..., 2)
    call("cuEventRecord", event, stream)
    return event


def host_function(function):
    """``function()`` in the form that the driver calls."""
    _callbacks.append(HostFunction(lambda _: function()))
    return _callbacks[-1]


@contextlib.contextmanager
def held(stream):
    """Work queued on ``stream`` in this block waits for its end. Yields a function that lets go sooner.

    A real driver can block in unrelated calls meanwhile, such as the first launch of a kernel. So that a test
    then fails rather than hangs, the hold ends by itself after 20 s.
    """
    opened, passed = threading.Event(), threading.Event()
    in_time = []
    call(
        "cuLaunchHostFunc",
        stream,
        host_function(lambda: (in_time.append(opened.wait(20)), passed.set())),
        None,
    )
    try:
        yield opened.set
    finally:
        opened.set()
        passed.wait(20)
    assert all(in_time), "Something waited for the held stream."


class Graph:
    """``with Graph(stream) as graph:`` captures the block's work. Then ``launch()`` it, and ``destroy()``."""

    def __init__(self, stream, mode=GLOBAL):
        self.stream, self.mode = stream, mode

    def __enter__(self):
        call("cuStreamBeginCapture_v2", self.stream, self.mode)
        return self

    def __exit__(self, kind, error, traceback):
        if error is not None:
            refusal("cuStreamEndCapture", self.stream, ...)
            return
        self.graph = get("cuStreamEndCapture", self.stream, ...)
        self.executable = get("cuGraphInstantiateWithFlags", ..., self.graph, 0)

    def launch(self, stream=None):
        call("cuGraphLaunch", self.executable, self.stream if stream is None else stream)

    def destroy(self):
        call("cuGraphExecDestroy", self.executable)
        call("cuGraphDestroy", self.graph)


def page_properties(index=0, shareable=False):
    return (ctypes.c_int * 8)(1, shareable, 1, index)


def create_pages(size, index=0, shareable=False):
    """A handle to physical memory."""
    return get("cuMemCreate", ..., size, page_properties(index, shareable), 0)


def reserve(size):
    return get("cuMemAddressReserve", ..., size, 0, 0, 0)


def set_access(address, size, access, index=0):
    call("cuMemSetAccess", address, size, (ctypes.c_int * 3)(1, index, access), 1)


def map_pages(pages, size, address=None, access=READ_WRITE, index=0):
    """Maps at ``address``, or in a new reservation, and returns where."""
    address = reserve(size) if address is None else address
    call("cuMemMap", address, size, 0, pages, 0)
    set_access(address, size, access, index)
    return address
