"""Plain, pinned, virtual and shared memory."""

import ctypes
import os
import subprocess
import sys

from support import driver, isolated
from support.conformance import expect, run_checks
from support.driver import PAGE, call, get, refusal

READER = """
import sys
from support import driver
driver.use()
pages = driver.get("cuMemImportFromShareableHandle", ..., int(sys.argv[1]), 1)
print(driver.read(driver.map_pages(pages, driver.PAGE, access=driver.READ), 7).decode())
"""


def check_running_out_of_memory_harms_nothing():
    free, total = get("cuMemGetInfo_v2", ..., ...)
    expect(0 < free <= total, True)
    too_much = (total // PAGE + 1) * PAGE
    expect(refusal("cuMemAlloc_v2", ..., too_much), 2)
    expect(refusal("cuMemCreate", ..., too_much, driver.page_properties(), 0), 2)
    address = driver.allocate(100)
    expect(address % 256, 0)
    driver.write(address, b"fine")
    expect(driver.read(address, 4), b"fine")
    driver.free(address)


def check_bad_sizes_and_addresses_are_refused():
    expect(refusal("cuMemAlloc_v2", ..., 0), 1)
    address = driver.allocate(PAGE)
    expect(refusal("cuMemsetD8Async", address, 0, PAGE + 1, 0), 1)
    expect(refusal("cuMemFree_v2", address + 512), 1)
    driver.free(address)
    expect(refusal("cuMemFree_v2", address), 1)
    expect(refusal("cuMemFree_v2", 0), 0)


def check_copies_and_memsets_move_the_right_bytes():
    address = driver.allocate(16)
    call("cuMemsetD32_v2", address, 0x64636261, 4)
    driver.fill(address + 1, ord("-"), 2)
    driver.copy(address + 10, address, 4)
    expect(driver.read(address, 16), b"a--dabcdaba--dcd")
    driver.free(address)


def check_copies_of_pinned_memory_are_queued():
    stream, address, pinned = driver.create_stream(), driver.allocate(4), get("cuMemHostAlloc", ..., 8, 1)
    ctypes.memmove(pinned, b"old!....", 8)
    with driver.held(stream):
        call("cuMemcpyHtoDAsync_v2", address, pinned, 4, stream)
        call("cuMemcpyDtoHAsync_v2", pinned + 4, address, 4, stream)
        expect(ctypes.string_at(pinned, 8), b"old!....")
        ctypes.memmove(pinned, b"new!", 4)
    driver.synchronize(stream)
    expect(ctypes.string_at(pinned, 8), b"new!new!")
    call("cuMemFreeHost", pinned)


def check_pages_come_in_multiples_of_2_mib():
    expect(get("cuMemGetAllocationGranularity", ..., driver.page_properties(), 0), PAGE)
    expect(refusal("cuMemCreate", ..., PAGE // 2, driver.page_properties(), 0), 1)
    address = driver.reserve(1 << 40)
    expect(address % PAGE, 0)
    call("cuMemAddressFree", address, 1 << 40)


def check_a_handle_maps_whole_and_only_on_free_addresses():
    pages, address = driver.create_pages(2 * PAGE), driver.reserve(4 * PAGE)
    expect(refusal("cuMemMap", address, PAGE, 0, pages, 0), 801)
    expect(refusal("cuMemMap", address, PAGE, PAGE, pages, 0), 801)
    driver.map_pages(pages, 2 * PAGE, address)
    expect(refusal("cuMemMap", address + PAGE, 2 * PAGE, 0, pages, 0), 1)


def check_handles_of_mixed_size_join_up_and_unmap_together():
    address = driver.reserve(5 * PAGE)
    sizes = {0: PAGE, PAGE: 3 * PAGE, 4 * PAGE: PAGE}
    for offset, size in sizes.items():
        pages = driver.create_pages(size)
        call("cuMemMap", address + offset, size, 0, pages, 0)
        call("cuMemRelease", pages)  # The mapping keeps the memory.
    driver.set_access(address, 5 * PAGE, driver.READ_WRITE)
    driver.fill(address, ord("."), 5 * PAGE)
    driver.write(address + PAGE - 2, b"seam")
    expect(driver.read(address + PAGE - 3, 6), b".seam.")
    expect(get("cuMemGetAddressRange_v2", ..., ..., address + 2 * PAGE), (address + PAGE, 3 * PAGE))
    call("cuMemUnmap", address, 5 * PAGE)
    expect(refusal("cuMemcpyDtoH_v2", ctypes.create_string_buffer(1), address, 1), 1)
    call("cuMemAddressFree", address, 5 * PAGE)


def check_contents_follow_the_handle():
    pages = driver.create_pages(PAGE)
    first, second = driver.map_pages(pages, PAGE), driver.map_pages(pages, PAGE, access=driver.READ)
    driver.write(first, b"same")
    expect(driver.read(second, 4), b"same")
    call("cuMemUnmap", first, PAGE)
    call("cuMemUnmap", second, PAGE)
    expect(driver.read(driver.map_pages(pages, PAGE), 4), b"same")


def check_unmapping_does_not_wait_for_other_work():
    stream, address = driver.create_stream(), driver.map_pages(driver.create_pages(PAGE), PAGE)
    with driver.held(stream):
        call("cuMemUnmap", address, PAGE)
        expect(refusal("cuStreamQuery", stream), 600)


def check_a_descriptor_keeps_memory_alive_for_another_process():
    expect(refusal("cuMemExportToShareableHandle", ..., driver.create_pages(PAGE), 1, 0), 1)
    pages = driver.create_pages(PAGE, shareable=True)
    address = driver.map_pages(pages, PAGE)
    driver.write(address, b"weights")
    driver.synchronize()
    descriptor = get("cuMemExportToShareableHandle", ..., pages, 1, 0)
    call("cuMemUnmap", address, PAGE)
    call("cuMemRelease", pages)
    command = [sys.executable, "-c", READER, str(descriptor)]
    expect(subprocess.check_output(command, pass_fds=[descriptor], text=True), "weights\n")
    os.close(descriptor)


@isolated(on=("simulator", "gpu"))
def test_memory_conforms():
    driver.use()
    run_checks(globals())
