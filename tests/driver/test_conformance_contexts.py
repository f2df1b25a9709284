"""Starting the driver, finding its functions, and the life of a primary context. The order matters."""

import ctypes

from support import driver, isolated
from support.conformance import expect, on_new_thread, run_checks
from support.driver import PAGE, call, get, refusal


def is_active():
    return bool(get("cuDevicePrimaryCtxGetState", 0, ..., ...)[1])


def look_up(name, version):
    return get("cuGetProcAddress_v2", name.encode(), ..., version, 0, ...)


def check_only_versions_errors_and_lookups_work_before_the_start():
    expect(refusal("cuDeviceGetCount", ...), 3)
    expect(refusal("cuCtxGetCurrent", ...), 3)
    expect(get("cuDriverGetVersion", ...) >= 12000, True)
    expect(ctypes.string_at(get("cuGetErrorName", 700, ...)), b"CUDA_ERROR_ILLEGAL_ADDRESS")
    expect(ctypes.string_at(get("cuGetErrorString", 2, ...)), b"out of memory")
    expect(refusal("cuGetErrorName", 12345, ...), 1)
    expect(look_up("cuInit", 12000)[0] != 0, True)


def check_a_version_picks_a_signature():
    expect(look_up("cuNoSuchFunction", 12000), (0, 1))
    expect(look_up("cuStreamGetId", 11000), (0, 2))
    expect(look_up("cuMemAlloc", 12000), look_up("cuMemAlloc", 3020))
    expect(look_up("cuStreamGetCaptureInfo", 11030) != look_up("cuStreamGetCaptureInfo", 10010), True)
    if get("cuDriverGetVersion", ...) >= 13000:
        expect(look_up("cuCtxSynchronize", 12000) != look_up("cuCtxSynchronize", 13000), True)


def check_only_functions_that_use_a_stream_have_a_per_thread_form():
    names = ("cuMemAlloc", "cuMemFree", "cuMemCreate", "cuMemAllocAsync", "cuMemsetD8")
    forms = [
        {get("cuGetProcAddress_v2", name.encode(), ..., 12000, flags, ...) for flags in (1, 2)}
        for name in names
    ]
    expect([len(each) for each in forms], [1, 1, 1, 2, 2])


def check_asking_about_a_gpu_makes_no_context():
    call("cuInit", 0)
    count = get("cuDeviceGetCount", ...)
    expect(get("cuDeviceGet", ..., 0), 0)
    expect(refusal("cuDeviceGet", ..., count), 101)
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuDeviceGetName", name, len(name), 0)
    call("cuDeviceGetUuid_v2", uuid, 0)
    expect((bool(name.value), any(uuid.raw)), (True, True))
    expect(get("cuDeviceTotalMem_v2", ..., 0) >= 256 << 20, True)
    expect([get("cuDeviceGetAttribute", ..., attribute, 0) for attribute in (41, 102, 103)], [1, 1, 1])
    expect(is_active(), False)


def check_most_calls_need_a_current_context():
    expect(get("cuCtxGetCurrent", ...), 0)
    expect(refusal("cuCtxGetDevice", ...), 201)
    expect(refusal("cuCtxPopCurrent_v2", ...), 201)
    expect(refusal("cuMemAlloc_v2", ..., 256), 201)
    expect(refusal("cuMemGetInfo_v2", ..., ...), 201)
    expect(refusal("cuStreamCreate", ..., 0), 201)
    expect(refusal("cuEventCreate", ..., 0), 201)


def check_the_last_release_destroys_the_context():
    expect(driver.retain(), driver.retain())
    expect(get("cuCtxGetCurrent", ...), 0)
    call("cuDevicePrimaryCtxRelease_v2", 0)
    expect(is_active(), True)
    call("cuDevicePrimaryCtxRelease_v2", 0)
    expect(is_active(), False)


def check_each_thread_has_its_own_stack_of_contexts():
    with driver.context() as context:
        expect(on_new_thread(lambda: get("cuCtxGetCurrent", ...)), 0)
        call("cuCtxPushCurrent_v2", context)
        call("cuCtxSetCurrent", None)  # Pops.
        expect(get("cuCtxGetCurrent", ...), context)
        call("cuCtxPushCurrent_v2", context)
        expect(get("cuCtxPopCurrent_v2", ...), context)
        expect(get("cuCtxGetDevice", ...), 0)
    expect(get("cuCtxGetCurrent", ...), 0)


def check_a_reset_keeps_the_handle_the_references_and_mapped_pages():
    context = driver.use()
    old_id = get("cuCtxGetId", context, ...)
    address = driver.map_pages(driver.create_pages(PAGE), PAGE)
    driver.write(address, b"kept")
    driver.synchronize()

    call("cuDevicePrimaryCtxReset_v2", 0)
    expect(is_active(), False)
    expect(refusal("cuCtxGetId", context, ...), 709)
    expect(refusal("cuMemGetInfo_v2", ..., ...), 709)
    expect(refusal("cuCtxPushCurrent_v2", context), 0)

    expect(driver.retain(), context)
    expect(get("cuCtxGetId", context, ...) != old_id, True)
    expect(driver.read(address, 4), b"kept")
    call("cuDevicePrimaryCtxRelease_v2", 0)
    expect(is_active(), True)
    call("cuDevicePrimaryCtxRelease_v2", 0)
    expect(is_active(), False)


@isolated(on=("simulator", "gpu"))
def test_contexts_conform():
    run_checks(globals())
