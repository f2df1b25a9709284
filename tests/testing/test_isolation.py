"""Most of the suite passes only through ``@isolated``, so it must be able to fail."""

import os
import threading

import pytest

from support import isolated
from support.conformance import expect, run_checks


@isolated(on="none")
def misbehave(how):
    if how == "assert":
        assert os.getpid() == 0
    elif how == "thread":
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()
    elif how == "conformance":
        run_checks({"check_one": lambda: expect(1 + 1, 3)})
    else:
        os.abort()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("assert", "== 0"),
        ("thread", "ZeroDivisionError"),
        ("conformance", "got 2, not 3"),
        ("crash", "SIGABRT"),
    ],
)
def test_a_failure_in_the_child_fails_the_test(how, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        misbehave(how=how, machine="none")
