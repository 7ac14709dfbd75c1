"""What an environment on the hub consists of."""

from __future__ import annotations

import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import labq
from broker.remote.environments import probe
from broker.remote.environments.manifest import Manifest, Unfit
from broker.remote.environments.parts import Files, Shipment, divide, file_at, walk
from labq.model.codec import Json

MAX_OUTSIDE_BYTES = 10**9  # of one folder of code that is neither installed nor frozen
_MAX_OUTSIDE_ENTRIES = 200_000
_LEGACY_TAGS = {"manylinux1": "2.5", "manylinux2010": "2.12", "manylinux2014": "2.17"}
_WORKER = ("celery", "kombu", "packaging", "redis", "nvidia-ml-py", "msgspec", "click", "psutil")
_WORKER_IMPORTS = [
    "celery.bin.celery",
    "celery.apps.worker",
    "kombu.transport.redis",
    "workers.hooks",
    "workers.worker",
]


@cache
def own_facts() -> Json:
    return probe.ask(sys.executable, dict(os.environ))


def survey_labq() -> tuple[Manifest, Shipment]:
    """What a worker imports."""
    survey = Survey(own_facts())
    survey.add_distributions(_WORKER)
    for package in ("labq", "broker", "workers"):
        survey.files |= walk(str(Path(labq.__file__).parents[1] / package), f"{survey.site}/{package}")
    return survey.finish("labq", _WORKER_IMPORTS)


def survey_readers() -> tuple[Manifest, Shipment]:
    """What a worker needs besides for metrics in TensorBoard's files."""
    survey = Survey(own_facts())
    survey.add_distributions(["tensorboard"])
    return survey.finish("readers", ["tensorboard.compat.proto.event_pb2", "tensorboard.util.tensor_util"])


class Survey:
    def __init__(self, facts: Json) -> None:
        self._facts = facts
        threading = "t" if re.search(r"-\d+t-", facts["machine"]["abi"]) else ""
        self.site = f"lib/python{facts['machine']['version'].rpartition('.')[0]}{threading}/site-packages"
        self.files: Files = {}
        self._sites: list[str] = []
        self._moves: dict[str, str] = {}
        self._conda = ""

    def add_distributions(self, names: Iterable[str]) -> None:
        """Of this process's environment, with all that they require."""
        self._sites, waiting, seen = [self.site], [Requirement(name) for name in names], set()
        while waiting:
            wanted = waiting.pop()
            if (identity := (wanted.name.lower(), frozenset(wanted.extras))) in seen:
                continue
            seen.add(identity)
            try:
                found = metadata.distribution(wanted.name)
            except metadata.PackageNotFoundError:
                continue  # conda leaves some out. If it is needed, the copy fails its proof
            listed = [row[0] for row in csv.reader((found.read_text("RECORD") or "").splitlines()) if row]
            listed = listed or [*(found.read_text("top_level.txt") or "").split(), *map(str, found.files or ())]
            for top in {place.partition("/")[0] for place in listed} - {"", "..", "__pycache__"}:
                for name in (top, f"{top}.py"):
                    if os.path.exists(path := str(found.locate_file(name))):
                        self.files |= walk(path, f"{self.site}/{name}")
            for need in map(Requirement, found.requires or ()):
                if not need.marker or any(need.marker.evaluate({"extra": each}) for each in ("", *wanted.extras)):
                    waiting.append(need)

    def add_installed(self) -> None:
        """A virtual or conda environment whole, and the other folders of packages that it sees."""
        prefix = self._facts["prefix"]
        self._conda = prefix if os.path.isdir(f"{prefix}/conda-meta") else ""
        if self._conda or prefix != self._facts["base"]:
            # A conda base holds other environments. `python -m venv .` makes one of a project's own folder.
            left = r"pkgs|envs|conda-bld" if self._conda else r"(?!(bin|lib|lib64|share|etc|include|libexec)$).*"
            own = "" if self._conda else r"|bin/python[\d.]*t?|bin/𝜋thon"
            skipped = re.compile(f"{re.escape(prefix)}/((?=[^/]*$)({left}){own})")
            self.files |= walk(prefix, "", lambda entry: bool(skipped.fullmatch(entry.path)))
            self._moves[prefix] = self._moves[os.path.realpath(prefix)] = ""
        for site in {os.path.realpath(each): each for each in self._facts["sites"]}.values():
            if self._moves.get(prefix) == "" and Path(site).is_relative_to(prefix):
                self._sites.append(os.path.relpath(os.path.realpath(site), os.path.realpath(prefix)))
                continue
            self._sites.append(place := f"sites/{len(self._sites)}/site-packages")
            self._moves[site] = place
            self.files |= walk(site, place)
            self.files = dict(_scripts_and_data(site)) | self.files
        self._refuse_import_hooks()

    def add_code(self, path: str, *, is_package: bool = False, instead: Mapping[str, str] = {}) -> None:
        """Something on sys.path, or a package that is installed as editable.

        Only modules and packages travel, since a folder on sys.path may be anything, such as a home directory. A
        folder in `instead` is replaced by another.
        """
        for known in sorted(self._moves, key=len, reverse=True):
            if Path(path).is_relative_to(known):
                place = os.path.normpath(os.path.join(self._moves[known], os.path.relpath(path, known)))
                if any(each == place or each.startswith(f"{place}/") for each in self.files):
                    return  # it travels already
        place = f"outside/{len(self._moves)}/{os.path.basename(path)}"
        suffix = ".py" if is_package and not os.path.exists(path) else ""  # setuptools lists a lone module without
        if not os.path.exists(path + suffix):
            return
        self._moves[path] = place
        files = _code(path + suffix, place + suffix, is_package, instead)
        for original, copy in instead.items():
            if Path(original).is_relative_to(real := os.path.realpath(path)):
                files |= _code(copy, f"{place}/{os.path.relpath(original, real)}", False, {}, follow=False)
        self.files |= files

    def _refuse_import_hooks(self) -> None:
        """Such a hook, as of meson-python, names the hub's folders in a way of its own, and may rebuild there."""
        for file in self._metadata("direct_url.json").values():
            info = Path(file).parent
            if json.loads(Path(file).read_bytes()).get("dir_info", {}).get("editable"):
                for name in re.findall(r"^([^/,]+\.pth),", _text(info / "RECORD"), re.MULTILINE):
                    if not name.endswith("-nspkg.pth") and re.search(
                        r"(?m)^import (?!__editable__)", _text(info.parent / name)
                    ):
                        raise Unfit(
                            f"{info.stem} is installed as editable through an import hook of its own, which cannot be "
                            "copied. Install it on the hub without -e, or add the host with --python."
                        )

    def _metadata(self, name: str) -> dict[str, str]:
        """The path of each distribution's file of that name, by the place of its folder."""
        found = {os.path.dirname(place): it.path for place, it in self.files.items() if place.endswith(f"-info/{name}")}
        return {place: path for place, path in found.items() if os.path.dirname(place) in self._sites}

    def finish(self, kind: str, imports: list[str]) -> tuple[Manifest, Shipment]:
        glibc, compiled = {}, []
        for place, path in self._metadata("WHEEL").items():
            tags = re.findall(r"^Tag: \S+-(\S+)", _text(Path(path)), re.MULTILINE)
            if releases := [release for tag in tags for release in _glibc_of(tag)]:
                glibc[Path(place).stem] = min(releases, key=lambda release: tuple(map(int, release.split("."))))
            elif any(tag.startswith("linux_") for tag in tags):
                names = re.findall(r"^([^,]+\.so),", _text(Path(path).with_name("RECORD")), re.MULTILINE)
                compiled += [f"{os.path.dirname(place)}/{name}" for name in names]
        for record in Path(self._conda, "conda-meta").glob("*.json") if self._conda else ():
            if needed := re.search(r'"__glibc >=(\d+\.\d+)', _text(record)):
                glibc[record.stem] = needed[1]
        shipment = Shipment(divide(self.files, self._sites))
        python = self._facts["machine"] | {"modules": self._facts["modules"]}
        manifest = Manifest(
            kind,
            python,
            shipment.parts,
            self.site,
            self._sites,
            self._moves,
            self._conda,
            glibc,
            sorted(compiled),
            imports,
        )
        return manifest, shipment


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _glibc_of(tag: str) -> Iterator[str]:
    for legacy, major, minor in re.findall(r"(manylinux\d+)|manylinux_(\d+)_(\d+)", tag):
        yield _LEGACY_TAGS[legacy] if legacy else f"{major}.{minor}"


def _scripts_and_data(site: str) -> Files:
    """What was installed beside a folder of packages, as in ~/.local/bin."""
    files: Files = {}
    for record in sorted(Path(site).glob("*.dist-info/RECORD")):
        for way, place in re.findall(r"^((?:\.\./)+)([^,]+),", _text(record), re.MULTILINE):
            if "__pycache__" not in place and os.path.isfile(path := os.path.join(site, way, place)):
                files[place] = file_at(path)
    return files


def _code(top: str, place: str, is_package: bool, left: Mapping[str, str], *, follow: bool = True) -> Files:
    too_much = Unfit(
        f"{top} is on the jobs' sys.path, and is too large to copy. Name a narrower folder, install its code without "
        "-e, or add the host with --python."
    )
    entries = iter(range(_MAX_OUTSIDE_ENTRIES))

    @cache
    def in_package(folder: str) -> bool:
        if folder.endswith("-info") or os.path.exists(f"{folder}/__init__.py"):
            return True
        return is_package if folder == top else in_package(os.path.dirname(folder))

    def skip(entry: os.DirEntry[str]) -> bool:
        if next(entries, None) is None:
            raise too_much
        if entry.name.startswith(".") or (entry.is_symlink() and not follow):
            return True
        if entry.is_dir():  # no environment, and no run directory
            is_other = any(os.path.exists(f"{entry.path}/{name}") for name in ("pyvenv.cfg", "conda-meta", ".labq"))
            return is_other or os.path.realpath(entry.path) in left
        return not (entry.name.endswith((".py", ".so")) or in_package(os.path.dirname(entry.path)))

    files = walk(top, place, skip)
    if sum(file.size for file in files.values()) > MAX_OUTSIDE_BYTES:
        raise too_much
    return files
