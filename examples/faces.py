"""Finds faces in a folder of photos with dlib: its CNN on the GPU, and HOG for a photo that does not fit.

With no folder it uses three portraits, the middle one of 17 megapixels. On a large card, add --free 1GiB to
see that one go to the CPU and the next return to the GPU. It needs dlib, and for the GPU a CUDA build of dlib
and the face-recognition-models package.
"""

import argparse
import contextlib
import functools
import importlib.util
import sys
from pathlib import Path

import numpy as np
from photos import FORMATS, MAX_PIXELS, find_photos, printable, read_grey
from PIL import Image, ImageOps, UnidentifiedImageError

import oakum
from oakum.testing import hog

try:
    import dlib
except ModuleNotFoundError:
    sys.exit("This example needs dlib: pip install dlib face-recognition-models")


@oakum.per_device
def detector(device):
    # A CUDA build of dlib runs its CNN on the GPU only, so the CPU gets another detector.
    if device.type == "cpu":
        return dlib.get_frontal_face_detector()
    cnn = dlib.cnn_face_detection_model_v1(str(cnn_model()))
    return lambda pixels: [face.rect for face in cnn(pixels)]


# Neither detector can be shared between threads, so each device has one slot.
@oakum.guard(slots=1, cpu_slots=1, fallback={"out_of_memory", "context_lost"})
def find_faces(pixels):
    """Each face as (left, top, right, bottom), and the device that found them."""
    return [(box.left(), box.top(), box.right(), box.bottom()) for box in detector()(pixels)], oakum.current()


def cnn_model():
    package = importlib.util.find_spec("face_recognition_models")  # Importing it needs an old setuptools.
    return package and Path(package.origin).parent / "models" / "mmod_human_face_detector.dat"


def read_upright(path):
    """8-bit RGB, turned as the camera was held."""
    with Image.open(path, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(
                f"{image.width} x {image.height} pixels is above {MAX_PIXELS // 10**6} megapixels"
            )
        upright = image
        if image.mode.startswith(("I", "F")):  # Converting these to 8 bits would clip them.
            upright = Image.fromarray(
                (read_grey(path) * (255 if image.mode == "F" else 1 / 257)).astype("uint8")
            )
            upright.getexif().update(image.getexif())
        elif image.has_transparency_data:
            upright = image.convert("RGBA")
        return np.array(ImageOps.exif_transpose(upright).convert("RGB"))


def samples():
    """Each sample's name, and a function that makes it."""
    from skimage.data import astronaut

    return {
        "astronaut": astronaut,
        "astronaut on a poster": lambda: np.pad(astronaut(), ((1792, 1792), (1792, 1792), (0, 0))),
        "astronaut mirrored": lambda: astronaut()[:, ::-1].copy(),
    }


def describe(read):
    try:
        pixels = read()
    except UnidentifiedImageError:
        return "cannot be read: damaged, or not a photo"
    except Exception as error:  # A decoder may raise nearly anything on a damaged file.
        return f"cannot be read: {getattr(error, 'strerror', None) or error}"
    try:
        faces, device = find_faces(pixels)
    except MemoryError as error:
        return f"too large for this machine's memory: {error}"
    count = "1 face" if len(faces) == 1 else f"{len(faces)} faces"
    method = "HOG" if device.type == "cpu" else "CNN"
    return f"{pixels.shape[1]} x {pixels.shape[0]}, {count} by {method} on {device} {faces or ''}".rstrip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="by default, three sample portraits")
    parser.add_argument("--free", metavar="SIZE", help="fill the GPU until only this much is free")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")

    with contextlib.ExitStack() as stack:
        try:
            if options.folder is None:
                photos, skipped = samples(), []
            else:
                paths, skipped = find_photos(options.folder)
                photos = {path.name: functools.partial(read_upright, path) for path in paths}
            if not photos:
                parser.error(f"there are no photos in {printable(str(options.folder))}")
            if oakum.current().type == "cuda" and not (dlib.DLIB_USE_CUDA and cnn_model()):
                missing = "face-recognition-models" if dlib.DLIB_USE_CUDA else "a dlib built for CUDA"
                print(f"Using the CPU only, since the GPU needs {missing}.", file=sys.stderr)
                oakum.set_default(oakum.cpu())
            if options.free and oakum.current().type == "cuda":
                stack.enter_context(hog(leave=options.free))
        except OSError as error:
            parser.error(f"cannot list the folder {printable(str(options.folder))}: {error.strerror}")
        except (ValueError, oakum.NoDevice) as error:
            parser.error(str(error))
        for name, read in photos.items():
            print(printable(f"{name}: {describe(read)}"), flush=True)

    if skipped:
        print(f"Skipped {len(skipped)} that are folders or of no known photo type.")
    stats = find_faces.stats()
    print(f"{stats.gpu_calls} on the GPU, {stats.cpu_calls} on the CPU, {stats.retries} retries.")


if __name__ == "__main__":
    main()
