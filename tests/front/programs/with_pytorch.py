import sys

import torch
from stages import CHUNK, go_through
from torch import nn

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False


def train():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(32 * 28 * 28, 10)]
    model = nn.Sequential(*layers).cuda()
    images, labels = torch.randn(64, 3, 32, 32).cuda(), torch.randint(10, (64,)).cuda()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.002), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert torch.cuda.max_memory_allocated() > 0
    return losses


def replay():
    values = torch.linspace(0, 1, 1 << 20).cuda()
    (values.sin() * 3).sum()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = (values.sin() * 3).sum()
    values.mul_(2)
    graph.replay()
    return [total.item()]


def compiled():
    work = torch.compile(lambda values: (values.sin() * values.cos() + 1).sum())
    return [work(torch.linspace(0, 1, 1 << 20).cuda()).item()]


go_through(
    lambda: [result for name in sys.argv[1:] for result in globals()[name]()],
    lambda step: torch.ones(CHUNK, dtype=torch.uint8, device="cuda"),
    torch.cuda.empty_cache,
)
