"""Rewriting the files of a copied environment that name places on the hub."""

import mmap
import os
import re
import shlex
from typing import Dict, Match, Optional

from broker.remote.environments.manifest import Manifest, Unfit

# pip, uv and conda write the second form for a path that is long or has a space.
_SHEBANG = re.compile(rb"#!/\S*/python[\w.]*(?P<flags> +-\S+)? *\r?\n|#!/bin/sh\n'''exec' .*python.*\n' *'''.*\n")
_MAX_SHEBANG = 120
# conda builds a package under a prefix of 255 characters, and fills what a shorter one leaves of a string with NULs.
_CONDA_PADDING = 200


class Relocation:
    def __init__(self, manifest: Manifest, folder: str) -> None:
        self._manifest, self._folder = manifest, folder
        self._moves: Dict[bytes, bytes] = {
            os.fsencode(old): os.fsencode(os.path.normpath(os.path.join(folder, place)))
            for old, place in manifest.moves.items()
        }
        olds = b"|".join(map(re.escape, sorted(self._moves, key=len, reverse=True))) or b"(?!)"
        self._old = re.compile(rb"(?:(?<![\w./-])|(?<=-[IL]))(?:" + olds + rb")(?![\w.-])")

    def rewritten(self, place: str, path: str) -> Optional[bytes]:
        """The content that this file needs here. None if it can stay as it is."""
        folder, name = os.path.split(place)
        is_hook = folder in self._manifest.sites and re.search(r"^__editable__.*\.py$|\.pth$|\.egg-link$", name)
        if not (self._manifest.conda or folder == "bin" or is_hook) or not os.path.getsize(path):
            return None
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            has_prefix = bool(self._manifest.conda) and mapped.find(os.fsencode(self._manifest.conda)) >= 0
            if mapped.find(b"\0") >= 0:
                return self._binary(mapped[:]) if has_prefix else None
            return self._text(mapped[:], folder == "bin") if has_prefix or folder == "bin" or is_hook else None

    def _text(self, data: bytes, is_program: bool) -> bytes:
        head, shebang = "", _SHEBANG.match(data) if is_program else None
        if shebang:
            python, flags = os.path.join(self._folder, "bin", "python"), os.fsdecode(shebang.group("flags") or b"")
            head, data = f"#!{python}{flags}\n", data[shebang.end() :]
            if len(head) > _MAX_SHEBANG or " " in python:
                head = f"#!/bin/sh\n'''exec' {shlex.quote(python)}{flags} \"$0\" \"$@\"\n' '''\n"
        return os.fsencode(head) + self._old.sub(lambda match: self._moves[match.group()], data)

    def _binary(self, data: bytes) -> bytes:
        """Strings keep their offsets. One that conda did not pad is not conda's, and is left alone."""
        old, new = os.fsencode(self._manifest.conda), os.fsencode(self._folder)
        if len(new) >= _CONDA_PADDING:
            raise Unfit(
                f"{self._folder} is too long a path for a conda environment. Add the host with a shorter --dir."
            )

        def replace(match: Match[bytes]) -> bytes:
            text, size = match.group(1), len(match.group())
            is_padded = len(match.group(2)) > text.count(old) * (_CONDA_PADDING - len(old))
            return text.replace(old, new).ljust(size, b"\0") if is_padded else match.group()

        return re.sub(b"(" + re.escape(old) + b"[^\0]*)(\0+)", replace, data)
