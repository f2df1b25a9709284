"""The model of examples/web, which needs no web server."""

import importlib.util
import os
import sys

import pytest

import oakum
from service.common import LONG
from support import isolated
from support.processes import TESTS


@isolated(on="none")
def test_photos_in_one_batch_are_described_as_they_are_alone():
    import numpy as np

    sys.path.insert(0, os.path.join(os.path.dirname(TESTS), "examples", "web"))
    import model

    chance = np.random.default_rng(0)
    photos = [chance.integers(0, top, (20, 30, 3), "u1") for top in (40, 128, 256)]
    describe = model.load(oakum.cpu())
    together = describe.function(photos)
    alone = [describe(photo) for photo in photos]
    assert together == {name: [each[name] for each in alone] for name in alone[0]}
    assert len(set(together["sharpness"])) == 3


@pytest.mark.skipif(importlib.util.find_spec("cupy") is None, reason="needs CuPy")
@isolated(on="gpu", timeout=90)
def test_the_model_says_the_same_on_a_gpu_as_on_the_cpu():
    import numpy as np

    sys.path.insert(0, os.path.join(os.path.dirname(TESTS), "examples", "web"))
    import model

    flag = np.zeros((30, 40, 3), "u1")
    flag[:, :30], flag[:, 30:] = (255, 0, 0), (0, 0, 255)
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), "u1")
    noise.flags.writeable = False  # As Pillow gives it.
    with oakum.cpu():
        on_the_cpu = model.load(oakum.cpu())
        expected = [on_the_cpu(photo) for photo in (flag, noise)]
    with oakum.Service("model:load") as describe:
        found = list(describe.wait_ready(LONG).map([flag, noise]))
        assert describe.health().shared_bytes >= 4 * (256 // model.STEP) ** 3
    assert found[0]["colours"] == {"red": 0.75, "blue": 0.25}
    for answer, reference in zip(found, expected, strict=True):
        assert answer["device"] == "cuda:0"
        assert answer["colours"] == pytest.approx(reference["colours"], abs=0.0011)
        assert answer["sharpness"] == pytest.approx(reference["sharpness"], abs=0.011)
