"""``examples/photos.py``, run as its users run it."""

import json
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import oakum
from support import isolated, run_python

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "photos.py")


def run(*arguments, **options):
    return run_python([EXAMPLE, *map(str, arguments)], **options)


def ranking(*arguments, **options):
    return {row["name"]: row for row in json.loads(run(*arguments, "--json", **options).stdout)["photos"]}


def camera():
    from skimage import data

    return data.camera()


def test_the_bundled_photos_are_ranked_in_a_table_with_the_guards_counts():
    output = run().stdout
    rows = [line.split() for line in output.splitlines() if ".png" in line or ".jpg" in line]
    scores = {name: float(score) for name, score, _ in rows}
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert scores["grass.png"] > scores["camera.png"] > scores["clock_motion.png"]
    assert {device for *_, device in rows} == {"cpu"}
    assert f"0 on the GPU, {len(rows)} on the CPU, 0 retries, 0 failures" in output


def test_one_picture_gets_scipys_score_however_it_was_saved(tmp_path):
    from scipy import ndimage

    pixels = camera()[:300]
    grey, deep = Image.fromarray(pixels), pixels.astype(np.uint16) * 257
    forms = {
        "grey.png": grey,
        "RGB.PNG": grey.convert("RGB"),
        "rgba.png": grey.convert("RGBA"),
        "palette.gif": grey.convert("P"),
        "cmyk.tif": grey.convert("CMYK"),
        "rotated.Bmp": grey.rotate(90, expand=True),
        "16-bit.png": Image.fromarray(deep),
        "16-bit.pgm": Image.fromarray(deep),
        "big-endian.TIFF": Image.fromarray(deep.astype(">u2")),
        "float.tif": Image.fromarray(pixels / np.float32(255)),
        "Crème brûlée 写真.png": grey,
    }
    for name, image in forms.items():
        image.save(tmp_path / name)
    grey.save(tmp_path / "really-a-png.jpg", "PNG")
    invisible = grey.convert("RGBA")
    invisible.putalpha(0)
    invisible.save(tmp_path / "invisible.png")

    scores = {name: row["score"] for name, row in ranking(tmp_path).items()}
    assert scores.pop("invisible.png") == 0
    expected = 100 * np.sqrt(np.mean(ndimage.laplace(pixels / 255)[1:-1, 1:-1] ** 2))
    assert scores == pytest.approx(dict.fromkeys([*forms, "really-a-png.jpg"], expected), rel=1e-5)


def test_each_bad_file_gets_one_clear_row_and_names_stay_text(tmp_path):
    Image.fromarray(camera()).save(tmp_path / "good.jpg")
    whole = (tmp_path / "good.jpg").read_bytes()
    files = {
        "[red]:smile:\x1b[2J.jpg": whole,
        os.fsdecode(b"caf\xe9.jpg"): whole,
        "cut.jpg": whole[: len(whole) // 2],
        "empty.png": b"",
        "dot.pgm": b"P5 1 1 255 x",
        "vast.pgm": b"P5 90000 90000 255 ",
        "phone.heic": b"",
        "._good.jpg": b"",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "gone.png").symlink_to("nowhere")

    output = run(tmp_path, env={"COLUMNS": 200}).stdout
    expected = {
        "good.jpg": "cpu",
        r"[red]:smile:\x1b[2J.jpg": "cpu",
        r"caf\xe9.jpg": "cpu",
        "cut.jpg": "truncated",
        "empty.png": "damaged, or not a photo",
        "dot.pgm": "too small",
        "vast.pgm": "above 250 megapixels",
        "gone.png": "No such file",
        "phone.heic": "Skipped 1",
    }
    for name, outcome in expected.items():
        assert [outcome in line for line in output.splitlines() if name in line] == [True], (name, output)
    assert "3 on the CPU" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["{}/absent"], "No such file"), (["{}"], "no photos"), (["--limit", "lots"], "limit must be")],
)
def test_a_wrong_argument_gets_a_message_and_no_traceback(tmp_path, arguments, message):
    done = run(*(argument.format(tmp_path) for argument in arguments), check=False)
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]


def test_a_gpu_without_cupy_means_the_cpu_and_a_notice():
    code = f"import runpy, sys; sys.modules['cupy'] = None; runpy.run_path({EXAMPLE!r}, run_name='__main__')"
    done = run_python(code, gpus=1)
    assert "Using the CPU only. Arrays on a GPU need CuPy" in done.stderr
    assert " 0 on the GPU" in done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("pool", ["oakum", "cupy"])
def test_the_bundled_photos_score_the_same_on_a_gpu_with_either_pool(pool):
    on_gpu, on_cpu = ranking("--pool", pool, "--limit", "1GiB", real=True), ranking()
    assert "cuda:0" in {row["device"] for row in on_gpu.values()}
    for name, row in on_cpu.items():
        assert on_gpu[name]["score"] == pytest.approx(row["score"], rel=1e-4), name


@pytest.mark.whole_card
@isolated(on="gpu", timeout=240)
def test_200_photos_of_up_to_100_megapixels_are_all_scored_within_1_gib(tmp_path):
    import time
    from collections import Counter

    photos = runpy.run_path(EXAMPLE)["main"].__globals__
    # Here a photo waits for its turn however long that takes, so only its size can send it to the CPU.
    patient = photos["sharpness"].policy.options() | {"fallback": "out_of_memory", "wait": None}
    photos["sharpness"] = oakum.guard(**patient)(photos["sharpness"].__wrapped__)
    tile = camera()
    megapixels = 0.1 * 1000 ** (np.linspace(0, 1, 200) ** 2)  # Most are small, as in a real folder.
    np.random.default_rng(0).shuffle(megapixels)
    sizes = {f"{number}.pgm": size for number, size in enumerate(megapixels)}

    def save_and_score_on_the_cpu(name):
        height = round((sizes[name] * 1e6 / 1.5) ** 0.5)
        width = round(1.5 * height)
        pixels = np.tile(tile, (height // len(tile) + 1, width // len(tile) + 1))[:height, :width]
        (tmp_path / name).write_bytes(b"P5 %d %d 255\n" % (width, height) + pixels.tobytes())
        with oakum.cpu():
            return photos["sharpness"].__wrapped__(pixels)[0]

    start = time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        expected = dict(zip(sizes, threads.map(save_and_score_on_the_cpu, sizes), strict=True))
    prepared = time.perf_counter()

    events = []
    oakum.on_event(events.append)
    photos["prepare"]("oakum", "1GiB")
    smallest, largest = (tmp_path / pick(sizes, key=sizes.get) for pick in (min, max))
    alone = [photos["score"](path).device for path in (smallest, largest, smallest)]
    assert alone == ["cuda:0", "cpu", "cuda:0"]
    assert [event.reason for event in events if event.kind == "fallback"] == ["out_of_memory"]

    warm = time.perf_counter()
    results = photos["rank"]([tmp_path / name for name in sizes])
    ranked = time.perf_counter()
    photos["score"](smallest)  # A fallback empties the pool, and the last photo may have been one.
    for name in sizes:
        (tmp_path / name).unlink()
    on_gpu = [sizes[result.name] for result in results if result.device == "cuda:0"]
    on_cpu = [sizes[result.name] for result in results if result.device == "cpu"]
    released, memory = oakum.empty_cache(), oakum.gpu(0).memory()
    print(
        f"Seconds to make: {prepared - start:.1f}, warm: {warm - prepared:.1f}, rank: {ranked - warm:.1f}.",
        f"{len(on_gpu)} ran on the GPU, the largest of {max(on_gpu, default=0):.1f} megapixels.",
        f"{len(on_cpu)} ran on the CPU, the smallest of {min(on_cpu, default=0):.1f} megapixels.",
        f"Worst relative error: {max(abs((r.score or 0) / expected[r.name] - 1) for r in results):.1e}.",
        Counter((event.kind, event.reason) for event in events),
        photos["sharpness"].stats(),
        f"Released {released} bytes, leaving: {memory}",
        sep="\n",
    )
    assert {result.name: result.score for result in results} == pytest.approx(expected, rel=1e-4)
    # Scoring holds four float32 copies at once. Just under the limit, rounding to pages decides.
    fitting = (1 << 30) / 16e6
    assert max(on_gpu) < fitting
    assert min(on_cpu) > 0.95 * fitting
    assert 0 < released <= memory.peak <= 1 << 30
    assert memory.used == memory.cached == sys.modules["cupy"].get_default_memory_pool().total_bytes() == 0
