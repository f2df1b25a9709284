"""PyTorch's switches, which hold for a process, and its modes, which hold for a thread."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from oakum.frameworks.adapter import Switch

# The older TF32 switches come first, since setting one changes the newer ones too.
_BACKENDS = """
    cudnn.allow_tf32 fp32_precision cuda.matmul.fp32_precision cudnn.fp32_precision cudnn.conv.fp32_precision
    cudnn.rnn.fp32_precision mkldnn.fp32_precision mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision
    mkldnn.rnn.fp32_precision cudnn.enabled cudnn.benchmark cudnn.deterministic mkldnn.enabled
    mkldnn.deterministic cuda.matmul.allow_fp16_reduced_precision_reduction
    cuda.matmul.allow_bf16_reduced_precision_reduction cuda.matmul.allow_fp16_accumulation quantized.engine
""".split()  # noqa: SIM905
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_AUTOCAST_DEVICES = ("cpu", "cuda")


def switches_of(torch: Any) -> dict[str, Switch]:
    def calls(get: str, put: str) -> Switch:
        getter, setter = Switch.of_attribute(torch, get), Switch.of_attribute(torch, put)
        return Switch(lambda: getter.get()(), lambda value: setter.get()(value))

    def determinism() -> tuple[bool, bool]:
        return (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    return {
        "dtype": Switch(
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "device": Switch(partial(_default_device, torch), partial(_set_default_device, torch)),
        "gradients": calls("is_grad_enabled", "set_grad_enabled"),
        "threads": calls("get_num_threads", "set_num_threads"),
        "determinism": Switch(
            determinism, lambda both: torch.use_deterministic_algorithms(both[0], warn_only=both[1])
        ),
        "denormals": Switch(
            lambda: sys.float_info.min / 2 == 0, lambda flush: torch.set_flush_denormal(flush)
        ),
        "matmul": calls("get_float32_matmul_precision", "set_float32_matmul_precision"),
        "fast_attention": calls("backends.mha.get_fastpath_enabled", "backends.mha.set_fastpath_enabled"),
        **{name: Switch.of_attribute(torch, f"backends.{name}") for name in _BACKENDS},
        **{
            name: calls(f"backends.cuda.{name}_sdp_enabled", f"backends.cuda.enable_{name}_sdp")
            for name in _ATTENTION_KERNELS
        },
    }


def _default_device(torch: Any) -> str | None:
    """Only its type, since each worker has a GPU of its own. The public way to ask would start CUDA."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else str(context.device.type)


def _set_default_device(torch: Any, kind: str | None) -> None:
    if kind != "cuda" or torch.cuda.device_count():  # A worker on the CPU sees no GPU.
        torch.set_default_device(kind)


def thread_modes_of(torch: Any) -> Callable[[], AbstractContextManager[object]]:
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    side_stream = stream if stream is not None and stream.cuda_stream else None
    return partial(_in_modes, torch, _read_modes(torch), torch.is_inference_mode_enabled(), side_stream)


def _read_modes(torch: Any) -> tuple[Any, ...]:
    casts = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _AUTOCAST_DEVICES]
    # A default device is one of the function modes.
    functions = torch.overrides._get_current_function_mode_stack()
    return torch.is_grad_enabled(), casts, torch.is_autocast_cache_enabled(), functions


def _set_modes(
    torch: Any, gradients: bool, casts: list[Any], caches_casts: bool, functions: list[Any]
) -> None:
    torch.set_grad_enabled(gradients)
    for device, (is_enabled, dtype) in zip(_AUTOCAST_DEVICES, casts, strict=True):
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(caches_casts)
    for _ in torch.overrides._get_current_function_mode_stack():
        torch.overrides._pop_mode()
    for mode in functions:
        torch.overrides._push_mode(mode)


@contextlib.contextmanager
def _in_modes(torch: Any, modes: tuple[Any, ...], is_inference: bool, stream: Any) -> Iterator[None]:
    own = _read_modes(torch)
    try:
        with (
            torch.inference_mode(is_inference),
            torch.cuda.stream(stream) if stream else contextlib.nullcontext(),
        ):
            _set_modes(torch, *modes)
            yield
    finally:
        _set_modes(torch, *own)
        torch.clear_autocast_cache()
        # set_default_device keeps a record, and would later look for a mode that is no longer there.
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)
