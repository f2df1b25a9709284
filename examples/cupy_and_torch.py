"""Labels photos from four threads, with CuPy and PyTorch under one memory limit:

    oakum run --limit 2GiB --report -- python examples/cupy_and_torch.py ~/Pictures/*.jpg

CuPy resizes each photo and lends it to a PyTorch model through DLPack, with no copy. When either runs out of
memory, the guard empties both caches and tries again. A photo that still does not fit goes to NumPy and
PyTorch on the CPU, as every photo does where there is no GPU.

The limit comes from `oakum run`, so imports stay at the top. oakum.install(limit=...) would have to come
before `import torch`.
"""

import argparse
import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

import oakum

MODEL = "microsoft/resnet-50"
SIDE = 224
#: PyTorch keeps library handles and a workspace for each thread, and they count towards the limit.
THREADS = 4


class Labeller:
    def __init__(self, source: str) -> None:
        original = transformers.AutoModelForImageClassification.from_pretrained(source)
        settings = transformers.AutoImageProcessor.from_pretrained(source)
        self.mean, self.spread = settings.image_mean, settings.image_std
        self.labels = original.config.id2label
        self.model = oakum.per_device(lambda device: copy.deepcopy(original).to(device))

    @oakum.guard(slots=2, cpu_slots=2, fallback={"out_of_memory"})
    @torch.inference_mode()
    def label(self, photo: np.ndarray) -> tuple[str, float, oakum.Device]:
        device = oakum.current()
        xp = device.xp  # CuPy on a GPU, NumPy on the CPU
        pixels = (resize(oakum.to(photo), xp) / 255 - xp.asarray(self.mean)) / xp.asarray(self.spread)
        batch = torch.from_dlpack(pixels.astype(xp.float32)).permute(2, 0, 1).unsqueeze(0)
        chances = xp.from_dlpack(self.model()(batch).logits[0].float().softmax(0))
        best = int(chances.argmax())
        return self.labels[best], float(chances[best]), device


def resize(pixels: Any, xp: Any) -> Any:
    """Keeps the lowest frequencies along each axis, so that nothing aliases."""
    pixels = pixels.astype(xp.float32)
    for axis in (0, 1):
        pixels = xp.fft.irfft(xp.fft.rfft(pixels, axis=axis, norm="forward"), SIDE, axis=axis, norm="forward")
    return pixels


def read_rgb(path: str) -> np.ndarray:
    with Image.open(path) as image:
        if image.mode.startswith(("I", "F")):  # Converting would clip it.
            raise ValueError("it has more than 8 bits a pixel")
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    try:
        labeller = Labeller(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use the model {options.model!r}: {error}")

    threads, status = ThreadPoolExecutor(THREADS), 0
    try:
        futures = [threads.submit(lambda p: labeller.label(read_rgb(p)), path) for path in options.photos]
        for path, future in zip(options.photos, futures, strict=True):
            try:
                label, chance, device = future.result()
                print(f"{path!r}: {label!r} ({chance:.0%}) on {device}")
            except Exception as error:  # A decoder may raise nearly anything on a damaged file.
                print(f"{path!r}: {type(error).__name__}: {error}")
                status = 1
    finally:
        threads.shutdown(cancel_futures=True)  # Ctrl-C should not wait for every photo.
    print(labeller.label.stats())
    return status


if __name__ == "__main__":
    sys.exit(main())
