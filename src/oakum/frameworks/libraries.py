"""The names that people know GPU libraries by."""

import sys

from oakum.core.text import printable

# The core names a library by its package's folder, or else by its file, up to the first dot.
_CALLERS = {
    "PyTorch": "torch libc10_cuda libtorch_cuda",
    "CuPy": "cupy cupy_backends cupyx",
    "JAX": "jax jax_plugins jaxlib jax_cuda12_plugin jax_cuda13_plugin xla_cuda_plugin",
    "Numba": "numba numba_cuda",
    "dlib": "dlib _dlib_pybind11 libdlib",
    "TensorFlow": "tensorflow libtensorflow_cc libtensorflow_framework",
    "ONNX Runtime": "onnxruntime libonnxruntime_providers_cuda",
    "CTranslate2": "ctranslate2 libctranslate2",
    "TensorRT": "tensorrt tensorrt_libs libnvinfer",
    "Triton": "triton",
    "RMM": "rmm librmm",
    "PyCUDA": "pycuda",
    "cuda-bindings": "cuda",
    "ctypes": "_ctypes libffi",
    "cuBLAS": "libcublas libcublasLt",
    "cuDNN": "libcudnn libcudnn_graph libcudnn_ops libcudnn_cnn libcudnn_adv libcudnn_engines_precompiled",
    "cuFFT": "libcufft",
    "cuRAND": "libcurand",
    "cuSOLVER": "libcusolver",
    "cuSPARSE": "libcusparse",
    "NCCL": "libnccl",
    "CUDA runtime": "libcudart",
    "Idle in the driver's pools": "driver-pools",
}
_NAMES = {caller: name for name, callers in _CALLERS.items() for caller in callers.split()}

# Importing one of these may load the driver. Each lies in a package that is named above.
_MODULES = (
    "torch", "cupy", "jax", "numba.cuda", "dlib", "tensorflow", "onnxruntime", "ctranslate2", "tensorrt",
    "rmm", "pycuda", "cuda.bindings.driver",
)  # fmt: skip


def library_name(caller: str) -> str:
    """An unknown one keeps its file's name, less anything that a terminal would act on."""
    return _NAMES.get(caller) or printable(caller)


def imported_libraries() -> list[str]:
    """The well-known libraries that have been imported, and may use a GPU."""
    names = [_NAMES[module.partition(".")[0]] for module in _MODULES if sys.modules.get(module) is not None]
    if getattr(sys.modules.get("torch.version"), "cuda", "") is None:
        names.remove("PyTorch")  # It was built for the CPU.
    return names
