"""Records a service that runs out of memory, loses its context and goes to sleep.

    python examples/timeline.py trace.json
    oakum plot trace.json

With no GPU, put `python -m oakum.testing --` before the first command. It needs cuda-bindings, which stands
in for a library with an allocator of its own.
"""

import argparse
import contextlib
import time

import oakum

MIB = 1 << 20


class Model:
    def __init__(self, device):
        from cuda.bindings import driver

        self.driver = driver
        self.weights = oakum.allocate(24 * MIB)
        self.leaked = []

    def __call__(self, megabytes, leak=0):
        if leak:
            self.leaked.append(self.driver.cuMemAlloc(leak * MIB))
        scratch = oakum.allocate(megabytes * MIB)
        time.sleep(0.06)  # In place of a kernel.
        return scratch.size

    def fault(self):
        from oakum.testing import fault

        fault()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="where to write the timeline")
    path = parser.parse_args().path
    if not oakum.gpus():
        parser.error("there is no GPU. Put `python -m oakum.testing --` before this command.")
    with oakum.record(path), oakum.Service(Model, limit="160MiB", idle=0.4) as model:
        for megabytes in (16, 32, 24, 48):
            model(megabytes)
        with contextlib.suppress(oakum.OutOfMemory):
            while True:
                model(48, leak=12)
        model(16)
        with contextlib.suppress(oakum.ContextLost):
            model.method("fault")()
        for megabytes in (16, 40, 24, 64, 32):
            model(megabytes)
        time.sleep(0.8)
        for megabytes in (16, 32, 16):
            model(megabytes)
    print(f"Now run: oakum plot {path}")


if __name__ == "__main__":
    main()
