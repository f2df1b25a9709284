"""Threads that run requests have the per-thread settings that ``load`` left."""

import contextlib
import threading
from collections.abc import Callable

from oakum import frameworks
from oakum.devices.device import current, use


def start_like_this_one(work: Callable[[], object], name: str) -> None:
    device, modes = current(), frameworks.thread_modes()

    def run() -> None:
        use(device)
        with contextlib.ExitStack() as stack:
            for enter in modes:
                stack.enter_context(enter())
            work()

    threading.Thread(target=run, name=name).start()
