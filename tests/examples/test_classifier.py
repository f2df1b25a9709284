import importlib.util
import json
import pathlib

import numpy as np
import pytest
from PIL import Image

from support import run_python

EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples" / "classifier.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")


def save_colour_model(folder):
    """A ResNet of one layer whose weights pass each channel through, so it names a photo's main colour."""
    from safetensors.numpy import save_file

    def convolution(name, size, gain):
        kernel = np.zeros((3, 3, size, size))
        kernel[:, :, size // 2, size // 2] = gain * np.eye(3)
        values = {
            "weight": np.ones(3),
            "bias": np.zeros(3),
            "running_mean": np.zeros(3),
            "running_var": np.ones(3),
        }
        found = {f"resnet.{name}.normalization.{key}": value for key, value in values.items()}
        return found | {f"resnet.{name}.convolution.weight": kernel}

    weights = convolution("embedder.embedder", 7, 1) | {
        "classifier.1.weight": np.eye(3),
        "classifier.1.bias": np.zeros(3),
    }
    for layer in range(2):
        weights |= convolution(f"encoder.stages.0.layers.0.layer.{layer}", 3, 0)
    folder.mkdir()
    save_file(
        {name: value.astype(np.float32) for name, value in weights.items()}, folder / "model.safetensors"
    )
    sizes = {"embedding_size": 3, "hidden_sizes": [3], "depths": [1], "layer_type": "basic"}
    labels = dict(enumerate(["red", "green", "[bold]blue"]))
    (folder / "config.json").write_text(json.dumps({"model_type": "resnet", "id2label": labels, **sizes}))
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}})
    )


def test_every_photo_is_labelled_although_requests_are_poisoned(tmp_path):
    save_colour_model(tmp_path / "model")
    photos = tmp_path / "photos"
    photos.mkdir()
    Image.new("RGB", (3000, 2000), "red").save(photos / "camera.JPG")
    Image.new("RGBA", (1, 30_000), "green").save(photos / "thin Zoë.png")
    Image.new("RGB", (50, 40), "blue").convert("P").save(photos / "palette.gif")
    (photos / "broken.jpg").write_text("not a photo")

    arguments = [EXAMPLE, str(photos), "--model", str(tmp_path / "model"), "--poison", "2", "--json"]
    report = json.loads(run_python(arguments, env=OFFLINE).stdout)
    assert {photo["name"]: photo["label"] or photo["error"] for photo in report["photos"]} == {
        "broken.jpg": "cannot be read: damaged, or not a photo",
        "camera.JPG": "red",
        "palette.gif": "[bold]blue",
        "thin Zoë.png": "green",
    }
    assert [recovery["error"] for recovery in report["recoveries"]] == ["WorkerDied"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--poison", "0"], "must be 1 or more"), (["no such folder"], "cannot list the folder")],
)
def test_bad_arguments_are_named(arguments, words):
    done = run_python([EXAMPLE, *arguments], check=False)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.mark.gpu
def test_on_a_gpu_the_poison_is_a_dead_context():
    done = run_python([EXAMPLE, "--random-weights", "--poison", "8", "--json"], real=True, env=OFFLINE)
    report = json.loads(done.stdout)
    print(report["recoveries"])
    assert "the labels mean nothing" in done.stderr
    assert report["device"] == "cuda:0"
    assert [photo["error"] for photo in report["photos"] if not photo["label"]] == []
    assert [each["error"] for each in report["recoveries"]] == ["ContextLost"] * (len(report["photos"]) // 8)
