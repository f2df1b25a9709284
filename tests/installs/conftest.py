"""Which archives are checked, and in which ways they are installed."""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from installs.account import Account, Installation

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXAMPLE = PROJECT["optional-dependencies"]["example"]


def pytest_addoption(parser):
    parser.addoption("--wheel", type=Path, required=True, help="a repaired wheel for this Python")
    parser.addoption("--sdist", type=Path, help="the sdist")
    parser.addoption(
        "--every-install",
        action="store_true",
        help="also install from the sdist, from git, and with the lowest versions of the dependencies",
    )


def pytest_generate_tests(metafunc):
    if "installed" in metafunc.fixturenames:
        ways = list(WAYS) if metafunc.config.getoption("--every-install") else ["wheel"]
        metafunc.parametrize("installed", ways, indirect=True, scope="session")


def from_wheel(account, options):
    return [f"{account.take(options.wheel)}[example]", "--constraint", account.take(ROOT / "constraints.txt")]


def from_sdist(account, options):
    return [f"{account.take(options.sdist)}[example]"]


def from_git(account, options):
    """This installs what is committed."""
    with tempfile.TemporaryDirectory() as folder:
        bare = Path(folder, "oakum.git")
        subprocess.run(["git", "clone", "--quiet", "--bare", ROOT, bare], check=True)
        return [f"git+{account.take(bare).as_uri()}", *EXAMPLE]


def with_lowest_versions(account, options):
    if PROJECT["requires-python"] != ">={}.{}".format(*sys.version_info):
        pytest.skip("the lowest versions have wheels for the oldest Python")
    wanted = PROJECT["dependencies"] + EXAMPLE
    return [account.take(options.wheel), *(requirement.replace(">=", "==", 1) for requirement in wanted)]


WAYS = {"wheel": from_wheel, "sdist": from_sdist, "git": from_git, "lowest": with_lowest_versions}


@pytest.fixture(scope="session")
def installed(request):
    # Not pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="oakum installs ") as folder:
        account = Account(Path(folder))
        wanted = WAYS[request.param](account, request.config.option)
        for source in ("examples/photos.py", "examples/c/scratch.c", "tests/installs/programs"):
            account.take(ROOT / source)
        yield Installation(account, wanted)
