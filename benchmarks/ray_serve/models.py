"""The same model for every contender: it echoes bytes through the GPU, and one request kills its context."""

import oakum
import oakum.testing

POISON = b"poison"


def answer(data):
    if data == POISON:
        oakum.testing.fault()
    buffer = oakum.allocate(len(data), "cuda:0")
    buffer.write(data)
    return buffer.read()


def load(device):
    return answer


class Plain:
    """What Ray Serve's manual advises: a check that raises once the replica can no longer do its work."""

    def __init__(self):
        answer(b"warm")

    def __call__(self, data):
        return answer(data)

    def check_health(self):
        answer(b"probe")
