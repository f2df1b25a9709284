"""cuda-bindings is built from NVIDIA's headers, so it is an independent judge of our own declarations."""

import ctypes
import pathlib
import re
import subprocess

import pytest

from support import isolated

NATIVE = pathlib.Path(__file__).parents[2] / "native"
HEADERS = [NATIVE / "driver/cuda_types.hpp", NATIVE / "simulator/abi.hpp"]

# How our names for a family of constants begin, and how NVIDIA's do. Any other constant is an error code.
FAMILIES = {
    "PROCESS_STATE": "CU_PROCESS_STATE",
    "SUCCESS": "CUDA_SUCCESS",
    "ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT": "CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
    "ATTRIBUTE_POSIX_FILE_DESCRIPTOR": "CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED",
    "ATTRIBUTE_": "CU_DEVICE_ATTRIBUTE_",
    "STREAM_LEGACY": "CU_STREAM_LEGACY",
    "STREAM_PER_THREAD": "CU_STREAM_PER_THREAD",
    "STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "EVENT_": "CU_EVENT_",
    "HOST_ALLOC_": "CU_MEMHOSTALLOC_",
    "CAPTURE_": "CU_STREAM_CAPTURE_",
    "USER_OBJECT_": "CU_USER_OBJECT_",
    "GRAPH_": "CU_GRAPH_",
    "ALLOCATION_": "CU_MEM_ALLOCATION_",
    "LOCATION_": "CU_MEM_LOCATION_",
    "HANDLE_TYPE_": "CU_MEM_HANDLE_TYPE_",
    "ACCESS_READ_WRITE": "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
    "ACCESS_": "CU_MEM_ACCESS_FLAGS_PROT_",
    "GRANULARITY_": "CU_MEM_ALLOC_GRANULARITY_",
    "MEM_ATTACH_": "CU_MEM_ATTACH_",
    "MEMORY_TYPE_": "CU_MEMORYTYPE_",
    "IPC_": "CU_IPC_",
    "POOL_": "CU_MEMPOOL_ATTR_",
    "POINTER_": "CU_POINTER_ATTRIBUTE_",
    "PROC_ADDRESS_PER_THREAD_STREAM": "CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM",
    "PROC_ADDRESS_": "CU_GET_PROC_ADDRESS_",
    "": "CUDA_ERROR_",
}

# Our type: NVIDIA's, and for each of our fields, theirs.
TYPES = {
    "Address": ("CUdeviceptr", {}),
    "Allocation": ("CUmemGenericAllocationHandle", {}),
    "Device": ("CUdevice", {}),
    "Uuid": ("CUuuid", {}),
    "LockArguments": ("CUcheckpointLockArgs", {"milliseconds": "timeoutMs"}),
    "Location": ("CUmemLocation", {"type": "type", "id": "id"}),
    "AccessDescription": ("CUmemAccessDesc", {"location": "location", "flags": "flags"}),
    "AllocationProperties": (
        "CUmemAllocationProp",
        {
            "type": "type",
            "handle_types": "requestedHandleTypes",
            "location": "location",
            "windows_metadata": "win32HandleMetaData",
            "flags": "allocFlags",
        },
    ),
}


def bindings():
    from cuda.bindings import driver

    return driver


def their_name(ours):
    words = re.sub("(?<=.)(?=[A-Z])", "_", ours[1:]).upper()
    start = next(start for start in FAMILIES if words.startswith(start))
    return FAMILIES[start] + words.removeprefix(start)


def their_constants():
    names = dict(vars(bindings()))
    for kind in vars(bindings()).values():
        if isinstance(kind, type):
            names.update(getattr(kind, "__members__", {}))
    return names


def their_offset(kind, field):
    """Where the field lies, found by setting it in a struct of zeros."""
    cuda = bindings()
    struct = kind()
    old = getattr(struct, field)
    if hasattr(old, "getPtr"):
        return old.getPtr() - struct.getPtr()
    setattr(struct, field, type(old)(1) if hasattr(type(old), "__members__") else 1)
    return ctypes.string_at(struct.getPtr(), cuda.sizeof(kind)).index(1)


def compiled(expressions, folder):
    """What the compiler makes of each expression, given our headers."""
    lines = "".join(f'std::printf("%lld\\n", (long long){expression});' for expression in expressions)
    source = (
        f'#include <cstdio>\n#include "{HEADERS[1]}"\nusing namespace oakum::sim;\nint main() {{{lines}}}'
    )
    program = folder / "probe"
    subprocess.run(
        ["c++", "-std=c++20", "-x", "c++", "-", "-o", program], input=source, text=True, check=True
    )
    return dict(zip(expressions, map(int, subprocess.check_output([program]).split()), strict=True))


@pytest.mark.parametrize("header", HEADERS, ids=lambda header: header.name)
def test_every_constant_has_nvidias_value(header, tmp_path):
    names = re.findall(r"constexpr [\w: ]+ (k\w+) =", header.read_text())
    assert 0 < len(names) == header.read_text().count("constexpr")
    theirs = their_constants()
    assert compiled(names, tmp_path) == {name: int(theirs[their_name(name)]) for name in names}


def test_every_struct_has_nvidias_layout(tmp_path):
    structs = {name for header in HEADERS for name in re.findall(r"struct (\w+) \{", header.read_text())}
    assert structs <= set(TYPES)
    expected = {}
    for ours, (name, fields) in TYPES.items():
        kind = getattr(bindings(), name)
        expected[f"sizeof({ours})"] = bindings().sizeof(kind)
        expected |= {f"offsetof({ours}, {field})": their_offset(kind, fields[field]) for field in fields}
    assert compiled(list(expected), tmp_path) == expected


@isolated
def test_every_error_that_the_simulator_knows_has_nvidias_name():
    from support import driver

    known = {code for code in range(1000) if not driver.refusal("cuGetErrorName", code, ...)}
    assert known >= {2, 226, 700, 702, 710, *range(714, 720), 721, 810, 911}
    for code in known:
        assert (
            ctypes.string_at(driver.get("cuGetErrorName", code, ...)).decode()
            == bindings().CUresult(code).name
        )


def ok(answer):
    code, *values = answer
    assert code == 0
    return values[0] if len(values) == 1 else values


@isolated(gpus=2)
def test_cuda_bindings_maps_captures_and_copies_on_the_simulator():
    cuda, page = bindings(), 2 << 20
    ok(cuda.cuInit(0))
    context = ok(cuda.cuDevicePrimaryCtxRetain(ok(cuda.cuDeviceGet(1))))
    ok(cuda.cuCtxSetCurrent(context))
    assert int(ok(cuda.cuCtxGetDevice())) == 1

    properties, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (properties.location, access.location):
        location.type, location.id = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 1
    address = ok(cuda.cuMemAddressReserve(page, 0, 0, 0))
    ok(cuda.cuMemMap(address, page, 0, ok(cuda.cuMemCreate(page, properties, 0)), 0))
    ok(cuda.cuMemSetAccess(address, page, [access], 1))
    assert ok(cuda.cuMemGetInfo()) == [254 << 20, 256 << 20]

    stream = ok(cuda.cuStreamCreate(1))
    assert int(ok(cuda.cuStreamGetCtx(stream))) == int(context)
    ok(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    ok(cuda.cuMemsetD8Async(address, 5, 3, stream))
    status, _, graph, *_ = ok(cuda.cuStreamGetCaptureInfo(stream))
    assert status == cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    assert int(ok(cuda.cuStreamEndCapture(stream))) == int(graph)
    ok(cuda.cuGraphLaunch(ok(cuda.cuGraphInstantiate(graph, 0)), stream))
    ok(cuda.cuCtxSynchronize())

    data = bytearray(4)
    ok(cuda.cuMemcpyDtoH(data, address, 4))
    assert data == b"\5\5\5\0"


@isolated(env={"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": 1})
def test_a_client_built_for_per_thread_streams_gets_them():
    cuda = bindings()
    ok(cuda.cuInit(0))
    ok(cuda.cuCtxSetCurrent(ok(cuda.cuDevicePrimaryCtxRetain(0))))
    null, legacy, per_thread = (int(ok(cuda.cuStreamGetId(handle))) for handle in (0, 1, 2))
    assert legacy != null == per_thread
