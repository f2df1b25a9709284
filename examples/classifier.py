"""Labels a folder of photos with a model from the Hugging Face hub, behind a Service.

With --poison some requests bring their worker down: on a GPU by a device-side assert, and on the CPU by a
segmentation fault. Each costs that one request, and the next photo is labelled by a standby.
"""

import argparse
import collections
import ctypes
import dataclasses
import faulthandler
import functools
import importlib.util
import json
import logging
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from photos import FORMATS, MAX_PIXELS, find_photos, printable
from PIL import Image, ImageOps, UnidentifiedImageError
from rich import box
from rich.console import Console
from rich.table import Column, Table

import oakum

MODEL = "microsoft/resnet-50"
#: Photos are shrunk to this before they are sent. Classifiers take far less.
LONGEST_SIDE = 1024
#: Scaling a thin strip up to a model's size could take gigabytes, so only its middle is used.
MOST_ASPECT = 8
IN_FLIGHT = 8


class Classifier:
    """It is made in each worker. Only the first reads the model: the others map its weights."""

    def __init__(self, source, device):
        self.device = device
        self.prepare, self.model = oakum.shared_weights(lambda: build(source, device))

    def __call__(self, pixels, poisoned=False):
        import torch

        with torch.inference_mode():
            batch = self.prepare(images=Image.fromarray(pixels), return_tensors="pt")
            chances = self.model(**oakum.to(batch)).logits[0].softmax(0)
            if poisoned and self.device.type == "cuda":
                chances[torch.tensor([len(chances)], device=chances.device)].item()
            elif poisoned:
                faulthandler.disable()  # Its report would bury the table.
                ctypes.string_at(0)
            best = int(chances.argmax())
            return self.model.config.id2label[best], float(chances[best])


def build(source, device):
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if source is None:
        prepare = transformers.ConvNextImageProcessor(size={"shortest_edge": 224})
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    else:
        prepare = transformers.AutoImageProcessor.from_pretrained(source)
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            source, output_loading_info=True
        )
        if untrained := set(report["missing_keys"]) & set(dict(model.named_parameters())):
            raise ValueError(f"it is not a trained classifier: it has no {min(untrained)}")
    return prepare, model.to(device).eval()


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    label: str | None = None
    chance: float | None = None
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Recovery:
    error: str
    milliseconds: float


def read_rgb(path):
    """The photo upright, in 8-bit colour, and no larger than it need be."""
    with Image.open(path, formats=FORMATS) as opened:
        if opened.width * opened.height > MAX_PIXELS:
            raise ValueError(
                f"{opened.width} x {opened.height} pixels is above {MAX_PIXELS // 10**6} megapixels"
            )
        opened.draft("RGB", (LONGEST_SIDE, LONGEST_SIDE))
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # Converting these to 8 bits would clip them.
        pixels, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError(f"its values are not all from 0 to {white}, so white is unknown")
        image = Image.fromarray(np.rint(pixels * np.float32(255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    width, height = (min(side, MOST_ASPECT * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height)).convert("RGB")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return np.asarray(image)


def label_all(classify, paths, poison):
    """Each photo's result in order, and a recovery for each poisoned request."""
    results, recoveries, sent = {}, [], 0
    waiting = collections.deque()

    def collect(leave):
        while len(waiting) > leave:
            path, future = waiting.popleft()
            try:
                results[path] = Result(path.name, *future.result())
            except oakum.Unavailable:
                raise
            except Exception as error:
                results[path] = Result(path.name, error=f"{type(error).__name__}: {first_line(error)}")

    for path in paths:
        try:
            pixels = read_rgb(path)
        except UnidentifiedImageError:
            results[path] = Result(path.name, error="cannot be read: damaged, or not a photo")
            continue
        except Exception as error:  # A decoder may raise nearly anything on a damaged file.
            reason = getattr(error, "strerror", None) or error
            results[path] = Result(path.name, error=f"cannot be read: {reason}")
            continue
        sent += 1
        if poison and sent % poison == 0:
            collect(leave=0)
            classify.wait_ready()  # So that each time is that of one fault, with the standby back in place.
            try:
                classify(pixels, poisoned=True)
            except (oakum.ContextLost, oakum.WorkerDied) as error:
                start = time.perf_counter()
                waiting.append((path, classify.submit(pixels)))
                collect(leave=0)
                recoveries.append(Recovery(type(error).__name__, (time.perf_counter() - start) * 1e3))
            else:
                raise AssertionError("The poison did no harm.")
        else:
            waiting.append((path, classify.submit(pixels)))
            collect(leave=IN_FLIGHT)
    collect(leave=0)
    return [results[path] for path in paths], recoveries


def first_line(error):
    return str(error).strip().partition("\n")[0]


def show(results, skipped, recoveries, device):
    columns = Column("Photo", overflow="fold"), Column("Label"), Column("Chance", justify="right")
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for result in results:
        chance = "" if result.error else f"{result.chance:.0%}"
        table.add_row(printable(result.name), printable(result.error or result.label), chance)
    Console(markup=False, emoji=False, highlight=False).print(table)
    if skipped:
        names = ", ".join(map(printable, skipped[:5])) + (", ..." if len(skipped) > 5 else "")
        print(f"Skipped {len(skipped)} that are folders or of no known photo type: {names}")
    print(f"Labelled {sum(not result.error for result in results)} of {len(results)} photos on {device}.")
    for recovery in recoveries:
        print(f"Poisoned: {recovery.error}, and the next answer {recovery.milliseconds:.1f} ms later.")
    if len(recoveries) > 1:
        print(f"The median was {statistics.median(each.milliseconds for each in recoveries):.1f} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="by default, the photos that scikit-image bundles"
    )
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    models.add_argument(
        "--random-weights", action="store_true", help="an untrained ResNet-50: needs no network"
    )
    parser.add_argument(
        "--poison",
        type=int,
        nargs="?",
        const=5,
        metavar="N",
        help="a fault before every Nth photo (default: 5)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")
    if missing := [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]:
        sys.exit(f"This example needs more packages: pip install {' '.join(missing)}")
    if options.poison is not None and options.poison < 1:
        parser.error(f"--poison must be 1 or more, not {options.poison}")
    try:
        photos, skipped = find_photos(options.folder)
    except OSError as error:
        parser.error(f"cannot list the folder {printable(str(options.folder))}: {error.strerror}")
    if not photos:
        parser.error(f"there are no photos in {printable(str(options.folder))} (types: {', '.join(FORMATS)})")
    if options.random_weights:
        print("The weights are random, so the labels mean nothing.", file=sys.stderr)
    if options.poison:
        logging.getLogger("oakum").setLevel(logging.ERROR)  # The faults are this program's plan.
        if options.poison > len(photos):
            print(f"With fewer than {options.poison} photos, none is poisoned.", file=sys.stderr)

    source = None if options.random_weights else os.path.expanduser(options.model.strip())
    load, blank = functools.partial(Classifier, source), np.zeros((224, 224, 3), np.uint8)
    try:
        with oakum.Service(load, standby=1, timeout=60, warmup=(blank,)) as classify:
            device = classify.wait_ready().health().workers[0].device
            results, recoveries = label_all(classify, photos, options.poison)
    except oakum.Unavailable as error:
        sys.exit(
            f"Cannot use the model {printable(source or 'with random weights')}: "
            f"{printable(first_line(error.__cause__ or error))}\n"
            "With no network, pass --model FOLDER or --random-weights."
        )
    except oakum.NoDevice as error:
        sys.exit(str(error))

    if options.json:
        rows, times = ([dataclasses.asdict(each) for each in found] for found in (results, recoveries))
        print(
            json.dumps({"device": device, "photos": rows, "skipped": skipped, "recoveries": times}, indent=2)
        )
    else:
        show(results, skipped, recoveries, device)


if __name__ == "__main__":
    main()
