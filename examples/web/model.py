"""The model: a photo's sharpness and main colours. Only the workers of `oakum serve` import this."""

import numpy as np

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


def load(device):
    xp = device.xp
    table = oakum.shared_weights(build_table)

    def describe(pixels):
        """``pixels`` is height x width x 3 bytes."""
        photo = oakum.to(pixels)
        grey = photo.mean(axis=2, dtype=xp.float32)
        edges = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:] - 4 * grey[1:-1, 1:-1]
        steps = photo // STEP
        nearest = table[steps[..., 0], steps[..., 1], steps[..., 2]].ravel()
        shares = (xp.bincount(nearest, minlength=len(COLOURS)) / nearest.size).tolist()
        ranked = sorted(zip(shares, COLOURS, strict=True), reverse=True)
        return {
            "sharpness": round(100 * float(xp.square(edges).mean()) ** 0.5 / 255, 2),
            "colours": {name: round(share, 3) for share, name in ranked if share >= NOTABLE},
            "device": str(device),
        }

    describe(np.zeros((3, 3, 3), np.uint8))  # So that a standby has its kernels before it is needed.
    return describe
