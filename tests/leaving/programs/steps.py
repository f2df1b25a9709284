"""Unchanged programs. Each line on stdin is answered with the next step's result, or with its error."""

import json
import sys


def pytorch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10)]
    model = nn.Sequential(*layers).cuda()
    data = torch.utils.data.TensorDataset(torch.randn(64, 3, 16, 16), torch.randint(10, (64,)))
    loader = torch.utils.data.DataLoader(data, 16, num_workers=2, pin_memory=True)
    optimizer = torch.optim.Adam(model.parameters())
    values, graph = torch.linspace(0, 1, 1 << 20).cuda(), torch.cuda.CUDAGraph()
    (values.sin() * 3).sum()
    with torch.cuda.graph(graph):
        total = (values.sin() * 3).sum()

    def step():
        values.sum().item()  # A step that is refused fails here, before it has changed anything.
        values.mul_(1.5)
        graph.replay()
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.cuda(non_blocking=True)), labels.cuda())
            loss.backward()
            optimizer.step()
        return [loss.item(), total.item()]

    return step


def cupy():
    import cupy

    values = cupy.linspace(0, 1, 1 << 18).reshape(512, 512)

    def step():
        values[...] = cupy.sin(values @ values)
        return [float(values.sum()), float(cupy.abs(cupy.fft.rfft2(values)).sum())]

    return step


def jax():
    import jax

    kept, advance = [jax.numpy.linspace(0, 1, 1 << 18)], jax.jit(lambda values: jax.numpy.sin(values) + 1)
    assert kept[0].device.platform == "gpu"

    def step():
        values = advance(kept[0])
        total = float(values.sum())
        kept[0] = values
        return [total]

    return step


def numba():
    import numpy as np

    np.row_stack = np.vstack  # numba-cuda cannot compile without this name, which NumPy has dropped.
    from numba import cuda

    @cuda.jit
    def grow(values):
        values[cuda.grid(1)] += 1

    values = cuda.to_device(np.linspace(0, 1, 1 << 20))

    def step():
        grow[1 << 12, 1 << 8](values)
        return [float(values.copy_to_host().sum())]

    return step


def large_pytorch(size):
    import torch

    kept = []

    def step():
        if not kept:
            kept.append(torch.zeros(int(size), dtype=torch.uint8, device="cuda"))
        return [int(kept[0].add_(1)[::4096].min())]

    return step


def large_cupy(size):
    import cupy

    kept = []

    def step():
        if not kept:
            kept.append(cupy.zeros(int(size), cupy.uint8))
        kept[0] += 1
        return [int(kept[0][::4096].min())]

    return step


next_step = globals()[sys.argv[1]](*sys.argv[2:])
for _ in sys.stdin:
    try:
        answer = next_step()
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    print(json.dumps(answer), flush=True)
