"""A hard place to live in: no privileges, a read-only home, spaces in every path, and no checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import describe, has_real_gpu

UNUSED_ID = 61234
# These would lead back to the checkout, to the environment of the tests, or to a home that can be written.
NOT_INHERITED = ("CUDA_VISIBLE_DEVICES", "MAKE", "OAKUM_", "PYTHON", "VIRTUAL_ENV", "XDG_")


class Account:
    """Root acts as a user that the system has never heard of, as in a container. Others act as themselves."""

    def __init__(self, folder):
        self.folder = folder
        self.home, self.files, self.scratch = folder / "my home", folder / "my files", folder / "my scratch"
        self._identity = {"user": UNUSED_ID, "group": UNUSED_ID, "extra_groups": []} if is_root() else {}
        for made in (self.home, self.files, self.scratch):
            made.mkdir()
        self._hand_over()
        self.home.chmod(0o555)

        path = [entry for entry in os.get_exec_path() if not os.path.exists(f"{entry}/../pyvenv.cfg")]
        self.variables = {
            name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)
        } | {"HOME": str(self.home), "TMPDIR": str(self.scratch), "PATH": os.pathsep.join(path)}

    def take(self, source):
        """A copy among the account's files."""
        copy = self.files / source.name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
        self._hand_over()
        return copy

    def run(self, *command, timeout=120, check=True, **variables):
        __tracebackhide__ = True
        done = subprocess.run(
            command,
            cwd=self.files,
            env=self.variables | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            **self._identity,
        )
        if check and done.returncode != 0:
            pytest.fail(f"{command}\n{describe(done)}", pytrace=False)
        return done

    def find_python(self):
        """The Python of the tests. If that lies in root's home, the system's own of the same version."""
        name = "python{}.{}".format(*sys.version_info)
        for python in (Path(sys.executable).resolve(), shutil.which(name, path=os.defpath)):
            if python and self.run("test", "-x", python, check=False).returncode == 0:
                return python
        pytest.fail(f"Only root can run {sys.executable}. Use a {name} that is outside root's home.")

    def _hand_over(self):
        if is_root():
            subprocess.run(["chown", "-R", f"{UNUSED_ID}:{UNUSED_ID}", self.folder], check=True)


class Installation:
    """A new environment with ``wanted`` in it. Afterwards nothing can be written but ``scratch``."""

    def __init__(self, account, wanted):
        self.account, self.scratch = account, account.scratch
        self.prefix = account.files / "my env"
        account.run(account.find_python(), "-m", "venv", self.prefix)
        account.variables["PATH"] = f"{self.prefix / 'bin'}{os.pathsep}{account.variables['PATH']}"
        account.run("python", "-m", "pip", "install", "--quiet", *wanted, timeout=1500)
        account.run("chmod", "-R", "a-w", account.files)

    def run(self, machine, *command, **options):
        """``machine`` is "none" or "simulator". Python's warnings are errors."""
        __tracebackhide__ = True
        if machine == "simulator":
            command = ("python", "-m", "oakum.testing", "--memory", "256MiB", "--", *command)
        elif has_real_gpu():
            options["CUDA_VISIBLE_DEVICES"] = ""
        # Before 0.26, typer imports names that click has deprecated. Users are not shown that warning.
        warnings = "error,ignore:'click.utils.:DeprecationWarning"
        return self.account.run(*command, PYTHONWARNINGS=warnings, **options)


def is_root():
    return os.geteuid() == 0
