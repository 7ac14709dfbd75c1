"""A file's SHA-256. `hashlib.file_digest` needs Python 3.11."""

from __future__ import annotations

import hashlib
from pathlib import Path


def digest_of_file(path: Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 18):
            content.update(block)
    return content.hexdigest()
