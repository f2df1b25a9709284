"""The steps that each library's program goes through. None of the programs knows of Oakum."""

import gc
import json
import sys

CHUNK = 128 << 20
MOST = 24  # 3 GiB, so that a limit that does not bind leaves the card to others.


def pause(**figures):
    """Lets the test take its readings. Ends the program if the test has seen enough."""
    print(json.dumps(figures), flush=True)
    if not sys.stdin.readline():
        sys.exit()


def go_through(compute, allocate, tidy, chunk=CHUNK):
    """``allocate(step)`` takes ``chunk`` more bytes, and ``tidy()`` empties the library's cache."""
    results = compute()
    gc.collect()
    tidy()
    pause(results=results)

    kept, error = [], None
    try:
        for step in range(MOST):
            kept.append(allocate(step))
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    pause(held=len(kept) * chunk, error=error)

    kept.clear()
    gc.collect()
    tidy()
    pause()
