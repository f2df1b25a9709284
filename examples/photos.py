"""Ranks a folder of photos by sharpness, from eight threads.

At most two photos are on the GPU at once. One that finds it busy for half a second, or is too large for it,
is scored on the CPU. With no GPU the same code runs on the CPU alone.
"""

import argparse
import dataclasses
import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

import oakum
from oakum.core.sizes import parse_size

THREADS = 8
MAX_PIXELS = 250_000_000
FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}

Image.MAX_IMAGE_PIXELS = None  # Pillow warns from 89 megapixels, which cameras pass. MAX_PIXELS replaces it.


# The GPU is much the faster, so a photo queues for it briefly before it settles for the CPU.
@oakum.guard(slots=2, wait=0.5, cpu_slots=THREADS, fallback={"out_of_memory", "busy"})
def sharpness(pixels):
    """The root mean square of the Laplacian, in percent of white, and the device that computed it."""
    device = oakum.current()
    xp = device.xp
    grey = oakum.to(pixels).astype(xp.float32)
    edges = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:] - 4 * grey[1:-1, 1:-1]
    white = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    return 100 * float(xp.square(edges).mean()) ** 0.5 / white, device


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    score: float | None = None
    device: str | None = None
    error: str | None = None


def read_grey(path):
    """The photo as one channel of 8 bits, of 16 bits, or of floats from 0 to 1."""
    with Image.open(path, formats=FORMATS) as image:
        width, height = image.size
        if min(width, height) < 3:
            raise ValueError(f"{width} x {height} pixels is too small to have edges")
        if width * height > MAX_PIXELS:
            raise ValueError(f"{width} x {height} pixels is above {MAX_PIXELS // 10**6} megapixels")
        if image.mode.startswith(("I", "F")):  # Converting these to 8 bits would clip them.
            pixels = np.asarray(image)
            white, kind = (1, np.float32) if image.mode == "F" else (65535, np.uint16)
            if not 0 <= pixels.min() <= pixels.max() <= white:
                raise ValueError(f"its values are not all from 0 to {white}, so white is unknown")
            return pixels.astype(kind, copy=False)
        if image.has_transparency_data:  # What lies under transparent pixels is not part of the picture.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image if image.mode == "L" else image.convert("L"))


def score(path):
    try:
        pixels = read_grey(path)
    except UnidentifiedImageError:
        return Result(path.name, error="cannot be read: damaged, or not a photo")
    except Exception as error:  # A decoder may raise nearly anything on a damaged file.
        return Result(path.name, error=f"cannot be read: {getattr(error, 'strerror', None) or error}")
    try:
        value, device = sharpness(pixels)
    except MemoryError as error:
        return Result(path.name, error=f"too large for this machine's memory: {error}")
    return Result(path.name, value, str(device))


def rank(paths):
    """Every photo's result, the sharpest first and the unreadable last."""
    console = Console(stderr=True)
    threads = ThreadPoolExecutor(THREADS)
    try:
        done = as_completed([threads.submit(score, path) for path in paths])
        results = [future.result() for future in track(done, "Scoring", len(paths), console=console)]
    finally:
        threads.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for the whole folder.
    return sorted(results, key=lambda result: (result.score is None, -(result.score or 0), result.name))


def find_photos(folder):
    """The photos in the folder, and the names of whatever else is there."""
    if folder is None:
        from skimage.data import data_dir

        return sorted(path for path in Path(data_dir).iterdir() if path.suffix in (".png", ".jpg")), []
    entries = sorted(path for path in folder.expanduser().iterdir() if not path.name.startswith("."))
    photos = {path for path in entries if path.suffix.strip().lower() in SUFFIXES and not path.is_dir()}
    return sorted(photos), [path.name for path in entries if path not in photos]


def prepare(pool, limit):
    if pool == "oakum":
        oakum.install(pool="paged", limit=limit or None)
    device = oakum.current()
    try:
        xp = device.xp
    except oakum.Unavailable as error:
        print(f"Using the CPU only. {error}", file=sys.stderr)
        oakum.set_default(oakum.cpu())
        return
    if pool == "cupy" and limit and device.type == "cuda":
        with device:
            xp.get_default_memory_pool().set_limit(parse_size("limit", limit, device.memory().total))


def printable(text):
    """A file's name may hold control characters, or bytes that are not text."""
    text = os.fsencode(text).decode(errors="backslashreplace")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def show(results, skipped, stats, seconds):
    columns = Column("Photo", overflow="fold"), Column("Sharpness", justify="right"), Column("Ran on")
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for result in results:
        value = "" if result.score is None else f"{result.score:.2f}"
        table.add_row(printable(result.name), value, result.device or printable(result.error))
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    if skipped:
        names = ", ".join(map(printable, skipped[:5])) + (", ..." if len(skipped) > 5 else "")
        console.print(f"Skipped {len(skipped)} that are folders or of no known photo type: {names}")
    print(
        f"In {seconds:.1f} s: {stats.gpu_calls} on the GPU, {stats.cpu_calls} on the CPU, "
        f"{stats.retries} retries, {stats.failures} failures."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="by default, the photos that scikit-image bundles"
    )
    parser.add_argument("--limit", metavar="SIZE", help="the most GPU memory to use, such as 1GiB or 25%%")
    parser.add_argument("--pool", choices=("oakum", "cupy"), default="oakum", help="whose pool CuPy uses")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")
    # Overflow is this program's plan, and the table says where each photo ran.
    logging.getLogger("oakum").addFilter(lambda record: "fallback" not in record.getMessage())
    try:
        photos, skipped = find_photos(options.folder)
        prepare(options.pool, options.limit)
    except OSError as error:
        parser.error(f"cannot list the folder {printable(str(options.folder))}: {error.strerror}")
    except (ValueError, oakum.NoDevice) as error:
        parser.error(str(error))
    if not photos:
        parser.error(f"there are no photos in {printable(str(options.folder))} (types: {', '.join(FORMATS)})")

    start = time.perf_counter()
    results = rank(photos)
    seconds, stats = time.perf_counter() - start, sharpness.stats()
    if options.json:
        rows, counts = [dataclasses.asdict(result) for result in results], dataclasses.asdict(stats)
        print(json.dumps({"photos": rows, "skipped": skipped, "stats": counts, "seconds": seconds}, indent=2))
    else:
        show(results, skipped, stats, seconds)


if __name__ == "__main__":
    main()
