"""Starts Python in a known environment. Every test child loads this, so heavy imports wait until needed."""

import contextlib
import functools
import os
import sys

TESTS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_PROBE = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
raise SystemExit(hasattr(cuda, "oakum_sim_calls") or cuda.cuInit(0))
"""


@functools.cache
def has_real_gpu():
    """Asks a child, so that the driver never starts in the pytest process."""
    import subprocess

    return subprocess.run([sys.executable, "-S", "-c", _PROBE], capture_output=True).returncode == 0


@contextlib.contextmanager
def environment(*, gpus=0, memory="256MiB", driver=(), real=False, env=None):
    """A child's whole environment. A value of None in ``env`` removes that variable."""
    values = {name: value for name, value in os.environ.items() if not name.startswith("OAKUM_")}
    values.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every child compiles Oakum again.
    values["PYTHONPATH"] = os.pathsep.join(filter(None, [TESTS, values.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        if not real:
            values.pop("CUDA_VISIBLE_DEVICES", None)
            if gpus or driver:
                from oakum.testing.launch import simulated_environment

                values |= stack.enter_context(simulated_environment(gpus, memory, driver))
            elif has_real_gpu():
                values["CUDA_VISIBLE_DEVICES"] = ""
        values |= env or {}
        yield {name: str(value) for name, value in values.items() if value is not None}


def run_python(code, *, timeout=120, check=True, **machine):
    """Runs ``code``, or a list of arguments for ``python``, and returns the ``CompletedProcess``.

    ``machine`` is ``gpus``, ``memory``, ``driver``, ``real`` and ``env``. By default there is no GPU.
    ``driver`` holds any of ``oakum.testing.launch.DRIVERS``.
    """
    __tracebackhide__ = True
    import subprocess
    import textwrap

    arguments = ["-c", textwrap.dedent(code)] if isinstance(code, str) else list(code)
    with environment(**machine) as values:
        try:
            done = subprocess.run(
                [sys.executable, *arguments],
                env=values,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired as late:
            output = ((late.stdout or b"") + (late.stderr or b"")).decode(errors="replace")
            raise AssertionError(f"The child still ran after {timeout} s.\n{output}") from None
    if check and done.returncode != 0:
        raise AssertionError(describe(done))
    return done


def describe(done):
    """How a child ended, and all that it printed."""
    import signal

    code = done.returncode
    ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return f"The child {ending}.\n{done.stdout}{done.stderr}"
