import ast
import importlib.util
import pathlib

import numpy as np
import pytest
from PIL import Image

from support import run_python

EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples" / "faces.py")

needs_dlib = pytest.mark.skipif(importlib.util.find_spec("dlib") is None, reason="needs dlib")


def test_without_dlib_it_says_what_to_install():
    code = f"""
        import os, runpy, sys
        sys.modules["dlib"] = None
        sys.path.append(os.path.dirname({EXAMPLE!r}))
        runpy.run_path({EXAMPLE!r}, run_name="__main__")
    """
    done = run_python(code, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("This example needs dlib: pip install")


@needs_dlib
def test_photos_as_people_save_them_show_their_face_and_a_corrupt_one_gets_a_row(tmp_path):
    from skimage.data import astronaut

    portrait = Image.fromarray(astronaut())
    sideways = Image.Exif()
    sideways[0x0112] = 6
    portrait.rotate(90).save(tmp_path / "phone.JPG", exif=sideways)
    portrait.convert("RGBA").save(tmp_path / "Zoë.png")
    Image.fromarray(np.array(portrait.convert("L"), np.uint16) * 257).save(tmp_path / "deep.png")
    (tmp_path / "broken.jpg").write_text("not a photo")

    rows = dict(line.split(": ", 1) for line in run_python([EXAMPLE, str(tmp_path)]).stdout.splitlines()[:-1])
    assert rows.pop("broken.jpg").startswith("cannot be read")
    assert set(rows) == {"phone.JPG", "Zoë.png", "deep.png"}
    for row in rows.values():
        boxes = ast.literal_eval(row.partition("by HOG on cpu ")[2])
        assert any(left < 225 < right and top < 120 < bottom for left, top, right, bottom in boxes), row


@pytest.mark.gpu
@pytest.mark.whole_card
@needs_dlib
def test_the_oversized_photo_goes_to_the_cpu_and_the_next_returns_to_the_gpu():
    done = run_python([EXAMPLE, "--free", "2GiB"], real=True, timeout=60)
    print(done.stdout, done.stderr)
    if "Using the CPU only" in done.stderr:
        pytest.skip(done.stderr.strip())
    first, middle, last, _ = done.stdout.splitlines()
    assert "1 face by CNN on cuda:0" in first
    assert "by HOG on cpu" in middle
    assert "1 face by CNN on cuda:0" in last
    assert "rebuild" in done.stderr
