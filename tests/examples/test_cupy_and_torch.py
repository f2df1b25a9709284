import importlib.util
import pathlib
import re
import sys

import pytest
from PIL import Image

from examples.test_classifier import OFFLINE, save_colour_model
from support import run_python
from support.processes import describe

EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples" / "cupy_and_torch.py")

pytestmark = pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")


def label(folder, photos, **machine):
    """Runs the example under a limit of 1000 MiB, and gives what it said of each photo, by name."""
    save_colour_model(folder / "model")
    limited = ["-m", "oakum", "run", "--limit", "1000MiB", "--report", "--", sys.executable, EXAMPLE]
    paths = [str(folder / name) for name in photos]
    done = run_python(
        [*limited, *paths, "--model", str(folder / "model")], env=OFFLINE, check=False, **machine
    )
    print(describe(done))
    said = re.findall(r"^'.*/(.*?)': (.*)", re.sub(r" \(\d+%\)", "", done.stdout), re.MULTILINE)
    return dict(said), done


def test_with_no_gpu_numpy_and_pytorch_label_every_photo(tmp_path):
    Image.new("RGB", (640, 481), "red").save(tmp_path / "camera.JPG")
    Image.new("RGBA", (3, 900), "green").save(tmp_path / "thin Zoë.png")
    Image.new("I;16", (50, 40)).save(tmp_path / "deep.png")
    said, done = label(tmp_path, ["camera.JPG", "deep.png", "thin Zoë.png"])
    assert said == {
        "camera.JPG": "'red' on cpu",
        "deep.png": "ValueError: it has more than 8 bits a pixel",
        "thin Zoë.png": "'green' on cpu",
    }
    assert done.returncode == 1


@pytest.mark.gpu
def test_on_a_gpu_one_limit_holds_both_libraries_and_a_poster_goes_to_the_cpu(tmp_path):
    expected = {}
    for number in range(24):
        colour = ("red", "green")[number % 2]
        Image.new("RGB", (512 + 32 * number, 1024), colour).save(tmp_path / f"{number}.bmp")
        expected[f"{number}.bmp"] = f"'{colour}' on cuda:0"
    Image.new("RGB", (6144, 6144), "red").save(tmp_path / "poster.bmp")  # Its FFT holds 432 MiB thrice.
    names = list(expected)
    said, done = label(tmp_path, [*names[:12], "poster.bmp", *names[12:]], real=True)
    assert said == expected | {"poster.bmp": "'red' on cpu"}
    peak = re.search(r"oakum run: peak of ([\d.]+) MiB on .*((?:\n  .*)+)", done.stderr)
    assert 432 < float(peak[1]) <= 1000
    assert ("CuPy" in peak[2], "PyTorch" in peak[2]) == (True, True)
