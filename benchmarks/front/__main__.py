"""What standing in front of the driver costs and gains. It needs PyTorch, torchvision, nvcc and 50 GiB."""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import oakum
from benchmarks.front.contenders import MODEL_BYTES
from oakum.core.sizes import format_size
from oakum.devices import machine

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "oakum", "run", "--limit=90%"]
# A second process without Oakum shows how much two processes differ anyway.
MODES = {"alone": [], "count": [*RUN, "--"], "adopt": [*RUN, "--adopt", "--"], "again": []}


class Contender:
    """A process that measures when asked, so that contenders can take turns."""

    def __init__(self, stack, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def answer(self):
        if not (line := self._process.stdout.readline()):
            raise ChildProcessError(f"{self._process.args} ended with status {self._process.wait()}")
        return json.loads(line)

    def measure(self, question=""):
        print(question, file=self._process.stdin, flush=True)
        return self.answer()


def program(name):
    return [sys.executable, str(HERE / "contenders.py"), name]


def in_turns(contenders, rounds, question=""):
    # Shuffled, so that none always inherits the work which the same other one left to the driver.
    order = random.Random(0)
    answers = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            answers[name].append(contenders[name].measure(question))
    return answers


def row(subject, measured, target, holds, samples):
    print(f"{subject:<34}{measured:<80}{target:<18}{'holds' if holds else 'MISSED'}", flush=True)
    return {"subject": subject, "measured": measured, "target": target, "holds": holds, "seconds": samples}


def start_training(folder):
    return {name: [*prefix, *program("training")] for name, prefix in MODES.items()}


def measure_training(contenders):
    steps = {
        name: [step for each in turns for step in each] for name, turns in in_turns(contenders, 8).items()
    }
    alone = median(steps["alone"])
    for mode in ("count", "adopt"):
        change, noise = (median(steps[name]) / alone - 1 for name in (mode, "again"))
        measured = f"{change:+.2%} on {alone * 1e3:.2f} ms; a second process without Oakum {noise:+.2%}"
        samples = {name: steps[name] for name in ("alone", "again", mode)}
        yield row(f"Training step, {mode}", measured, "at most +1%", change <= 0.01, samples)


def start_malloc(folder):
    subprocess.run(["nvcc", "-O2", HERE / "malloc_loop.cpp", "-o", folder / "malloc_loop"], check=True)
    return {name: [*prefix, str(folder / "malloc_loop")] for name, prefix in MODES.items()}


def measure_malloc(contenders):
    for size in (2 << 20, 32 << 20, 1 << 30):
        samples = {name: turns[1:] for name, turns in in_turns(contenders, 12, size).items()}
        alone, count, adopt, again = (median(samples[name]) * 1e6 for name in MODES)
        measured = (
            f"{alone / adopt:.1f}x: {adopt:.2f} us adopted, {count:.1f} counted, {alone:.1f} alone "
            f"and {again:.1f} again"
        )
        yield row(
            f"cudaMalloc and cudaFree, {format_size(size)}", measured, "10x", alone >= 10 * adopt, samples
        )


def start_sleep(folder):
    return {name: program(name) for name in ("sleeping", "moving", "pinned")}


def measure_sleep(contenders):
    turns = in_turns(contenders, 3)
    for way, name, peer_name in (("away", "sleep", "model.cpu()"), ("back", "wake", "model.cuda()")):
        samples = {contender: [turn[way] for turn in each] for contender, each in turns.items()}
        ours, peer, floor = map(median, samples.values())
        measured = (
            f"{peer / ours:.1f}x: {ours:.2f} s, {peer_name} {peer:.2f} s; {floor / ours:.0%} of the "
            f"pinned rate of {MODEL_BYTES / floor / 2**30:.0f} GiB/s"
        )
        yield row(f"{name} of {format_size(MODEL_BYTES)}", measured, "2x", peer >= 2 * ours, samples)


ROWS = {
    "training": (start_training, measure_training),
    "sleep": (start_sleep, measure_sleep),
    "malloc": (start_malloc, measure_malloc),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.front", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample there")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()!r}. Choose from {', '.join(ROWS)}.")
    if not oakum.gpus():
        parser.error(f"it needs a GPU, and {machine.describe().why_absent()}.")
    results = {"gpu": machine.describe().cards[0].name, "rows": [], "failed": {}}
    print(results["gpu"], flush=True)

    @contextlib.contextmanager
    def noting_failure(name):
        try:
            yield
        except (OSError, subprocess.CalledProcessError) as error:
            results["failed"][name] = str(error)
            print(f"{name} failed: {error}", flush=True)

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # They all load at once, and nothing is timed until every one is ready.
        started = {}
        for name in dict.fromkeys(options.rows or ROWS):
            with noting_failure(name):
                commands = ROWS[name][0](Path(folder))
                started[name] = {label: Contender(stack, command) for label, command in commands.items()}
        for name, contenders in started.items():
            for contender in contenders.values():
                with noting_failure(name):
                    contender.answer()
        for name in [name for name in started if name not in results["failed"]]:
            with noting_failure(name):
                results["rows"] += ROWS[name][1](started[name])
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    sys.exit(bool(results["failed"]))


if __name__ == "__main__":
    main()
