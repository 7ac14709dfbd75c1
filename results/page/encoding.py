"""The page's data as JSON that is safe inside a script element."""

from __future__ import annotations

from dataclasses import is_dataclass
from typing import Any

import msgspec

from labq.model.text import encodable


def encode(data: object) -> bytes:
    """NaN and infinity become null, a named tuple a list, and a dataclass an object. It is one line, with no `<`."""
    try:
        text = msgspec.json.encode(data)
    except UnicodeEncodeError:  # from a name that was no UTF-8
        text = msgspec.json.encode(_with_encodable_texts(data))
    return text.replace(b"<", b"\\u003c")


def _with_encodable_texts(data: Any) -> Any:
    if isinstance(data, str):
        return encodable(data)
    if is_dataclass(data):
        data = vars(data)
    if isinstance(data, dict):
        return {_with_encodable_texts(key): _with_encodable_texts(item) for key, item in data.items()}
    return list(map(_with_encodable_texts, data)) if isinstance(data, (list, tuple)) else data
