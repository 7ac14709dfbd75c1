"""A user's environment: labq from a wheel in .tools/peers, and none of the variables of a developer's shell."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import PACKAGES, Project, say

CHECKOUT = Path(__file__).resolve().parents[1]
PYTHON = (CHECKOUT / ".tools").resolve() / "peers/bin/python"


class CleanProject(Project):
    bin = PYTHON.parent

    def inherited(self):
        return {name: os.environ[name] for name in ("HOME", "USER", "LANG", "TMPDIR") if name in os.environ}


@contextmanager
def labq_installed():
    """From this checkout as it is now. Checkouts may share .tools, so their benchmarks take turns."""
    if not PYTHON.exists():
        sys.exit("This benchmark runs in an environment of its own. `make peers` makes it.")
    with open(PYTHON.parents[1] / "lock", "w") as lock:
        say("installing a wheel of this checkout into .tools/peers")
        fcntl.flock(lock, fcntl.LOCK_EX)
        with tempfile.TemporaryDirectory() as folder:  # in the checkout, setuptools would keep deleted files in build/
            for package in PACKAGES:
                shutil.copytree(CHECKOUT / package, Path(folder, package), ignore=shutil.ignore_patterns("__pycache__"))
            for name in ("pyproject.toml", "README.md"):
                shutil.copy(CHECKOUT / name, folder)
            _pip(sys.executable, "wheel", "--no-build-isolation", "--wheel-dir", folder, folder)
            _pip(PYTHON, "install", "--force-reinstall", *Path(folder).glob("*.whl"))
        yield


def _pip(python: str | Path, *words: str | Path) -> None:
    subprocess.run([python, "-m", "pip", *words, "--quiet", "--no-deps", "--no-index"], check=True)
