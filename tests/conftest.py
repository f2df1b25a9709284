"""Tests marked ``gpu`` need a real one. They skip without it, or fail under ``--require-gpu``."""

import fcntl
import signal

import pytest

from support import has_real_gpu

NO_GPU = "needs a real NVIDIA GPU, and this machine has no usable one"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail tests that need a missing GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_card: fills the GPU or reads its free memory, so runs alone")
    # A background job starts with SIGINT ignored. The processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_real_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail(f"This test {NO_GPU}.", pytrace=False)
        pytest.skip(NO_GPU)


@pytest.fixture(autouse=True)
def share_the_card(request, tmp_path_factory):
    """Under xdist, a ``whole_card`` test waits for every other GPU test and keeps new ones out."""
    if not (request.node.get_closest_marker("gpu") and hasattr(request.config, "workerinput")):
        yield
        return
    folder = tmp_path_factory.getbasetemp().parent
    alone = request.node.get_closest_marker("whole_card")
    with open(folder / "card.lock", "w") as card:
        with open(folder / "queue.lock", "w") as queue:  # So that sharers cannot starve a waiting test.
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(card, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Puts those tests last, so that they do not keep stopping the others."""
    items.sort(
        key=lambda item: bool(item.get_closest_marker("whole_card") and item.get_closest_marker("gpu"))
    )
