"""Loses a worker, and prints what the service answers before and after."""

import json
import os
import signal

import numpy as np

import oakum
from oakum.testing import fault


class Model:
    def __init__(self, device):
        self.device = device
        self.weights = oakum.shared_weights(lambda: np.arange(1_000_000))

    def __call__(self, batch):
        return [str(self.device), int(self.weights @ batch)]

    def die(self):
        if self.device.type == "cuda":
            fault()
        os.kill(os.getpid(), signal.SIGKILL)


with oakum.Service(Model, standby=1, limit="64MiB") as service:
    batch = np.ones(1_000_000, int)
    before = service(batch)
    error = service.method("die").submit().exception()
    print(json.dumps([before, type(error).__name__, service(batch)]))
