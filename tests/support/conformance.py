"""Many small checks in one process, since a process on a real GPU takes half a second to start."""

import sys
import traceback

_mismatches = []


def expect(actual, expected):
    """Notes a difference and goes on, so that one run on a GPU shows every way in which it differs."""
    if actual != expected:
        line = traceback.extract_stack(limit=2)[0]
        _mismatches.append(
            f"{line.name}, line {line.lineno}: got {actual!r}, not {expected!r}\n    {line.line}"
        )


def run_checks(namespace):
    """Runs every ``check_`` function of a module, in order."""
    checks = [function for name, function in namespace.items() if name.startswith("check_")]
    assert checks
    for check in checks:
        print(check.__name__, file=sys.stderr, flush=True)  # Names the culprit if the process dies.
        try:
            check()
        except Exception:
            _mismatches.append(traceback.format_exc())
    assert not _mismatches, "\n" + "\n".join(_mismatches)


def on_new_thread(function):
    """``function()``, from a thread that has no current context."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
