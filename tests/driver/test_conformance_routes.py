"""The other ways to get memory: pitched, managed, stream-ordered and host pages, and what a pointer tells."""

import ctypes

from support import driver, isolated
from support.conformance import expect, run_checks
from support.driver import PAGE, call, get, refusal

MIB = 1 << 20
THRESHOLD, RESERVED, USED = 4, 5, 7
CONTEXT, IS_MANAGED, RANGE_START, RANGE_SIZE = 1, 8, 11, 12


def pool_figures(pool):
    return tuple(get("cuMemPoolGetAttribute", pool, figure, ...) for figure in (RESERVED, USED))


def attributes(address, *names):
    return tuple(get("cuPointerGetAttribute", ..., name, address) for name in names)


def check_rows_are_padded_to_512_bytes():
    address, pitch = get("cuMemAllocPitch_v2", ..., ..., 1000, 10, 4)
    expect(pitch, 1024)
    expect(get("cuMemGetAddressRange_v2", ..., ..., address + 5000), (address, 10240))
    expect(refusal("cuMemAllocPitch_v2", ..., ..., 1000, 10, 3), 1)
    driver.free(address)


def check_the_host_can_use_managed_memory():
    address = get("cuMemAllocManaged", ..., PAGE, 1)
    ctypes.memmove(address, b"both", 4)
    expect(driver.read(address, 4), b"both")
    expect(attributes(address, IS_MANAGED), (1,))
    expect(refusal("cuMemAllocManaged", ..., PAGE, 0), 1)
    driver.free(address)


def check_the_default_pool_gives_memory_back_at_a_wait():
    stream, pool = driver.create_stream(), get("cuDeviceGetDefaultMemPool", ..., 0)
    expect(get("cuDeviceGetMemPool", ..., 0), pool)
    address = get("cuMemAllocAsync", ..., 3 * MIB, stream)
    expect(pool_figures(pool), (32 * MIB, 3 * MIB))
    call("cuMemFreeAsync", address, stream)
    expect(pool_figures(pool)[0], 32 * MIB)
    driver.synchronize(stream)
    expect(pool_figures(pool), (0, 0))
    expect(refusal("cuMemPoolDestroy", pool), 1)


def check_a_pool_keeps_memory_up_to_its_threshold_until_trimmed():
    stream = driver.create_stream()
    pool = get("cuMemPoolCreate", ..., (ctypes.c_int * 22)(1, 0, 1, 0))
    call("cuMemPoolSetAttribute", pool, THRESHOLD, ctypes.byref(ctypes.c_uint64(2**64 - 1)))
    address = get("cuMemAllocFromPoolAsync", ..., 40 * MIB, pool, stream)
    call("cuMemFreeAsync", address, stream)
    driver.synchronize(stream)
    expect(pool_figures(pool), (64 * MIB, 0))
    call("cuMemPoolTrimTo", pool, 0)
    expect(pool_figures(pool), (0, 0))
    call("cuMemPoolDestroy", pool)


def check_either_free_takes_either_kind_of_allocation():
    address = get("cuMemAllocAsync_ptsz", ..., MIB, 0)
    driver.synchronize()
    expect(refusal("cuMemFree_v2", address), 0)
    expect(refusal("cuMemFreeAsync_ptsz", driver.allocate(MIB), 0), 0)
    driver.synchronize()


def check_host_pages_can_back_a_gpu_address():
    node = max(0, ctypes.c_int(get("cuDeviceGetAttribute", ..., 134, 0)).value)
    pages = get("cuMemCreate", ..., PAGE, (ctypes.c_int * 8)(1, 0, 3, node), 0)
    address = driver.map_pages(pages, PAGE)
    driver.fill(address, ord("h"), PAGE)
    expect(driver.read(address + PAGE - 2, 2), b"hh")
    properties = (ctypes.c_int * 8)()
    call("cuMemGetAllocationPropertiesFromHandle", properties, pages)
    expect(properties[2], 3)


def check_a_mapping_gives_its_handle_again():
    pages = driver.create_pages(PAGE)
    address = driver.map_pages(pages, PAGE)
    expect(get("cuMemRetainAllocationHandle", ..., address + 100), pages)
    call("cuMemRelease", pages)
    driver.write(driver.map_pages(pages, PAGE), b"twin")
    expect(driver.read(address, 4), b"twin")
    expect(refusal("cuMemRetainAllocationHandle", ..., driver.allocate(PAGE)), 1)


def check_a_pointer_tells_its_context_and_range():
    plain = driver.allocate(3 * PAGE)
    context = get("cuCtxGetCurrent", ...)
    expect(attributes(plain + PAGE, CONTEXT, RANGE_START, RANGE_SIZE), (context, plain, 3 * PAGE))
    reserved = driver.reserve(4 * PAGE)
    mapped = driver.map_pages(driver.create_pages(PAGE), PAGE, reserved + PAGE)
    expect(attributes(mapped, CONTEXT, RANGE_START, RANGE_SIZE), (0, reserved, 4 * PAGE))


def check_only_the_plural_query_accepts_an_unknown_pointer():
    owner = ctypes.c_uint64(7)
    unknown = ctypes.addressof(owner)
    expect(refusal("cuPointerGetAttribute", ..., CONTEXT, unknown), 1)
    call("cuPointerGetAttributes", 1, (ctypes.c_int * 1)(CONTEXT), (ctypes.c_void_p * 1)(unknown), unknown)
    expect(owner.value, 0)


def check_legacy_ipc_takes_plain_memory_only():
    handle = ctypes.create_string_buffer(64)
    expect(refusal("cuIpcGetMemHandle", handle, driver.allocate(PAGE)), 0)
    expect(refusal("cuIpcGetMemHandle", handle, driver.map_pages(driver.create_pages(PAGE), PAGE)), 1)


def check_a_created_context_takes_its_memory_with_it():
    primary, kept = get("cuCtxGetCurrent", ...), driver.allocate(PAGE)
    created = get("cuCtxCreate_v2", ..., 0, 0)
    expect(get("cuCtxGetCurrent", ...), created)
    address = driver.allocate(PAGE)
    expect(attributes(address, CONTEXT), (created,))
    call("cuCtxDestroy_v2", created)
    expect(get("cuCtxGetCurrent", ...), primary)
    expect(refusal("cuPointerGetAttribute", ..., CONTEXT, address), 1)
    driver.free(kept)


@isolated(on=("simulator", "gpu"))
def test_routes_conform():
    driver.use()
    run_checks(globals())


@isolated(memory="64MiB")
def test_host_pages_and_managed_memory_take_none_of_the_card():
    from oakum.testing import simulator

    driver.use()
    pages = get("cuMemCreate", ..., 128 * MIB, (ctypes.c_int * 8)(1, 0, 3, 0), 0)
    get("cuMemAllocManaged", ..., 128 * MIB, 1)
    assert (driver.free_memory(), simulator.live("host_page_bytes")) == (64 * MIB, 128 * MIB)
    call("cuMemRelease", pages)
    assert simulator.live("host_page_bytes") == 0
    assert refusal("cuMemAllocAsync", ..., 65 * MIB, 0) == 2


@isolated(gpus=2)
def test_peer_access_opens_another_gpus_plain_memory():
    first = driver.use(0)
    address = driver.allocate(PAGE)
    second = driver.use(1)
    assert refusal("cuCtxDisablePeerAccess", first) == 705
    assert [refusal("cuCtxEnablePeerAccess", peer, 0) for peer in (first, first, second)] == [0, 704, 101]
    driver.write(address, b"peer")
    assert driver.read(address, 4) == b"peer"
