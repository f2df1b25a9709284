"""What the GPU benchmarks serve. The weights are random, which changes no timing."""

import time

import numpy as np

import oakum

# The shape of Llama 3 8B, which is 16.06 GB in bfloat16.
LLAMA = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def images(count, seed=0):
    return np.random.default_rng(seed).random((count, 3, 224, 224), np.float32)


def tokens():
    return np.arange(32)[None]


class Served:
    """Takes and returns NumPy arrays, so that the caller needs no PyTorch."""

    def __init__(self, forward, device, facts=None):
        self._forward, self._device, self._facts = forward, str(device), facts

    def __call__(self, batch):
        import torch

        with torch.inference_mode():
            return self._forward(torch.from_numpy(batch).to(self._device)).float().cpu().numpy()

    def poison(self):
        """An index out of range, which is a device-side assert."""
        import torch

        return torch.zeros(1, device=self._device)[torch.tensor([9], device=self._device)].item()

    def facts(self):
        return self._facts


def load_resnet(device):
    import torchvision

    return Served(oakum.shared_weights(lambda: torchvision.models.resnet50().to(str(device)).eval()), device)


def load_llama(device):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    facts = {}

    def build():
        with torch.device(str(device)):
            model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA), dtype=torch.bfloat16).eval()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        facts["model"] = sum(parameter.nbytes for parameter in model.parameters())
        facts["reserved"], facts["used"] = torch.cuda.memory_reserved(), Card().used()
        facts["built"] = time.monotonic()
        return model

    model = oakum.shared_weights(build)
    facts["shared"] = time.monotonic()
    return Served(lambda ids: model(ids, use_cache=False).logits[0, -1, :1000], device, facts)


class Card:
    """GPU 0 by the driver's own count, for all processes. Asking makes no context."""

    def __init__(self):
        import pynvml

        from oakum.devices.machine import describe

        pynvml.nvmlInit()
        self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByUUID(describe().cards[0].uuid)

    def used(self):
        return self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used

    def processes(self):
        return len(self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle))


if __name__ == "__main__":  # The peer of every recovery: a new process, up to its first answer.
    print("answer", load_resnet(oakum.gpu(0))(images(1)).argmax(), flush=True)
