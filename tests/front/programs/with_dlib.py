"""Finds the faces in a square photo whose side is the first argument."""

import importlib.util
import pathlib
import sys

import dlib
import numpy as np
from skimage import data
from stages import go_through

assert dlib.DLIB_USE_CUDA
dlib.set_dnn_prefer_smallest_algorithms()
MODELS = pathlib.Path(importlib.util.find_spec("face_recognition_models").origin).parent / "models"
PORTRAIT = data.astronaut()[20:220, 120:320]
detectors = []


def find_faces(side):
    if not detectors:
        detectors.append(dlib.cnn_face_detection_model_v1(str(MODELS / "mmod_human_face_detector.dat")))
    photo = np.zeros((side, side, 3), np.uint8)
    photo[:200, :200] = photo[-200:, -200:] = PORTRAIT
    boxes = sorted((face.rect.left(), face.rect.top(), face.rect.right()) for face in detectors[0](photo, 0))
    assert boxes
    return [edge for box in boxes for edge in box]


# It has no arrays of its own to pile up, so the photo grows instead.
go_through(
    lambda: find_faces(int(sys.argv[1])),
    lambda step: find_faces(min(1024 * (step + 1), 4096)),
    detectors.clear,
    chunk=0,
)
