"""Spelling values and paths so that Hydra's override grammar reads them back unchanged."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any

_BARE = re.compile(r"[A-Za-z0-9_/.+@:-]+")
_TYPED = re.compile(r"true|false|null|[-+]?(inf|nan|[0-9_.]+(e[-+]?[0-9_]+)?)", re.IGNORECASE)
_KEY = re.compile(r"[+~]*[\w@\0][\w.@/$\0-]*=")
_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z0-9_/.+$%*@?|: -]*")
_SPECIAL = r"([\\()\[\]{}:=, \t])"
_ESCAPED = re.compile(r"\\" + _SPECIAL)
_QUOTED = r"""(?P<quote>['"])(?:\\.|(?!(?P=quote)).)*(?P=quote)"""
_UNQUOTED = r"""(?:\$\{[^}]*\}|\\.|[^\[\]{}(),'"])+"""


def spell(text: Any, data: Any) -> str:
    """A parameter's value."""
    if isinstance(text, dict):
        # Hydra's keys cannot be quoted, only escaped.
        keys = (re.sub(_SPECIAL, r"\\\1", key) for key in text)
        items = (spell(item, data[key]) for key, item in text.items())
        return "{" + ",".join(f"{key}:{item}" for key, item in zip(keys, items, strict=True)) + "}"
    if isinstance(text, list):
        return "[" + ",".join(map(spell, text, data)) + "]"
    if data is None or isinstance(data, bool):
        return json.dumps(data)
    if isinstance(data, float) and not math.isfinite(data):
        return str(data)
    if not isinstance(data, str) or (_BARE.fullmatch(text) and not _TYPED.fullmatch(text)):
        return str(text)
    return _quoted(text)


def with_paths(argument: str, paths: Sequence[str]) -> str:
    """The argument with a path in place of each NUL. In an override, the text around a path is quoted if it must be."""
    left = iter(paths)

    def fill(token: re.Match[str]) -> str:
        quote, text = token["quote"], token[0]
        own = [next(left) for _ in range(text.count("\0"))]
        if not quote and all(map(_NEEDS_NO_QUOTES.fullmatch, own)):
            return _put(text, own)
        own = [re.sub(r"(\\*)\$\{", r"\1\1\\${", path) for path in own]  # or OmegaConf sees an interpolation
        if not quote:
            return _quoted(_put(_ESCAPED.sub(r"\1", text.strip()), own))
        unquoted = re.sub(rf"(\\*)\1\\?(?={quote})", r"\1", text[1:])[:-1]
        return _quoted(_put(unquoted, own), quote)

    key = _KEY.match(argument)
    if not key or "\0" in key[0]:
        return _put(argument, paths)
    value = argument[key.end() :]
    names = r"(?<=[{,])\s*[\w.-]+\s*:|" if re.match(r"\[*\{", value) else ""  # a mapping's keys are never quoted
    return key[0] + re.sub(f"{names}{_QUOTED}|{_UNQUOTED}", fill, value, flags=re.DOTALL)


def _put(text: str, paths: Sequence[str]) -> str:
    return "".join(part + path for part, path in zip(text.split("\0"), [*paths, ""], strict=True))


def _quoted(text: str, quote: str = "'") -> str:
    """Between quotes, backslashes are special only where a quote follows them."""
    return quote + re.sub(rf"\\+(?={quote}|\Z)", r"\g<0>\g<0>", text).replace(quote, f"\\{quote}") + quote
