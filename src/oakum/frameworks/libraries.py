"""The names that people know GPU libraries by."""

import sys

from oakum.core.text import printable

# The core names a library by its package's folder, or else by its file, up to the first dot.
_CALLERS = {
    "PyTorch": "torch libc10_cuda libtorch_cuda",
    "CuPy": "cupy cupy_backends cupyx",
    "JAX": "jax_plugins jaxlib jax_cuda12_plugin jax_cuda13_plugin xla_cuda_plugin",
    "Numba": "numba numba_cuda",
    "dlib": "dlib _dlib_pybind11 libdlib",
    "TensorFlow": "tensorflow libtensorflow_cc libtensorflow_framework",
    "ONNX Runtime": "onnxruntime libonnxruntime_providers_cuda",
    "CTranslate2": "ctranslate2 libctranslate2",
    "TensorRT": "tensorrt tensorrt_libs libnvinfer",
    "Triton": "triton",
    "RMM": "rmm librmm",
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

_MODULES = {
    "torch": "PyTorch",
    "cupy": "CuPy",
    "jax": "JAX",
    "numba.cuda": "Numba",
    "dlib": "dlib",
    "tensorflow": "TensorFlow",
    "onnxruntime": "ONNX Runtime",
    "ctranslate2": "CTranslate2",
    "tensorrt": "TensorRT",
    "rmm": "RMM",
    "pycuda": "PyCUDA",
    "cuda.bindings.driver": "cuda-bindings",
}


def library_name(caller: str) -> str:
    """An unknown one keeps its file's name, less anything that a terminal would act on."""
    return _NAMES.get(caller) or printable(caller)


def imported_libraries() -> list[str]:
    """The well-known libraries that have been imported, and may use a GPU."""
    names = [name for module, name in _MODULES.items() if sys.modules.get(module) is not None]
    if getattr(sys.modules.get("torch.version"), "cuda", "") is None:
        names.remove("PyTorch")  # It was built for the CPU.
    return names
