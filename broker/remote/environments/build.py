"""Putting an environment together on a host.

An environment's folder keeps each part as it came, in .parts/, and its own files are hard links to those. Another
environment takes the parts that it shares from there, so removing a folder harms no other and leaves nothing behind.
"""

import errno
import fcntl
import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from typing import IO, Callable, Dict, Iterator, List, Optional, Tuple

from broker.remote.environments.manifest import READY, Manifest, Part, Unfit
from broker.remote.environments.probe import clean_environment, machine
from broker.remote.environments.relocate import Relocation

_PARTS, _INCOMING = ".parts", ".incoming"
_ROOM = 1.15  # times the size of the files, for their bytecode and their last blocks
_OWN_PYTHON = "Or add the host with --python and an environment of its own."
_IDENTIFY = """\
import sys, sysconfig, {}
real = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
print("%d.%d.%d" % sys.version_info[:3], sysconfig.get_config_var("EXT_SUFFIX"), real)
"""
_SITES = """\
import os, site, sys
for folder in {before!r}:
    sys.path.insert(sys.path.index({own!r}), folder)
for folder in {others!r}:
    site.addsitedir(folder)
paths = os.environ.get("LD_LIBRARY_PATH", "").split(":")
if {lacking!r} in paths:  # the loader has read it, and other programs must not
    os.environ["LD_LIBRARY_PATH"] = ":".join(path for path in paths if path != {lacking!r})
    if not os.environ["LD_LIBRARY_PATH"]:
        del os.environ["LD_LIBRARY_PATH"]
"""


class Source:
    """How a build reaches the hub."""

    def interpreter(self) -> List[Part]:
        raise NotImplementedError

    def make_room(self, size: int) -> None:
        """Remove what can be spared, if so many bytes would not fit."""

    def fetch(self, parts: List[Part], receive: Callable[[IO[bytes]], None]) -> None:
        raise NotImplementedError


def build(root: str, manifest: Manifest, source: Source, tell: Callable[[str], None]) -> str:
    """Returns the environment's folder. If this is interrupted, the next call keeps the parts that had come whole."""
    folder = os.path.join(root, manifest.name)
    if _is_ready(folder):
        return folder
    _check_machine(manifest)
    try:
        os.makedirs(root, mode=0o700, exist_ok=True)
        with open(os.path.join(root, f".{manifest.kind}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_ready(folder):
                tell("preparing a copy of the hub's environment")  # which ends it if nobody waits any more
                _Build(folder, manifest, source, tell).run()
                for other in glob.glob(os.path.join(glob.escape(root), manifest.kind + "-*")):
                    if not os.path.exists(os.path.join(other, READY)):
                        shutil.rmtree(other, ignore_errors=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # what has come would keep the disk full for everybody
            shutil.rmtree(folder, ignore_errors=True)
        raise Unfit(
            f"cannot write in {root}: {error.strerror}. Mend that, or add the host with another --dir."
        ) from None
    return folder


def _is_ready(folder: str) -> bool:
    """The host's own Python may since have been removed."""
    if not os.path.exists(os.path.join(folder, READY)) or not os.access(os.path.join(folder, "bin/python"), os.X_OK):
        return False
    os.utime(os.path.join(folder, READY))
    return True


def _release(version: str) -> Tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _check_machine(manifest: Manifest) -> None:
    here, hub = machine(), manifest.python
    if here["platform"] != hub["platform"] or bool(here["glibc"]) != bool(hub["glibc"]):
        kinds = [it["platform"] + ("" if it["glibc"] else " without glibc") for it in (here, hub)]
        raise Unfit(
            "it runs {} and the hub {}, so the hub's packages cannot run there. Install labq and your packages in an "
            "environment there, and add the host with --python.".format(*kinds)
        )
    late = sorted(name for name, glibc in manifest.glibc.items() if _release(glibc) > _release(here["glibc"]))
    if late:
        needs = ", ".join(f"{name} needs {manifest.glibc[name]}" for name in late[:5])
        raise Unfit(
            f"it has glibc {here['glibc']}, and {needs}. Install builds for an older one on the hub. {_OWN_PYTHON}"
        )


def _output(argv: List[str]) -> Tuple[int, str]:
    env = dict(clean_environment(dict(os.environ)), PYTHONNOUSERSITE="1", LC_ALL="C")
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    try:
        done = subprocess.run(argv, env=env, cwd="/", input=b"", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        return 1, str(error)
    return done.returncode, done.stdout.decode(errors="replace").strip()


def _files(top: str, place: str = "") -> Iterator[Tuple[str, bool]]:
    """The place of each, and whether it is a link."""
    for entry in list(os.scandir(os.path.join(top, place))):
        if entry.is_dir(follow_symlinks=False):
            yield from _files(top, place + entry.name + "/")
        else:
            yield place + entry.name, entry.is_symlink()


def _link(source: str, target: str, is_link: bool) -> None:
    if not os.path.isdir(os.path.dirname(target)):
        os.makedirs(os.path.dirname(target))
    if is_link:
        os.symlink(os.readlink(source), target)
        return
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copy(source, target)


def _write(path: str, data: bytes, mode: int = 0o644) -> None:
    """Never through a link, which would change the part as well."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with suppress(FileNotFoundError):
        os.unlink(path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        file.write(data)


class _Build:
    def __init__(self, folder: str, manifest: Manifest, source: Source, tell: Callable[[str], None]) -> None:
        self._folder, self._manifest, self._source, self._tell = folder, manifest, source, tell
        self._minor = manifest.python["version"].rpartition(".")[0]

    def _at(self, *places: str) -> str:
        return os.path.join(self._folder, *places)

    def run(self) -> None:
        self._clear()
        if not self._manifest.conda:  # first, since it is small and may not work
            self._provide_python()
        self._add(self._manifest.parts)
        self._join_sites()
        self._prove()
        _write(self._at(READY), b"1\n")

    def _clear(self) -> None:
        os.makedirs(self._at(_PARTS), exist_ok=True)
        for name in set(os.listdir(self._folder)) - {_PARTS}:
            path = self._at(name)
            shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)

    def _provide_python(self) -> None:
        """Another patch release is the last choice: under 3.11.2, redis imports a package that 3.11.3 goes without."""
        found = self._hosts_pythons()
        failure = self._make_venv(found.pop(self._manifest.python["version"], "") or self._hubs_python())
        if failure and found:
            self._clear()
            failure = self._make_venv(found[max(found, key=lambda version: int(version.rpartition(".")[2]))])
        if failure:
            raise Unfit(
                f"it has no Python {self._minor}, and a copy of the hub's does not run there ({failure}). Put a "
                f"python{self._minor} on its PATH, as `uv python install {self._minor}` does, or make the hub's "
                "environment with uv's or conda's Python, which run on older systems."
            )

    def _hosts_pythons(self) -> Dict[str, str]:
        """By version, those with the hub's ABI and all that the hub has of the standard library."""
        code = _IDENTIFY.format(", ".join(["os", *self._manifest.python["modules"]]))
        found: Dict[str, str] = {}
        copies = os.path.join(os.path.realpath(os.path.dirname(self._folder)), "")
        for folder in [*os.get_exec_path(), os.path.join(sys.base_prefix, "bin")]:
            python = os.path.join(folder, "python" + self._minor)
            if os.access(python, os.X_OK) and not os.path.realpath(python).startswith(copies):
                failed, said = _output([python, "-I", "-S", "-c", code])
                if not failed:
                    version, abi, real = _last(said).split(" ", 2)
                    if abi == self._manifest.python["abi"]:
                        found.setdefault(version, real)
        return found

    def _hubs_python(self) -> str:
        """A copy, which is given those of the hub's shared libraries that this host lacks."""
        self._add(self._source.interpreter())
        python = self._at("python", "bin", "python" + self._minor)
        carried = {os.path.basename(place): self._at("python", place) for place, _ in _files(self._at("python"))}
        compiled = [python, *(path for name, path in carried.items() if ".so" in name)]
        lacking = set(re.findall(r"(\S+) => not found", _output(["ldd", *compiled])[1]))
        for name in carried:
            # Another build's libpython may lie at the path that the program was linked to look in.
            if name in lacking or re.fullmatch(r"libpython.*\.so\..*", name):
                _link(carried[name], self._at("lacking", name), False)
        return python

    def _make_venv(self, python: str) -> Optional[str]:
        """Returns why it does not work."""
        config = f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\n"
        _write(self._at("pyvenv.cfg"), os.fsencode(config + f"version = {self._manifest.python['version']}\n"))
        os.makedirs(self._at("bin"))
        own = self._at("bin", "python")
        if os.path.isdir(self._at("lacking")):
            lacking, name, real = map(shlex.quote, (self._at("lacking"), own, python))
            path = f"export LD_LIBRARY_PATH={lacking}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
            # -p keeps bash from reading start-up files, which it does if it thinks that sshd has started it.
            _write(own, os.fsencode(f'#!/bin/bash -p\n{path}\nexec -a {name} {real} "$@"\n'), 0o755)
        else:
            os.symlink(python, own)
        for name in ("python3", "python" + self._minor):
            os.symlink("python", self._at("bin", name))
        failed, said = _output([own, "-c", "import " + ", ".join(["os", *self._manifest.python["modules"]])])
        return (_last(said) or f"exit code {failed}") if failed else None

    def _add(self, parts: List[Part]) -> None:
        missing = [part for part in parts if not self._is_here(part)]
        size = sum(part.size for part in missing)
        self._source.make_room(int(size * _ROOM))
        free = shutil.disk_usage(self._folder).free
        if size * _ROOM > free:
            raise Unfit(
                f"the environment needs {size * _ROOM / 1e9:.2f} GB more in {os.path.dirname(self._folder)}, which has "
                f"{free / 1e9:.2f} GB free. Make room, or add the host with another --dir. {_OWN_PYTHON}"
            )
        if missing:
            self._source.fetch(missing, lambda stream: self._unpack(stream, size))
        relocation = Relocation(self._manifest, self._folder)
        for part in parts:
            top = self._at(_PARTS, part.key)
            for place, is_link in _files(top):
                path, target = os.path.join(top, place), self._at(place)
                data = None if is_link else relocation.rewritten(place, path)
                if data is None:
                    _link(path, target, is_link)
                else:
                    _write(target, data, os.stat(path).st_mode)

    def _is_here(self, part: Part) -> bool:
        """Takes it from another environment if one has it."""
        if os.path.isdir(self._at(_PARTS, part.key)):
            return True
        for top in glob.glob(os.path.join(glob.escape(os.path.dirname(self._folder)), "*", _PARTS, part.key)):
            size = 0
            with suppress(FileNotFoundError):
                for place, is_link in _files(top):
                    _link(os.path.join(top, place), self._at(_INCOMING, place), is_link)
                    size += 0 if is_link else os.path.getsize(self._at(_INCOMING, place))
                if size == part.size:  # otherwise that environment is being removed, or a job has written in it
                    os.rename(self._at(_INCOMING), self._at(_PARTS, part.key))
                    return True
            shutil.rmtree(self._at(_INCOMING), ignore_errors=True)
        return False

    def _unpack(self, stream: IO[bytes], total: int) -> None:
        """Each part's files are followed by a folder with its key for a name, which says that they were all."""
        size = told = 0
        self._tell(f"copying {total / 1e6:,.0f} MB of the hub's environment")
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            for member in archive:
                if member.isdir():
                    os.rename(self._at(_INCOMING), self._at(_PARTS, member.name))
                    continue
                path = self._at(_INCOMING, member.name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if member.issym():
                    os.symlink(member.linkname, path)
                    continue
                content = archive.extractfile(member)
                assert content
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, member.mode), "wb") as file:
                    shutil.copyfileobj(content, file, 1 << 16)
                size += member.size
                if size - told > max(total / 20, 5e7):
                    told = size
                    self._tell(f"copying the hub's environment: {size / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    def _join_sites(self) -> None:
        """The hub's user site and system packages, in their order."""
        site, sites = self._at(self._manifest.site), [self._at(each) for each in self._manifest.sites]
        values: Dict[str, object] = {
            "own": site,
            "before": sites[: sites.index(site)] if site in sites else [],
            "others": [each for each in sites if each != site],
            "lacking": self._at("lacking"),
        }
        _write(os.path.join(site, "_labq_sites.py"), _SITES.format(**values).encode())
        _write(os.path.join(site, "zz-labq.pth"), b"import _labq_sites\n")

    def _prove(self) -> None:
        code = "import " + ", ".join(["os", *self._manifest.imports])
        failed, said = _output([self._at("bin", "python"), "-c", code])
        if failed:
            raise Unfit(
                f"the copy of the hub's environment does not work there ({_last(said)}). If a module is missing, "
                f"install it on the hub. {_OWN_PYTHON}"
            )
        for place in self._manifest.compiled:
            lacks = re.search(r"version `(\S+)' not found", _output(["ldd", self._at(place)])[1])
            if lacks:
                raise Unfit(
                    f"{os.path.basename(place)} was compiled on the hub and needs {lacks.group(1)}, which this host "
                    f"lacks. Install that package from a manylinux wheel on the hub. {_OWN_PYTHON}"
                )


def _last(output: str) -> str:
    return output.rpartition("\n")[2]
