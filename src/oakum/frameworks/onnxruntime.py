"""ONNX Runtime, whose sessions go to GPU 0 unless each is told otherwise."""

import sys
from typing import Any

_GPU_PROVIDERS = ("CUDAExecutionProvider", "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")


def prefer_gpu(index: int, module: Any) -> None:
    """From now on a session that names no ``device_id`` gets this one."""
    home: Any = sys.modules[module.InferenceSession.__module__]
    normalize = home.check_and_normalize_provider_args

    def with_device(*args: Any, **kwargs: Any) -> tuple[list[str], list[dict[str, str]]]:
        providers, options = normalize(*args, **kwargs)
        for provider, own in zip(providers, options, strict=True):
            if provider in _GPU_PROVIDERS:
                own.setdefault("device_id", str(index))
        return providers, options

    home.check_and_normalize_provider_args = with_device
