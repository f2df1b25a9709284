"""A PyTorch program that knows nothing of Oakum. For each count on stdin, it prints a request's median ms."""

import functools
import statistics
import sys
import time

import torch
import torchvision


@functools.cache
def resnet():
    model, image = torchvision.models.resnet50().cuda().eval(), torch.rand(1, 3, 224, 224)
    return lambda: model(image.cuda()).cpu()


@functools.cache
def large():
    data = torch.ones(8 << 30, dtype=torch.uint8, device="cuda")
    return lambda: data[:: 1 << 20].sum().cpu()


def main(model):
    expected = None
    for line in sys.stdin:
        request, times = model(), []
        for _ in range(int(line)):
            start = time.perf_counter()
            answer = request()
            times.append((time.perf_counter() - start) * 1e3)
        torch.testing.assert_close(answer, expected := answer if expected is None else expected)
        print(statistics.median(times), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main(globals()[sys.argv[1]])
