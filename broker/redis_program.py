"""Finding the redis-server program, and getting one for a user without root."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from broker import settings
from broker.connection import OLDEST, is_too_old
from labq.errors import MachineFault, NoBroker
from labq.files import locked

REMEDY = "Run `labq doctor --install-redis`, which needs no root, or set LABQ_BROKER to your lab's Redis."

_PROGRAM = "bin/redis-server"
# Debian's redis-server package is a system service and a link to this program of redis-tools, which acts as the server
# when it is called by that name.
_DEBIAN_PROGRAM = "usr/bin/redis-check-rdb"


def own_folder() -> Path:
    """Hosts that share a home, as Slurm's nodes do, share the program if they run the same system."""
    system = "-".join([platform.machine(), *platform.libc_ver()]).replace(".", "_")
    return settings.host_home().with_name(f"redis-program-{system}")


def find() -> str:
    """One that labq installed comes first, as it may be there to replace one that is too old."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    for name in (str(own_folder() / _PROGRAM), "redis-server", "valkey-server"):
        if found := shutil.which(name, path=path):
            return os.path.abspath(found)
    raise NoBroker("labq needs the program redis-server, and there is none on PATH.", REMEDY)


def install(folder: Path) -> Path:
    """Put a server in `folder`, unless one works there, and return its path. No service is started."""
    program, failures = folder / _PROGRAM, []
    with locked(folder.with_suffix(".lock")):
        if _works(program):
            return program
        for source, fetch in {"the system's packages": _from_apt, "conda-forge": _from_conda}.items():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                fetch(folder)
            except MachineFault as error:
                failures.append(f"From {source}: {error}")
                continue
            if _works(program):
                return program
            failures.append(f"From {source}: the server is older than {OLDEST}, or does not start.")
        shutil.rmtree(folder, ignore_errors=True)
    remedy = "Put micromamba, mamba or conda on PATH (none needs root) and try again, or put a redis-server there."
    raise NoBroker(" ".join(["Redis could not be installed.", *failures]), remedy)


def _works(program: Path) -> bool:
    try:
        version = re.search(r"v=([\d.]+)", _run(program, "--version"))
    except MachineFault:
        return False
    return bool(version and not is_too_old(version[1]))


def _from_apt(folder: Path) -> None:
    """Unpack redis-tools and the libraries that it lacks. The package lists are our own, as the system's are root's."""
    with tempfile.TemporaryDirectory() as scratch:
        for part in ("lists/partial", "archives/partial"):
            Path(scratch, part).mkdir(parents=True)
        options = (f"Dir::State::Lists={scratch}/lists", f"Dir::Cache={scratch}", "Debug::NoLocking=1")
        apt = ["apt-get", *(word for option in options for word in ("-o", option))]
        _run(*apt, "update", check=False)  # one stale repository fails it, though the others serve what we need
        plan = _run(*apt, "--simulate", "--no-install-recommends", "install", "redis-tools")
        _run(*apt, "download", "redis-tools", *re.findall(r"^Inst (lib\S+)", plan, re.MULTILINE), cwd=scratch)
        for package in Path(scratch).glob("*.deb"):
            _run("dpkg", "-x", package, folder)
    (folder / "redis-server").symlink_to(_DEBIAN_PROGRAM)
    libraries = os.pathsep.join(sorted({str(library.parent) for library in folder.rglob("*.so.*")}))
    (program := folder / _PROGRAM).parent.mkdir(exist_ok=True)
    setting = f"LD_LIBRARY_PATH={shlex.quote(libraries)} " if libraries else ""
    program.write_text(f'#!/bin/sh\n{setting}exec {shlex.quote(str(folder / "redis-server"))} "$@"\n')
    program.chmod(0o755)


def _from_conda(folder: Path) -> None:
    # Once set up for a shell, these are functions and not on PATH. The variables then name the programs.
    names = ("micromamba", "mamba", "conda", os.environ.get("MAMBA_EXE", ""), os.environ.get("CONDA_EXE", ""))
    if not (conda := next(filter(shutil.which, names), None)):
        raise MachineFault("there is no micromamba, mamba or conda.")
    channel = ("--override-channels", "--channel", "conda-forge")
    _run(conda, "create", "--yes", "--prefix", folder, *channel, f"redis-server>={OLDEST}")


def _run(*argv: str | Path, cwd: str | None = None, check: bool = True) -> str:
    try:
        done = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError:
        raise MachineFault(f"there is no {argv[0]}.") from None
    if check and done.returncode:
        last_line = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise MachineFault(f"{Path(argv[0]).name} said `{last_line}`.")
    return done.stdout


if __name__ == "__main__":  # for `make setup`
    try:
        install(Path(sys.argv[1]))
    except NoBroker as refusal:
        sys.exit(refusal.cause)
