"""Recognising the commands that a parent can stand in for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

_FLAGS = ("-u", "-B", "-O", "-OO")


@dataclass(frozen=True)
class Command:
    """`python [flags] script.py` or `python [flags] -m module`, without its arguments."""

    python: str
    flags: tuple[str, ...]
    script: str | None = None
    module: str | None = None


def parse(argv: Sequence[str], python: str) -> tuple[Command, list[str]] | None:
    """The command and its arguments, if it is plainly one of those."""
    if argv[0] != python:
        return None
    flags = tuple(takewhile(_FLAGS.__contains__, argv[1:]))
    match argv[1 + len(flags) :]:
        case ["-m", module, *arguments] if all(part.isidentifier() for part in module.split(".")):
            return Command(python, flags, module=module), arguments
        case [script, *arguments] if script.endswith(".py") and not script.startswith("-"):
            return Command(python, flags, script=script), arguments
    return None
