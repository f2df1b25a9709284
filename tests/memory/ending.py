"""``ending.py NAME RUNS``: ends a process in the named way, so many times, and prints each one's status.

Each run is a fork of this process, taken before the driver starts, that leaves through the interpreter's
ordinary exit.
"""

import contextlib
import gc
import os
import sys
import threading

import oakum
from oakum.memory import handles
from oakum.testing import fault

MiB = 1 << 20
kept = []


def use_the_gpu():
    with oakum.gpu(), oakum.handle("cublas"):
        kept.append(oakum.allocate(MiB))
        oakum.allocate(MiB, pinned=True)


def threads_have_ended():
    threads = [threading.Thread(target=use_the_gpu) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def daemons_are_busy():
    plans = oakum.HandlePool(object, lambda plan: None)
    running = threading.Barrier(4)

    def forever(step):
        step()
        running.wait()
        while True:
            step()

    def allocate():
        oakum.allocate(4 * MiB, stream=2).write(b"x")
        oakum.empty_cache()

    def borrow():
        with oakum.handle("cublas"), plans.borrow():
            oakum.allocate(512)

    def hold():
        with oakum.handle("cublas"):
            running.wait()
            threading.Event().wait()

    for job in (lambda: forever(allocate), lambda: forever(borrow), hold):
        threading.Thread(target=job, daemon=True).start()
    running.wait()


def after_a_fault():
    use_the_gpu()
    with contextlib.suppress(oakum.ContextLost):
        fault()


def in_a_forked_child():
    use_the_gpu()
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    try:
        oakum.allocate(1)
        sys.exit("The child allocated on its parent's GPU.")
    except oakum.NoDevice:
        oakum.allocate(1, "cpu").write(b"x")
        oakum.empty_cache()


def main(name, runs):
    oakum.gpus()
    handles._load("cublas")  # Slow to find, so once for all runs.
    gc.freeze()
    statuses = []
    while len(statuses) < runs:
        children = []
        for _ in range(2):
            children.append(os.fork())
            if not children[-1]:
                return globals()[name]()
        statuses += [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    print(*statuses)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
