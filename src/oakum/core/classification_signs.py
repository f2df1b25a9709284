"""How each library says that memory ran out or that the context died. Patterns compile on first use."""


def _any(*patterns: str) -> str:
    return "(?i)" + "|".join(patterns)


# Classes

LIBRARIES = frozenset({
    "ctranslate2", "cuda", "cudf", "cupy", "cupy_backends", "cupyx", "dlib", "_dlib_pybind11", "jax",
    "jaxlib", "mxnet", "numba", "numba_cuda", "onnxruntime", "pycuda", "rmm", "tensorflow", "torch", "triton",
    "xgboost",
})  # fmt: skip

# These carry users' own text, such as a key or a file name, so they are read only if a library derived them.
EVERYDAY_ERRORS = (
    ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, OSError,
    SyntaxError, TypeError, ValueError, Warning,
)  # fmt: skip

# JAX raises some of XLA's failures as a plain ValueError.
XLA_STATUS = r"(?:RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN): "

ALLOCATOR_ERRORS = frozenset({("torch", "OutOfMemoryError"), ("cupy", "OutOfMemoryError")})

# Codes

OUT_OF_MEMORY_CODE = 2
FATAL_CODES = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})

CODE_ATTRIBUTES = {
    ("torch", "AcceleratorError"): "error_code",
    ("cupy_backends", "CUDARuntimeError"): "status",
    ("cupy_backends", "CUDADriverError"): "status",
    ("numba", "CudaAPIError"): "code",
    ("numba_cuda", "CudaAPIError"): "code",
}

CODE = _any(
    r"\[(\d{1,4})\] Call to cu",  # Numba
    r"\bCUDA (?:failure|(?:runtime |driver )?error(?: code)?)[ :=(]{1,3}(\d{1,4})\b",  # ONNX Runtime, PyTorch
    r"Error while calling (?:cuda|cu(?-i:[A-Z])).{0,400}? code: (\d{1,4}), reason",  # dlib
    r"Triton Error \[CUDA\]: (\d{1,4})\b",
)

# Text. A phrase that opens a quotation is somebody's data, not a library's verdict.

_UNQUOTED = r"(?<!['\"])"

FATAL = _any(
    r"CUDA_ERROR_(?:CONTAINED|ILLEGAL_ADDRESS|LAUNCH_TIMEOUT|ASSERT|HARDWARE_STACK_ERROR|ILLEGAL_INSTRUCTION"
    r"|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE|INVALID_PC|LAUNCH_FAILED|TENSOR_MEMORY_LEAK"
    r"|MPS_CLIENT_TERMINATED|EXTERNAL_DEVICE|(?:ECC|NVLINK)_UNCORRECTABLE)\b",
    r"cudaError(?:Contained|IllegalAddress|LaunchTimeout|Assert|HardwareStackError|IllegalInstruction"
    r"|MisalignedAddress|InvalidAddressSpace|InvalidPc|LaunchFailure|TensorMemoryLeak|MpsClientTerminated"
    r"|ExternalDevice|(?:ECC|Nvlink)Uncorrectable)\b",
    _UNQUOTED + r"(?:device-side assert triggered|an illegal (?:memory access|instruction) was encountered"
    r"|unspecified launch failure|the launch timed out and was terminated"
    r"|uncorrectable (?:ECC error encountered|NVLink error detected))",
    # These could describe a CPU too, so CUDA has to be named.
    r"(?:CUDA|cuDNN|cuBLAS).{0,200}?(?:misaligned address|hardware stack error|invalid program counter"
    r"|illegal memory access|not supported on global/shared address space|invalid access of peer GPU memory"
    r"|tensor memory not completely freed|MPS client has been terminated|error occur+ed in external entity)",
)

HOST_MEMORY = _any(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    r"CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
    r"RESOURCE_EXHAUSTED: Out of host memory",
    r"Failed to allocate CPU memory",  # MXNet
    r"RESOURCE_EXHAUSTED: Out of memory allocating \d+ bytes",  # XLA's CPU back end
)

HOST_ALLOCATOR = _any(
    r"allocator (?:mkl)?cpu\b",
    r"device:CPU:\d+ by allocator",
    r"(?:gpu|cuda)_host_bfc",
    r"\bpinned[ _]?(?:host|memory)",
)

_PINNING_FUNCTIONS = r"cudaMallocHost|cudaHost(?:Alloc|Register)|cuMemAllocHost|cuMemHost(?:Alloc|Register)"
PINNING = _any(
    _PINNING_FUNCTIONS, r"\bpinned[ _]?(?:host|memory)", r"pin memory thread", r"CachingHostAllocator"
)
PINNING_FRAME = r"(?:^|\.)(?:hostAlloc|hostRegister|alloc_pinned_memory)$"  # CuPy
PINNING_LINE = r"\bpin_memory(?:\(|=True)"  # PyTorch

# A kernel's shared memory and registers are fixed when it is compiled, so nothing can be freed to help.
NOT_MEMORY = _any(r"out of resource: ", r"shared memory size limit exceeded")

# CUDA's own error, which pinned memory gives too.
CUDA_MEMORY = _any(
    r"CUDA_ERROR_OUT_OF_MEMORY",
    r"cudaErrorMemoryAllocation",
    _UNQUOTED + r"\bCUDA(?: runtime| driver)? (?:error|failure|failed with error)\b.{0,200}?out of memory",
    r"(?:\[CUDA\]|\bCUDA): out of memory",  # Triton, MXNet
    rf"(?:cudaMalloc|cuMemAlloc|cuMemCreate|{_PINNING_FUNCTIONS})"
    r".{0,200}?(?:failed|reason:).{0,40}?out of memory",
    r"Gpu API call\) out of memory",  # OpenCV's CUDA modules
)

LIBRARY_MEMORY = _any(
    _UNQUOTED + r"\bCUDA out of memory",
    r"(?:CUBLAS|CUDNN|CUSOLVER|CUSPARSE|CUTENSOR)_STATUS_ALLOC_FAILED",
    r"CUFFT_ALLOC_FAILED|CURAND_STATUS_ALLOCATION_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    r"Out of memory allocating [\d,]+ bytes \(allocated so far",  # CuPy
    r"RESOURCE.EXHAUSTED.{0,400}?(?:out of memory|failed to allocate|OOM when allocating)",  # XLA
    r"OOM when allocating tensor",  # TensorFlow
    r"Failed to allocate memory for requested buffer",  # ONNX Runtime
    r"Available memory of \d+ is smaller than requested bytes",  # ONNX Runtime, at its own limit
    r"CUDA Resources could not be allocated",  # dlib
    r"std::bad_alloc: out_of_memory|RMM failure.{0,300}?(?:pool size exceeded|exceeded memory limit)",
    r"Memory allocation error on worker",  # XGBoost
    # PyTorch asks NVML who holds the card as it words its own error, and that fails on MIG and Jetson.
    r"NVML_SUCCESS == .{0,100}?INTERNAL ASSERT FAILED at .{0,300}?CUDACachingAllocator",
)

# Enough only in an error of one of the libraries.
PLAIN_MEMORY = _any(
    _UNQUOTED + r"\bout of memory", r"failed to allocate memory", r"Dst tensor is not initialized"
)  # fmt: skip

BAD_ALLOC = _any(r"std::bad_alloc|\bbad allocation\b")

VAGUE = _any(
    r"CU(?:BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS_(?:NOT_INITIALIZED|INITIALIZATION_FAILED|INTERNAL_ERROR"
    r"|EXECUTION_FAILED)",
    r"CUFFT_(?:INTERNAL_ERROR|EXEC_FAILED)",
    r"unable to find (?:an engine|a valid cuDNN algorithm)",  # PyTorch
    r"Failed to get convolution algorithm|DNN library initialization failed|Blas \w+ launch failed",
    r"CUDA Runtime API initialization failed|A call to cu\w+ failed",  # dlib
)

ANY_CUDA = _any(
    r"CUDA_ERROR_\w|cudaError\w|CU(?:BLAS|DNN|SOLVER|SPARSE|RAND|TENSOR)_STATUS_\w|(?-i:CUFFT_[A-Z])",
    _UNQUOTED + r"\b(?:CUDA|cuDNN|cuBLAS|cuFFT)(?: runtime| driver)? (?:error|failure|failed with)\b",
    r"Error while calling cu|Triton Error \[CUDA\]|unhandled cuda error",
)

NEEDED = (
    r"(?i)(?:allocat(?:e|ing)(?: request for)?|needed|buffer of size|requested bytes of) "
    r"(?P<number>\d[\d,]{0,26}(?:\.\d+)?) ?(?P<unit>[KMGTPE]i?B\b|B\b|bytes)?"
)
