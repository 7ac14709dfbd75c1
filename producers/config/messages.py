"""Checking a document against a schema, with pydantic's errors put into words and given their lines."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from labq.errors import BadInput
from producers.config.document import Document, Key, Node, clip, nearest, suggest
from producers.config.fields import describe, is_null

_MAX_ERRORS = 5
# A config of release 0.1.0 may hold an anchor under one of these names, or under one like it.
_LATER_KEYS = {
    *("reuse", "note", "tags", "workdir", "shared", "checkpoint", "quiet_timeout", "max_parallel"),
    *("hosts", "host_timeout", "leave"),
}


class BadKey(ValueError):
    """A validator's complaint about something below the value that it was given."""

    def __init__(self, key: Key, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A mapping with known keys. A key without a value counts as not written."""

    model_config = ConfigDict(defer_build=True)

    synonyms: ClassVar[dict[str, str]] = {}  # what other tools call a key; only ever suggested
    short_key: ClassVar[str | None] = None  # what a bare value stands for: `mail: a@b.c` is `mail: {to: a@b.c}`

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def spelt_out(cls, raw: Any) -> Any:
        """The mapping that a short form stands for."""
        return {cls.short_key: raw} if cls.short_key and not isinstance(raw, dict) else raw

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, raw: Any) -> Any:
        raw, known = cls.spelt_out(raw), cls.known_keys()
        if not isinstance(raw, dict):
            shown = "" if "password" in known else f", got {describe(raw)}"
            raise ValueError(f"expected a mapping with keys from {', '.join(known)}{shown}.")
        for name in raw:
            if name not in known:
                raise BadKey([name], f"unknown key. {cls._advice(name, raw)}")
        return {name: item for name, item in raw.items() if not is_null(item)}

    @classmethod
    def _advice(cls, name: str, raw: dict[str, Any]) -> str:
        if re.search("[:=]", name):
            return "Write `key: value`, with a colon and then a space."
        for section in ("grid", "zip", "params"):
            if isinstance(raw.get(section), dict) and name in raw[section]:
                return f"Did you mean `{section}.{clip(name)}`?"
        return f"Did you mean `{cls.synonyms[name]}`?" if name in cls.synonyms else suggest(name, cls.known_keys())


S = TypeVar("S", bound=Section)


def validate(document: Document, schema: type[S]) -> S:
    try:
        return schema.model_validate(without_anchor_holders(document, schema).root.plain())
    except ValidationError as error:
        lines = [_explain(document, details) for details in error.errors()[:_MAX_ERRORS]]
        raise BadInput("\n".join(lines)) from None


def without_anchor_holders(document: Document, schema: type[Section]) -> Document:
    """Drop the top-level keys that are there only to be referred to, like `defaults: &defaults`."""
    root, known = document.root, [key for key in schema.known_keys() if key not in _LATER_KEYS]
    for name in document.names():
        node = root.child(name)
        is_holder = node and node.has_anchor and not nearest(name, known, cutoff=0.8) and not _fits(schema, name, node)
        if name.startswith("x-") or is_holder:
            root = root.put([name], None)
    return replace(document, root=root)


def _fits(schema: type[Section], name: str, node: Node) -> bool:
    if name not in schema.known_keys():
        return False
    try:
        schema.model_validate({name: node.plain()})
    except ValidationError as error:
        return all(details["loc"][:1] != (name,) for details in error.errors())
    return True


def _explain(document: Document, details: ErrorDetails) -> str:
    key = [step for step in details["loc"] if step != "[key]"]
    if key[:2] == ["grid", 0] and not document.find(key[:2]):
        del key[1]  # a single grid stood for a list of them
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, BadKey):
        key += cause.key
    if isinstance(cause, ValueError):
        message = str(cause)
    elif details["type"] == "missing":
        message = "this key is required. Add it."
    elif details["type"] == "dict_type":
        message = f"expected a mapping of `name: value`, got {describe(details['input'])}."
    else:
        message = f"{details['msg']}."
    if key and isinstance(key[-1], int) and document.find(key) is None:
        key.pop()  # a single value that stood for a list
    return document.note(key, message)
