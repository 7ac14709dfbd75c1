"""Which of a project's files may hold secrets. They are never frozen, and only `.env` files go to other hosts."""

from __future__ import annotations

import os
import re

SCANNED_BYTES = 256 * 1024
CONFIG = (".yaml", ".yml", ".json", ".toml")
WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|keras|msgpack|onnx)(\.|$)", re.I)

_SECRET_NAME = re.compile(r"\.env(\..*|rc)?|.*\.env|\.netrc", re.DOTALL)
_PASSWORD = re.compile(
    rb"""password["']?[ \t]*[:=][ \t]*(?!null\b|none\b|true\b|false\b|~)["']?(?!\$\{)[^\s"',}\#]""", re.IGNORECASE
)
# People keep keys out of git under names like these, and in hidden ones at the project's top.
_PRIVATE = re.compile(r"^\.|secret|credential|passw|token(?!iz)|key(?![a-z])|keys\b|\.pem$|\bid_", re.I)


def is_secret(name: str, text: bytes) -> bool:
    """Whether a file is named as secrets are, or is a config with a password spelt out."""
    return bool(_SECRET_NAME.fullmatch(name) or (name.lower().endswith(CONFIG) and _PASSWORD.search(text)))


def is_dotenv(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(name)) and name not in (".netrc", ".envrc")


def looks_private(place: str, size: int) -> bool:
    """Of something that the user keeps out of git."""
    return bool(_PRIVATE.search(place)) and not WEIGHTS.search(os.path.basename(place)) and size <= SCANNED_BYTES
