"""A kernel's bad store, and what is left of the context. The order matters."""

import ctypes

from oakum.testing.trouble import KERNELS
from support import driver, isolated
from support.conformance import expect, on_new_thread, run_checks
from support.driver import PAGE, call, get, refusal

ILLEGAL_ADDRESS = 700


def store(address, value):
    kernel = get("cuModuleGetFunction", ..., get("cuModuleLoadData", ..., KERNELS), b"oakum_store")
    values = ctypes.c_uint64(address), ctypes.c_uint32(value)
    parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)


def check_a_bad_module_harms_nothing():
    expect(refusal("cuModuleLoadData", ..., b"not a program") != 0, True)
    expect(refusal("cuModuleGetFunction", ..., get("cuModuleLoadData", ..., KERNELS), b"absent"), 500)
    address = driver.allocate(4)
    store(address, 0x04030201)
    expect(driver.read(address, 4), b"\1\2\3\4")


def check_a_store_into_read_only_pages_faults_for_good():
    stream, event = driver.create_stream(), driver.record_event()
    store(driver.map_pages(driver.create_pages(PAGE), PAGE, access=driver.READ), 1)
    expect(refusal("cuCtxSynchronize"), ILLEGAL_ADDRESS)
    expect(refusal("cuMemAlloc_v2", ..., 256), ILLEGAL_ADDRESS)
    expect(refusal("cuMemGetInfo_v2", ..., ...), ILLEGAL_ADDRESS)
    expect(refusal("cuStreamQuery", 0), ILLEGAL_ADDRESS)
    expect(refusal("cuEventQuery", event), ILLEGAL_ADDRESS)
    expect(on_new_thread(lambda: refusal("cuStreamQuery", stream)), ILLEGAL_ADDRESS)


def check_a_faulted_context_can_still_be_named():
    expect(get("cuDevicePrimaryCtxGetState", 0, ..., ...)[1], 1)
    expect(refusal("cuCtxPushCurrent_v2", get("cuCtxGetCurrent", ...)), 0)
    expect(refusal("cuCtxPopCurrent_v2", ...), 0)


def check_a_reset_does_not_repair_it():
    expect(refusal("cuDevicePrimaryCtxReset_v2", 0), 0)
    expect(refusal("cuDevicePrimaryCtxRetain", ..., 0) != 0, True)


@isolated(on=("simulator", "gpu"))
def test_faults_conform():
    driver.use()
    run_checks(globals())
