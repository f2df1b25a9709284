"""One PyTorch program. It prints a line when ready, and then a line of JSON for each line that it reads."""

import json
import sys
import time

LAYERS, WIDTH = 128, 4096
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4


def seconds(function):
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def training():
    import torch
    import torchvision

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = torchvision.models.resnet50()
        images, labels = torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    for _ in range(3):
        seconds(step)
    return lambda _: [seconds(step) for _ in range(3)][1:]  # The first pays for the change of process.


def parking(away, back):
    import torch

    torch.set_grad_enabled(False)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False, "cuda") for _ in range(LAYERS)))

    def sums():
        return [layer.weight.sum().item() for layer in model]

    def there_and_back(_):
        times = {"away": seconds(lambda: away(model)), "back": seconds(lambda: back(model))}
        if sums() != expected:
            sys.exit("The weights changed on the way.")
        return times

    expected = sums()
    return there_and_back


def sleeping():
    import oakum

    def away(model):
        if (parked := oakum.sleep()).parked < MODEL_BYTES:
            sys.exit(f"Not all of the model slept: {parked}.")

    oakum.install(adopt=True)
    return parking(away, lambda model: oakum.wake())


def moving():
    import torch

    def away(model):
        model.cpu()
        torch.cuda.empty_cache()  # Or the card would be no emptier.

    return parking(away, lambda model: model.cuda())


def pinned():
    """The time of as many bytes to and from memory that is already pinned: the floor."""
    import torch

    size = 256 << 20
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    card = torch.empty(size, dtype=torch.uint8, device="cuda")
    pieces = range(MODEL_BYTES // size)
    return lambda _: {
        "away": seconds(lambda: [host.copy_(card, non_blocking=True) for _ in pieces]),
        "back": seconds(lambda: [card.copy_(host, non_blocking=True) for _ in pieces]),
    }


if __name__ == "__main__":
    answer = {each.__name__: each for each in (training, sleeping, moving, pinned)}[sys.argv[1]]()
    print("null", flush=True)
    for line in sys.stdin:
        print(json.dumps(answer(line)), flush=True)
