"""Writes seeded allocation traces of shapes that the recorded ones lack.

python -m benchmarks.generate FOLDER [--seed N]
"""

import argparse
import gzip
import heapq
import math
from collections.abc import Callable
from pathlib import Path
from random import Random

KIB, MIB = 1 << 10, 1 << 20


class Recorder:
    def __init__(self) -> None:
        self.lines = ["op,id,bytes"]
        self._sizes: list[int] = []

    def allocate(self, size: int) -> int:
        self._sizes.append(size)
        self.lines.append(f"alloc,{len(self._sizes) - 1},{size}")
        return len(self._sizes) - 1

    def free(self, *blocks: int) -> None:
        self.lines += [f"free,{block},{self._sizes[block]}" for block in blocks]


def _log_uniform(random: Random, low: int, high: int) -> int:
    return int(math.exp(random.uniform(math.log(low), math.log(high))))


def small_blocks(random: Random, trace: Recorder) -> None:
    """Phases of thousands of small blocks, each with its own sizes. A few blocks outlast their phase."""
    survivors: list[int] = []
    for _ in range(8):
        typical = _log_uniform(random, 4 * KIB, 128 * KIB)
        blocks = []
        for _ in range(5_000):
            blocks.append(trace.allocate(_log_uniform(random, typical // 8, typical * 8)))
            if random.random() < 0.2:
                trace.free(blocks.pop(random.randrange(len(blocks))))
        blocks += survivors
        random.shuffle(blocks)
        kept = len(blocks) // 20
        survivors = blocks[:kept]
        trace.free(*blocks[kept:])


def kv_caches(random: Random, trace: Recorder) -> None:
    """Sequences come and go. Each grows its layers' caches by copying them into larger blocks."""
    layers, batch, token_bytes, tokens_a_step = 8, 12, 8 * KIB, 32
    for _ in range(layers):
        trace.allocate(48 * MIB)
    running: list[tuple[int, int, list[int]]] = []  # Tokens so far, tokens at the end, each layer's cache.
    for _ in range(200):
        while len(running) < batch:
            prompt = _log_uniform(random, 32, 3_000)
            scores = trace.allocate(16 * prompt * prompt)
            caches = [trace.allocate(prompt * token_bytes) for _ in range(layers)]
            trace.free(scores)
            running.append((prompt, prompt + _log_uniform(random, 64, 2_000), caches))
        stepping, running = running, []
        for tokens, last, caches in stepping:
            tokens += tokens_a_step
            hidden = trace.allocate(tokens * 256)
            for layer, old in enumerate(caches):
                caches[layer] = trace.allocate(tokens * token_bytes)
                trace.free(old)
            trace.free(hidden)
            if tokens < last:
                running.append((tokens, last, caches))
            else:
                trace.free(*caches)


def mixed_lifetimes(random: Random, trace: Recorder) -> None:
    """Sizes from bytes to hundreds of MiB. Most blocks die at once, and a few last to the end."""
    deaths: list[tuple[float, int]] = []
    for now in range(12_000):
        while deaths and deaths[0][0] <= now:
            trace.free(heapq.heappop(deaths)[1])
        block = trace.allocate(_log_uniform(random, 256, 256 * MIB if random.random() < 0.2 else 8 * MIB))
        heapq.heappush(deaths, (now + random.paretovariate(0.4), block))


SHAPES: dict[str, Callable[[Random, Recorder], None]] = {
    shape.__name__: shape for shape in (small_blocks, kv_caches, mixed_lifetimes)
}


def write_traces(folder: Path, seed: int) -> list[Path]:
    """The same seed gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, shape in SHAPES.items():
        trace = Recorder()
        shape(Random(f"{name} {seed}"), trace)
        paths.append(folder / f"{name}.csv.gz")
        paths[-1].write_bytes(gzip.compress("\n".join([*trace.lines, ""]).encode(), 6, mtime=0))
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.generate", description="Writes seeded traces."
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    try:
        print(*write_traces(options.folder, options.seed), sep="\n")
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
