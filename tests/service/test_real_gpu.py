"""The service on a real GPU, with the faults that real libraries raise."""

import importlib.util
import os
import pathlib
import sys
import time

import pytest

import oakum
from oakum.testing import hog
from recovery.common import raises
from service.common import LONG, MIB, free_memory, kinds, on_the_card, pids, quietly
from support import isolated
from support.driver import wait_until

GIB = 1 << 30

DETECTOR_AT_IMPORT = """
import dlib

dlib.set_dnn_prefer_smallest_algorithms()
detector = dlib.cnn_face_detection_model_v1({model!r})


def load(device):
    return lambda photo: len(detector(photo, 0))
"""


def needs(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), f"{(time.perf_counter() - start) * 1000:.1f} ms"


@pytest.mark.whole_card
@needs("torch")
@isolated(on="gpu", timeout=90)
def test_a_model_survives_two_faults_running_sleeps_off_the_card_and_keeps_its_limit():
    import torch

    def load(device):
        def build():
            torch.manual_seed(0)
            return torch.nn.Embedding(65536, 1024).to(str(device))  # 256 MiB

        model = oakum.shared_weights(build)

        def work(rows, scratch=0):
            torch.empty(scratch, dtype=torch.uint8, device=str(device))
            return model(oakum.to(rows))

        return work

    events = quietly()
    rows = torch.arange(4, device="cuda")  # The caller has started CUDA, and sends a GPU tensor.
    free, processes = free_memory(), len(on_the_card())
    with oakum.Service(load, standby=1, idle=2, limit="1GiB", warmup=(rows.cpu(),)) as service:
        print("Ready after", timed(service.wait_ready, LONG)[1], flush=True)
        expected = service(rows)
        assert (expected.device.type, expected.requires_grad, expected.shape) == ("cpu", False, (4, 1024))

        bad = torch.tensor([1 << 20])
        with raises(oakum.ContextLost, "Assertion"):
            service(bad)
        answer, took = timed(service, rows.cpu())
        print("A standby answered after", took)
        assert torch.equal(answer, expected)
        with raises(oakum.ContextLost, "Assertion"):
            service(bad)
        answer, took = timed(service, rows.cpu())
        print("With no standby ready, a new worker answered after", took)
        assert torch.equal(answer, expected)

        service.wait_ready(LONG)
        service(rows, scratch=600 * MIB)
        with raises(oakum.OutOfMemory):
            service(rows, scratch=800 * MIB)  # It would fit the limit, but for the weights.

        wait_until(lambda: service.health().state == "asleep")
        print(f"Asleep: {(free - free_memory()) >> 20} MiB more in use than at the start.")
        assert len(on_the_card()) == processes
        wait_until(lambda: abs(free_memory() - free) <= 32 * MIB, 5)
        answer, took = timed(service, rows.cpu())
        print("Waking took", took, kinds(events))
        assert torch.equal(answer, expected)
    assert ("preload", "left_to_workers") not in kinds(events)


@pytest.mark.whole_card
@needs("dlib", "face_recognition_models", "skimage")
@isolated(on="gpu", timeout=90)
def test_a_dlib_detector_made_at_import_gives_back_what_it_kept_and_restarts(tmp_path):
    import dlib
    import numpy as np
    from skimage import data

    if not dlib.DLIB_USE_CUDA:
        pytest.skip("needs dlib built for CUDA")
    package = pathlib.Path(importlib.util.find_spec("face_recognition_models").origin).parent
    model = os.fspath(package / "models" / "mmod_human_face_detector.dat")
    (tmp_path / "detector_at_import.py").write_text(DETECTOR_AT_IMPORT.format(model=model))
    sys.path.append(os.fspath(tmp_path))
    ordinary = data.astronaut()[20:220, 120:320].copy()
    oversized = np.pad(ordinary, ((1948, 1948), (1948, 1948), (0, 0)))

    events = quietly()
    with oakum.Service("detector_at_import:load", preload="detector_at_import", warmup=(ordinary,)) as faces:
        assert faces(ordinary) == 1
        first = pids(faces.wait_ready(LONG))
        with hog(leave=2 * GIB):
            free = free_memory()
            with raises(oakum.OutOfMemory):
                faces(oversized)
            assert faces(ordinary) == 1
            print(*events, f"{(free - free_memory()) >> 20} MiB more are in use than before.", sep="\n")
            wait_until(lambda: free_memory() >= free - 128 * MIB, 5)
        assert ("restart", "out_of_memory") in kinds(events)
        second = pids(faces)
        print("Restarting took", timed(faces.restart)[1])
        assert faces(ordinary) == 1
        assert len({*first, *second, *pids(faces)}) == 3
