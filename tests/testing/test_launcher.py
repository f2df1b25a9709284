"""``python -m oakum.testing``."""

import sys

import pytest

from support import run_python

DESCRIBE = """
from support.driver import get, use
use()
print(get("cuDeviceGetCount", ...), get("cuMemGetInfo_v2", ..., ...)[0] >> 20, get("cuDriverGetVersion", ...))
"""


def launch(*arguments, **options):
    return run_python(["-m", "oakum.testing", *arguments], check=False, **options)


@pytest.mark.parametrize(
    ("options", "machine"),
    [([], "1 256 13000"), (["--gpus", "3", "--memory", " 1.5 gb", "--driver", "OLD"], "3 1536 12020")],
)
def test_the_command_runs_on_the_machine_that_was_asked_for(options, machine):
    done = launch(*options, "--", sys.executable, "-c", DESCRIBE, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.stdout.strip(), done.stderr, done.returncode) == (machine, "", 0)


def test_children_share_the_commands_cards():
    parent = (
        "import subprocess, sys; from support import driver; driver.use(); driver.allocate(56 << 20);"
        "subprocess.run([sys.executable, '-c', sys.argv[1]])"
    )
    assert launch("--", sys.executable, "-c", parent, DESCRIBE).stdout == "1 200 13000\n"


def test_the_commands_arguments_and_status_pass_through():
    done = launch("--", "sh", "-c", 'echo "$@"; exit 7', "sh", "--gpus", "é  $HOME")
    assert (done.stdout, done.returncode) == ("--gpus é  $HOME\n", 7)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "name a command"),
        (["--gpus", "17", "--", "true"], 2, "gpus must be a whole number from 0 to 16"),
        (["--memory", "lots", "--", "true"], 2, "memory"),
        (["--memory", "1KiB", "--", "true"], 2, "memory must be from"),
        (["--driver", "new", "--", "true"], 2, "driver must be any of"),
        (["--", "no-such-program"], 127, "cannot run 'no-such-program'"),
    ],
)
def test_a_bad_command_line_gets_a_message_and_no_traceback(arguments, status, message):
    done = launch(*arguments)
    assert done.returncode == status
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
