"""Mistakes that a real driver lets pass, or punishes only now and then, end the process on the simulator."""

import signal

import pytest

from support import run_python

SCENE = """
import ctypes, os, threading
from oakum.testing import simulator
from support.driver import *
use(0)
stream, event, block = create_stream(), record_event(), allocate(PAGE)
pinned = get("cuMemHostAlloc", ..., 64, 1)
mapped = map_pages(create_pages(PAGE), PAGE)
cublas, handle = ctypes.CDLL("libcublas.so.13"), ctypes.c_void_p()
cublas.cublasCreate_v2(ctypes.byref(handle))
libc = ctypes.CDLL(None)
"""

WRONG_CONTEXT = "wrong context"
STALE = "was destroyed, went with its context, or never existed"
BUSY = "queued work on GPU 0 still uses"
ENDING = "during exit, or from a thread-local destructor"

# cuInit(0) makes a valid destructor, whose argument is null.
MISTAKES = {
    "free on another GPU": ("use(1); free(block)", "cuMemFree_v2", WRONG_CONTEXT),
    "free with no context": ("call('cuCtxSetCurrent', 0); free(block)", "cuMemFree_v2", WRONG_CONTEXT),
    "free pinned on another GPU": ("use(1); call('cuMemFreeHost', pinned)", "cuMemFreeHost", WRONG_CONTEXT),
    "copy on another GPU": ("use(1); read(mapped, 1)", "cuMemcpyDtoH_v2", WRONG_CONTEXT),
    "another GPU's stream": ("use(1); fill(allocate(1), 0, 1, stream)", "cuMemsetD8Async", WRONG_CONTEXT),
    "another GPU's event": ("use(1); call('cuEventRecord', event, 0)", "cuEventRecord", WRONG_CONTEXT),
    "destroy on another GPU": ("use(1); destroy_stream(stream)", "cuStreamDestroy_v2", WRONG_CONTEXT),
    "another GPU's handle": ("use(1); cublas.cublasDestroy_v2(handle)", "cublasDestroy_v2", WRONG_CONTEXT),
    "destroyed stream": ("destroy_stream(stream); synchronize(stream)", "cuStreamSynchronize", STALE),
    "event after a reset": (
        "call('cuDevicePrimaryCtxReset_v2', 0); use(0); call('cuEventQuery', event)",
        "cuEventQuery",
        STALE,
    ),
    "handle after a reset": (
        "call('cuDevicePrimaryCtxReset_v2', 0); use(0); cublas.cublasDestroy_v2(handle)",
        "cublasDestroy_v2",
        STALE,
    ),
    "double release": (
        "pages = create_pages(PAGE); call('cuMemRelease', pages); call('cuMemRelease', pages)",
        "cuMemRelease",
        "was released",
    ),
    "unmap under work": (
        "simulator.hold(stream); fill(mapped + 9, 0, 1, stream); call('cuMemUnmap', mapped, PAGE)",
        "cuMemUnmap",
        BUSY,
    ),
    "protect under work": (
        "simulator.hold(stream); fill(mapped, 0, 1, stream); set_access(mapped, PAGE, READ)",
        "cuMemSetAccess",
        BUSY,
    ),
    "replay over unmapped memory": (
        "with Graph(stream) as graph: fill(mapped, 0, 1, stream)\n"
        "call('cuMemUnmap', mapped, PAGE); graph.launch()",
        "cuGraphLaunch",
        "freed or unmapped",
    ),
    "call from a host function": (
        "call('cuLaunchHostFunc', stream, host_function(free_memory), 0); synchronize()",
        "cuMemGetInfo_v2",
        "from a host function",
    ),
    "call after a fork": (
        "free_memory() if os.fork() == 0 else os.kill(os.getpid(), os.WTERMSIG(os.wait()[1]))",
        "cuMemGetInfo_v2",
        "forked child",
    ),
    "call during exit": ("libc.__cxa_atexit(library().cuInit, None, None)", "cuInit", ENDING),
    "call from a thread-local destructor": (
        "def work(): libc.__cxa_thread_atexit_impl(library().cuInit, None, library().cuInit); use(0)\n"
        "threading.Thread(target=work).start(); threading.Event().wait(30)",
        "cuInit",
        ENDING,
    ),
    "misspelt function": ("simulator.fail('cuMemCraete')", "oakum_sim_fail", 'no function "cuMemCraete"'),
    "misspelt kind": ("simulator.live('event')", "oakum_sim_live", '"event" is not a kind'),
}


def test_the_scene_alone_is_no_mistake():
    assert run_python(SCENE, gpus=2).stderr == ""


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_aborts_and_is_named(mistake):
    code, function, reason = MISTAKES[mistake]
    done = run_python(SCENE + code, gpus=2, check=False)
    assert done.returncode == -signal.SIGABRT, done.stderr
    assert f"oakum simulator: misuse of {function}: " in done.stderr
    assert reason in done.stderr


@pytest.mark.parametrize("change", ["set_access(mapped, PAGE, READ)", "call('cuMemUnmap', mapped, PAGE)"])
def test_pages_are_really_protected(change):
    code = f"ctypes.memset(mapped, 1, 1); print('written', flush=True); {change}; ctypes.memset(mapped, 1, 1)"
    done = run_python(SCENE + code, gpus=1, check=False)
    assert (done.returncode, done.stdout) == (-signal.SIGSEGV, "written\n")
