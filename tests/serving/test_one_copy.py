"""Several client processes cost a GPU what one does."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys

import pytest

import oakum
from service import models
from service.common import LONG, MIB, family, free_memory, on_the_card, pids
from serving.common import serving
from support import isolated

CLIENTS = 4
BLOCKS = 8

MODEL = """
import os
import cupy
import oakum
from service.models import tally

def load(device):
    def build():
        tally({builds!r})
        buffer = oakum.allocate({blocks} * {block})
        for number in range({blocks}):
            buffer.write(bytes([number + 1]), number * {block})
        memory = cupy.cuda.UnownedMemory(buffer.ptr, buffer.size, buffer, device.index)
        return cupy.ndarray(({blocks}, {block}), "u1", cupy.cuda.MemoryPointer(memory, 0))

    weights = oakum.shared_weights(build)
    load.scratch = oakum.allocate(1)  # A simulated context takes nothing, and so would not be listed.
    # The service brings the array to the host. No kernel runs, so none has to be compiled.
    return lambda number: (os.getpid(), weights.data.ptr, weights[number, :1])
"""

CLIENT = """
import json, sys
import oakum
from oakum import _native

with oakum.connect(sys.argv[1]) as read:
    answers = [(pid, address, item.tolist()) for pid, address, item in read.map(range(int(sys.argv[2])))]
    print(json.dumps([answers, _native.driver_started()]), flush=True)
    sys.stdin.read()
"""


@pytest.mark.whole_card
@pytest.mark.skipif(importlib.util.find_spec("cupy") is None, reason="needs CuPy")
@isolated(on=("simulator", "gpu"), timeout=60)
def test_four_client_processes_share_one_context_and_one_copy_of_the_model(tmp_path, machine):
    size, builds = (2048 if machine == "gpu" else 64) * MIB, str(tmp_path / "builds")
    (tmp_path / "blocks.py").write_text(MODEL.format(builds=builds, blocks=BLOCKS, block=size // BLOCKS))
    os.chdir(tmp_path)
    at_first = free_memory()
    with (
        serving("--preload", "none", load="blocks:load") as server,
        oakum.connect(server.path) as watcher,
        contextlib.ExitStack() as stack,
    ):
        (worker,) = pids(watcher.wait_ready(LONG / 2))
        alone = at_first - free_memory()
        line, pipes = [sys.executable, "-c", CLIENT, server.path, str(BLOCKS)], subprocess.PIPE
        clients = [
            stack.enter_context(subprocess.Popen(line, stdin=pipes, stdout=pipes)) for _ in range(CLIENTS)
        ]
        results = [json.loads(client.stdout.readline()) for client in clients]
        together, ours = at_first - free_memory(), {os.getpid(), *family()}
        listed, shared = on_the_card(), watcher.health().shared_bytes

    print(f"MiB: {size // MIB} of weights, {alone // MIB} used, and {together // MIB} with the clients.")
    print(f"The worker is {worker}, the family {sorted(ours)}, and NVML lists {listed}.")
    address = results[0][0][0][1]
    assert results == [[[[worker, address, [number + 1]] for number in range(BLOCKS)], False]] * CLIENTS
    assert [process.pid for process in listed if process.pid in ours] == [worker]
    assert models.lines(builds) == ["ran"]
    assert size <= shared < 2 * size
    assert size <= together < 2 * size
