"""The guard beside accelerate's ``find_executable_batch_size``: cost per call, and mixed batches in 1 GiB.

The cost is measured on the current device, simulated or not. The batches need PyTorch and a real GPU.
"""

import argparse
import gc
import importlib.util
import json
import logging
import random
import statistics
import sys
import time
import timeit
from pathlib import Path

import oakum

TARGET_MICROSECONDS = 3.0
LIMIT = 1 << 30
WIDTH = 512
LENGTHS = (32, 64, 128, 256, 512)
ROWS = (16, 64, 256, 512)
BATCHES = 60
ROUNDS = 3


def microseconds(function, calls, rounds=9):
    return statistics.median(timeit.repeat(function, number=calls, repeat=rounds)) / calls * 1e6


def overheads(peer):
    """Microseconds added to a function that does nothing."""

    def nothing(items=None):
        pass

    items = [0] * 8
    guards = {
        "guard": oakum.guard(nothing),
        "guard(slots=2, fallback=True)": oakum.guard(nothing, slots=2, fallback=True),
        "guard(split=...)": oakum.guard(nothing, split="items"),
        'guard(result_device="cpu")': oakum.guard(nothing, result_device="cpu"),
        'guard(devices="all")': oakum.guard(nothing, devices="all"),
        "guard(cost=...)": oakum.guard(nothing, cost=len),
    }
    # In turns, so that a busy moment on the machine does not fall on one of them.
    timers = {name: lambda call=call: call(items) for name, call in {"bare": nothing, **guards}.items()}
    rounds = [
        {name: microseconds(timer, 1000, rounds=1) for name, timer in timers.items()} for _ in range(61)
    ]
    bare = statistics.median(each["bare"] for each in rounds)
    added = {name: statistics.median(each[name] for each in rounds) - bare for name in guards}
    if peer:
        searching = peer(lambda batch_size: None)
        added["accelerate"] = microseconds(searching, 1, rounds=3) - bare
        gc.freeze()  # It collects garbage at every call, which this makes nearly free.
        added["accelerate after gc.freeze()"] = microseconds(searching, 100) - bare
    return added


def throughputs(peer):
    """Tokens a second through a transformer, and how many attempts ran out of memory.

    Every round starts with nothing learned. The collector is frozen, which favours accelerate.
    """
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 8, 8 * WIDTH, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(1000, WIDTH), torch.nn.TransformerEncoder(layer, 4))
    model = model.eval().half().cuda()
    chance = random.Random(0)
    shapes = [(chance.choice(ROWS), chance.choice(LENGTHS)) for _ in range(BATCHES)]
    stream = [torch.randint(1000, shape, device="cuda") for shape in shapes]
    failures = 0

    @torch.no_grad()
    def embed(batch):
        nonlocal failures
        try:
            return model(batch).mean(1)
        except torch.OutOfMemoryError:
            failures += 1
            raise

    def in_pieces(batch_size, batch):
        return torch.cat([embed(piece) for piece in batch.split(batch_size)])

    contenders = {"guard(split=...)": lambda: oakum.guard(embed, split="batch")}
    if peer:
        contenders["accelerate, decorated once"] = lambda: peer(in_pieces, starting_batch_size=max(ROWS))
        contenders["accelerate, anew for each batch"] = lambda: (
            lambda batch: peer(in_pieces, starting_batch_size=len(batch))(batch)
        )

    def run(make):
        nonlocal failures
        failures, function = 0, make()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        start = time.perf_counter()
        results = [function(batch) for batch in stream]
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        torch.testing.assert_close(torch.cat(results), expected, atol=0.05, rtol=0.05)
        return sum(batch.numel() for batch in stream) / seconds, failures

    expected = torch.cat([embed(batch) for batch in stream])
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
    gc.freeze()
    rounds = [{name: run(make) for name, make in contenders.items()} for _ in range(ROUNDS)]
    middle = {name: statistics.median_low(each[name] for each in rounds) for name in contenders}
    return {
        name: {"tokens_per_second": rate, "failed_attempts": failed}
        for name, (rate, failed) in middle.items()
    }


def has_pytorch_on_a_gpu():
    return importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    logging.getLogger("oakum").setLevel(logging.ERROR)
    peer = None
    if importlib.util.find_spec("accelerate"):
        from accelerate.utils import find_executable_batch_size as peer
    else:
        print("accelerate is not installed, so it is left out.", file=sys.stderr)

    figures = {"device": str(oakum.current()), "added_microseconds": overheads(peer)}
    print(f"Added to a call on {oakum.current()} (the target is under {TARGET_MICROSECONDS:g} us):")
    for name, added in figures["added_microseconds"].items():
        print(f"  {name:<34}{added:>12,.2f} us", flush=True)

    if has_pytorch_on_a_gpu():
        figures["mixed_batches"] = throughputs(peer)
        print(f"{BATCHES} mixed batches in {LIMIT >> 20} MiB, median of {ROUNDS} rounds:")
        for name, row in figures["mixed_batches"].items():
            rate, failed = row["tokens_per_second"], row["failed_attempts"]
            print(f"  {name:<34}{rate:>12,.0f} tokens/s, {failed} failed attempts")
    else:
        print("The mixed batches need PyTorch and a GPU, so they are left out.", file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
