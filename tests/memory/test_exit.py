import os
import pathlib
import threading

import pytest

import oakum
from support import isolated, run_python

SCRIPT = str(pathlib.Path(__file__).with_name("ending.py"))
ENDINGS = ["threads_have_ended", "daemons_are_busy", "after_a_fault", "in_a_forked_child"]
MACHINES = [
    pytest.param({"gpus": 1, "memory": "1GiB"}, 200, id="simulator"),
    pytest.param({"real": True}, 20, id="gpu", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("machine", "runs"), MACHINES)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_exits_with_status_0_and_says_nothing(ending, machine, runs):
    # Python 3.12 warns of any fork with threads, and the driver has threads.
    done = run_python(["-W", "ignore::DeprecationWarning", SCRIPT, ending, str(runs)], timeout=280, **machine)
    assert done.stderr == ""
    assert done.stdout.split() == ["0"] * runs


@pytest.mark.parametrize("kind", ["paged", "none"])
@isolated(on="none")
def test_the_host_pool_works_in_a_child_forked_while_threads_use_it(kind):
    import warnings

    warnings.simplefilter("ignore", DeprecationWarning)
    oakum.configure(pool=kind)
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            oakum.allocate(1 << 20)
            oakum.empty_cache()

    kept = oakum.allocate(4)
    kept.write(b"kept")
    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(30):
            if not (child := os.fork()):
                oakum.allocate(8 << 20).write(b"x")
                os._exit(kept.read() != b"kept")
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
