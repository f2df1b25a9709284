"""The model: a photo's sharpness and main colours. Only the workers of `oakum serve` import this."""

import numpy as np
from numpy.typing import NDArray

import oakum

COLOURS = {
    "black": (0, 0, 0),
    "grey": (128, 128, 128),
    "white": (255, 255, 255),
    "red": (220, 30, 30),
    "orange": (245, 140, 20),
    "yellow": (245, 225, 40),
    "green": (50, 150, 50),
    "blue": (40, 80, 210),
    "purple": (130, 50, 160),
    "pink": (245, 160, 190),
    "brown": (120, 75, 40),
}
STEP = 8
NOTABLE = 0.05


def build_table():
    """The nearest of COLOURS, for each step of red, green and blue."""
    steps = np.moveaxis(np.indices((256 // STEP,) * 3), 0, -1) * STEP + STEP // 2
    distances = np.square(steps[..., None, :] - np.array(list(COLOURS.values()))).sum(-1)
    return oakum.to(distances.argmin(-1).astype(np.int32))


def notable(shares):
    ranked = sorted(zip(shares, COLOURS, strict=True), reverse=True)
    return {name: round(share, 3) for share, name in ranked if share >= NOTABLE}


def load(device):
    xp = device.xp
    table = oakum.shared_weights(build_table)

    # Photos of one shape share a batch, of at most 16 megapixels.
    @oakum.batched(max_size=16 << 20, key=lambda pixels: pixels.shape, size=lambda pixels: pixels.size // 3)
    def describe(pixels: list[NDArray[np.uint8]]):
        """Each of ``pixels`` is height x width x 3 bytes."""
        photos = oakum.to(np.stack(pixels))
        grey = photos.mean(axis=3, dtype=xp.float32)
        edges = grey[:, :-2, 1:-1] + grey[:, 2:, 1:-1] + grey[:, 1:-1, :-2] + grey[:, 1:-1, 2:]
        edges -= 4 * grey[:, 1:-1, 1:-1]
        steps = photos // STEP
        nearest = table[steps[..., 0], steps[..., 1], steps[..., 2]].reshape(len(photos), -1)
        nearest += xp.arange(len(photos), dtype=xp.int32)[:, None] * len(COLOURS)  # Each has its own bins.
        counts = xp.bincount(nearest.ravel(), minlength=len(photos) * len(COLOURS)).reshape(len(photos), -1)
        return {
            "sharpness": [
                round(100 * each**0.5 / 255, 2) for each in xp.square(edges).mean(axis=(1, 2)).tolist()
            ],
            "colours": [notable(shares) for shares in (counts / nearest.shape[1]).tolist()],
            "device": [str(device)] * len(photos),
        }

    describe(np.zeros((3, 3, 3), np.uint8))  # So that a standby has its kernels before it is needed.
    return describe
