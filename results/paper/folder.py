"""The folder that a paper's files go to. Its record lists those that labq wrote, and no others are touched."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from labq.errors import BadInput
from labq.files import refuse_newer, replacing
from results.code.listing import PAPER_RECORD

FORMAT_VERSION = 1

_TEXT = (".tex", ".csv", ".svg", ".json")


class _Versioned(msgspec.Struct):
    format: int


class _Written(msgspec.Struct):
    config: str = ""  # the path of paper.yaml, from the folder
    files: dict[str, str] = {}  # the digest of each


@dataclass(frozen=True)
class Changes:
    """What it takes to bring a folder up to date. Files go by their names."""

    folder: Path
    new: dict[str, bytes]  # those that are missing or differ, with the record last
    obsolete: list[str]  # labq's, of entries that are gone
    in_the_way: dict[str, str]  # those of `new` that hold something that labq did not write, each with the reason
    kept: list[str]  # of entries that are gone, but edited since

    def apply(self) -> None:
        if self.in_the_way:
            lines = [f"{self.folder / name} {why}." for name, why in self.in_the_way.items()]
            raise BadInput("\n".join([*lines, "Nothing was written. Move or delete those, or rename their entries."]))
        self.folder.mkdir(parents=True, exist_ok=True)
        # All are written before any is put in place, so a full disk changes nothing. The stack unwinds backwards.
        with ExitStack() as stack:
            for name, content in reversed(self.new.items()):
                file = stack.enter_context(replacing(self.folder / name, binary=True))
                file.write(content)
                file.flush()
            for name in self.obsolete:
                (self.folder / name).unlink()


def changes(folder: Path, config: Path, files: Mapping[str, bytes], provenance: Mapping[str, Any]) -> Changes:
    """Writes nothing. `provenance` goes into the record, beside the list of `files`."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is no folder. Name another as `output`.")
    written = _read_record(folder / PAPER_RECORD)
    if (owner := folder / written.config).is_file() and not owner.samefile(config):
        raise BadInput(
            f"{folder} holds the files of {os.path.normpath(owner)}. Give each paper an `output` of its own."
        )
    record = {
        "format": FORMAT_VERSION,
        "config": os.path.relpath(config.resolve(), folder.resolve()),
        "files": {name: _digest(name, content) for name, content in files.items()},
        **provenance,
    }
    wanted = {**files, PAPER_RECORD: (json.dumps(record, indent=1, allow_nan=False) + "\n").encode()}
    # By the folder's own listing, so that a name in a record cannot lead outside it.
    paths = [path for path in folder.glob("*") if path.name in wanted or path.name in written.files]
    found = {path.name: _digest(path.name, path.read_bytes()) if path.is_file() else None for path in paths}
    ours = {
        name for name, digest in found.items() if digest and (name == PAPER_RECORD or digest == written.files.get(name))
    }
    new = {name: content for name, content in wanted.items() if found.get(name) != _digest(name, content)}
    in_the_way = {
        name: "was edited after labq wrote it" if name in written.files else "was not written by labq"
        for name in new
        if name in found and name not in ours
    }
    gone = sorted(found.keys() - wanted.keys())
    obsolete, kept = [name for name in gone if name in ours], [name for name in gone if name not in ours]
    return Changes(folder, new, obsolete, in_the_way, kept)


def _digest(name: str, content: bytes) -> str:
    """Git may give text other line ends in a co-author's checkout, which is no edit."""
    if name.endswith(_TEXT):
        content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


def _read_record(path: Path) -> _Written:
    if not path.exists():
        return _Written()
    try:
        plain = json.loads(path.read_bytes())
        refuse_newer(path, msgspec.convert(plain, _Versioned).format, FORMAT_VERSION)
        return msgspec.convert(plain, _Written)
    except (ValueError, msgspec.ValidationError) as error:
        raise BadInput(
            f"{path} is damaged ({error}), so labq cannot tell its files from yours. Restore it, or delete it."
        ) from None
