"""A file of shell commands, one to a line. The shell runs each; this only finds its end, and its placeholders."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from producers.config.document import check_text, clip, problem
from producers.config.reader import CURLY_QUOTES, decode

MAX_COMMANDS = 100_000
MAX_FILE_BYTES = 20_000_000
MAX_COMMAND_BYTES = 100_000  # Linux passes a little more as one argument

_PIECE = re.compile(r"\{\{\w+\}\}|\$?\{\w+\}|\$[(']|[\w =./-]+|.", re.DOTALL)
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "$(": ")", "(": ")"}
_QUOTES = ("'", "$'", '"')
# Each is matched against a command whose quoted text has been blanked out.
_MISTAKES = {
    r"(?<!&)&$": "with & at its end, the job would end before its work. Remove it: labq runs jobs side by side.",
    r"^-": "this begins with an option. If it continues the line above, end that line with \\.",
    r"^(do|done|then|else|fi|esac|\})(?![\w./=-])|(?<!<)<<-? *['\"A-Za-z]": (
        "a loop, a condition or a here-document cannot span lines, since each line is a job. "
        "Put it in a script, or let the loop print its commands: ... | labq run --file -"
    ),
    r"^((cd|export|set|module|conda activate|(source|\.) \S*activate)( [^;&|]*)?|\w+=[^\s;&|]*);?$": (
        "each line has a shell of its own, so this would not reach the others. "
        "Do it before `labq run`, or put it before each command with &&."
    ),
    rf"\xa0|(?<![^\s=])[{CURLY_QUOTES}]|(?<!\S)[\u2013\u2014][\w-]": (
        "a shell does not understand curly quotes, long dashes or non-breaking spaces. Type plain ones."
    ),
}


def read_commands(raw: bytes, label: str) -> dict[int, str]:
    """The commands by the number of their first line, without comments, and with continued lines joined."""
    if len(raw) > MAX_FILE_BYTES:
        raise problem(label, f"is over the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")
    text = decode(raw, label)
    commands: dict[int, str] = {}
    begun, first = "", 0
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        first = first if begun else number
        where = f"{label}, line {first}"
        command = begun + (line.strip() if begun[-1:] in ("", " ") else line.rstrip())
        if len(check_text(command, where).encode()) > MAX_COMMAND_BYTES:
            raise problem(where, f"a command may have {MAX_COMMAND_BYTES:,} bytes. Put this one in a script.")
        pieces = list(_scan(command))
        command = "".join(piece for piece, _ in pieces).rstrip()
        bare = "".join("_" if inside in _QUOTES else piece for piece, inside in pieces).rstrip()
        begun = ""
        if pieces[-2:-1] and pieces[-2][0] == "\\":
            begun = command[:-1]
        elif bare.endswith(("&&", "|")):
            begun = f"{command} "
        elif command:
            _check(command, bare, pieces[-1][1], where)
            commands[first] = command
    if begun:
        raise problem(where, "the file ends in the middle of this command. Finish it.")
    if not commands:
        raise problem(label, "holds no command. Write one to a line, as in: python train.py --lr 1e-3")
    if len(commands) > MAX_COMMANDS:
        raise problem(label, f"has {len(commands):,} commands, and may have {MAX_COMMANDS:,}. Split it.")
    return commands


def fill(command: str, words: Mapping[str, str]) -> str:
    """Put a word, quoted for the shell, in place of each of its `{name}`s. Quotes around that are closed for it."""
    filled = []
    for piece, inside in _scan(command):
        name = piece.strip("{}")
        if name in words and piece == f"{{{name}}}":
            piece = _CLOSERS[inside] + words[name] + inside if inside in _QUOTES else words[name]
        elif name in words and piece == f"{{{{{name}}}}}":
            piece = piece[1:-1]
        filled.append(piece)
    return "".join(filled)


def _check(command: str, bare: str, left_open: str, where: str) -> None:
    if left_open:
        raise problem(where, f"{left_open} is not closed in `{clip(command)}`. Close it, or end the line with \\.")
    for pattern, message in _MISTAKES.items():
        if re.search(pattern, bare):
            raise problem(where, f"`{clip(command)}`: {message}")


def _scan(command: str) -> Iterator[tuple[str, str]]:
    """The pieces before any comment, each with the quote or bracket that it lies in. The last piece is empty."""
    opened, position = [""], 0
    while match := _PIECE.match(command, position):
        piece, inside = match[0], opened[-1]
        if piece == "\\" and inside != "'":
            piece = command[position : position + 2]
        elif piece == "$'" and inside in _QUOTES:
            piece = "$"
        elif piece == "#" and inside not in _QUOTES and command[position - 1 : position] in ("", " ", "\t", ";"):
            break
        yield piece, inside
        position += len(piece)
        if piece == _CLOSERS.get(inside):
            opened.pop()
        elif (piece in _CLOSERS and inside not in _QUOTES) or (piece, inside) == ("$(", '"'):
            opened.append(piece)
    yield "", opened[-1]
