"""The error classes."""

import pickle

import pytest

import oakum

NAMES = (
    "OakumError OutOfMemory TooLarge ContextLost WorkerDied DeadlineExceeded Busy Unavailable NoDevice InUse"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_an_error_crosses_processes_with_its_message_device_and_notes(name):
    error = getattr(oakum, name)("It happened.", device=oakum.gpu(1))
    error.add_note("In a worker.")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, oakum.OakumError)
    assert (type(copy), str(copy), copy.device) == (type(error), "It happened.", "cuda:1")
    assert copy.__notes__ == ["In a worker."]


def test_pythons_own_handlers_catch_them():
    assert issubclass(oakum.TooLarge, oakum.OutOfMemory)
    assert issubclass(oakum.OutOfMemory, MemoryError)
    assert issubclass(oakum.DeadlineExceeded, TimeoutError)
