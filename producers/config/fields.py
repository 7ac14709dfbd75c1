"""The types of config values, for pydantic. Their input is `Node.plain()`, where every scalar is a `Value`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, ByteSize, PlainValidator, TypeAdapter

from broker import settings
from labq.model.values import Value
from producers.config.document import as_value, clip, suggest

T = TypeVar("T")

VARIABLE = re.compile(r"\$(\$\{)|\$\{(\w+)(?::-([^}]*))?\}")

_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNITS = {"ms|msecs?": 0.001, "s|secs?|seconds?": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400}
_SPAN = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *([a-z]+) *")
_CLOCK = re.compile(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])")
_SEVERAL_NUMBERS = re.compile(r"[-+.0-9][-+.0-9eE]*([,;\s]+[-+.0-9][-+.0-9eE]*)+")
_LARGEST = 2**31 - 1


def is_null(raw: Any) -> bool:
    return isinstance(raw, Value) and raw.data is None


def describe(raw: Any) -> str:
    if isinstance(raw, (dict, list)):
        return "a mapping" if isinstance(raw, dict) else "a list"
    return "nothing" if is_null(raw) or not str(raw) else f"`{clip(raw)}`"


def text(raw: Any) -> str:
    if isinstance(raw, (dict, list)):
        raise ValueError(f"expected text, got {describe(raw)}. Text with brackets, braces or `: ` needs quotes.")
    return str(raw)


def expand(raw: Any) -> str:
    """Fill in `${VAR}` and `${VAR:-default}`; `$${` is a literal `${`."""

    def fill(match: re.Match[str]) -> str:
        literal, name, default = match.groups()
        if literal:
            return literal
        if name not in os.environ and default is None:
            raise ValueError(f"the environment variable {name} is not set. Export it, or write ${{{name}:-default}}.")
        return os.environ.get(name) or default or ""

    return VARIABLE.sub(fill, text(raw))


def unexpand(literal: object) -> str:
    """The text that `expand` turns into `literal`."""
    return str(literal).replace("${", "$${")


def path(raw: Any) -> str:
    expanded = expand(raw)
    if not expanded:
        raise ValueError("expected a path, got nothing.")
    if "<USERNAME>" in expanded:
        expanded = expanded.replace("<USERNAME>", settings.user())
    return os.path.expanduser(expanded)


def switch(raw: Any) -> bool | None:
    return _SWITCH.get(str(raw).lower())


def _flag(raw: Any) -> bool:
    if (flag := switch(raw)) is None:
        raise ValueError(f"expected true or false, got {describe(raw)}.")
    return flag


@dataclass(frozen=True)
class Described(PlainValidator):
    """A validator that can also say, as a JSON Schema for editors, what it accepts."""

    schema: dict[str, Any] = field(default_factory=dict, compare=False)


def to_float(raw: Any) -> float:
    """The number that a value spells once its variables are filled in, or NaN if it spells none."""
    spelt = "" if isinstance(raw, (dict, list)) else expand(raw)
    try:
        return float(spelt)
    except ValueError:
        return math.nan


def whole(least: int, most: int = _LARGEST, **words: int) -> PlainValidator:
    """A whole number within bounds, or one of `words`, each of which stands for a number."""

    def read(raw: Any) -> int:
        if not isinstance(raw, (dict, list)) and (word := expand(raw).lower()) in words:
            return words[word]
        if not (number := to_float(raw)).is_integer() or not least <= number <= most:
            bounds = f"from {least} to {most}" if most < _LARGEST or number > most else f"of at least {least}"
            bounds += "".join(f" or `{word}`" for word in words)
            raise ValueError(f"expected a whole number {bounds}, got {describe(raw)}.")
        return int(number)

    pattern = "|".join([r"^-?[0-9]|\$\{", *(f"^{word}$" for word in words)])
    return Described(read, schema={"type": ["integer", "string"], "minimum": least, "pattern": pattern})


def choice(*options: str, **synonyms: str) -> PlainValidator:
    def read(raw: Any) -> str:
        word = text(raw).lower()
        if synonyms.get(word, word) not in options:
            raise ValueError(f"{describe(raw)} is not one of {', '.join(options)}. {suggest(word, options)}")
        return synonyms.get(word, word)

    words = [*options, *synonyms]
    return Described(read, schema={"enum": [*words, *sorted({_SWITCH[word] for word in words if word in _SWITCH})]})


def matching(pattern: str, expected: str) -> AfterValidator:
    def check(word: str) -> str:
        if not re.fullmatch(pattern, word):
            raise ValueError(f"expected {expected}, got {describe(word)}.")
        return word

    return AfterValidator(check)


def nonzero(message: str) -> AfterValidator:
    def check(number: float) -> float:
        if not number:
            raise ValueError(message)
        return number

    return AfterValidator(check)


def duration(raw: Any) -> float:
    spelt = text(raw).strip().lower()
    seconds = -1.0
    if clock := _CLOCK.fullmatch(spelt):
        seconds = sum(float(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    elif len(spelt) < 100 and _SPAN.match(spelt) and not _SPAN.sub("", spelt):
        spans = [(float(count), _unit(word)) for count, word in _SPAN.findall(spelt)]
        seconds = sum(count * unit for count, unit in spans) if all(unit for _, unit in spans) else -1
    elif re.fullmatch(r"[0-9][0-9_]*(\.[0-9]*)?(e[-+]?[0-9]+)?", spelt):
        seconds = float(spelt.replace("_", ""))
    if not 0 <= seconds <= _LARGEST:
        raise ValueError(f"expected a duration such as 90s, 15m, 1h30m, 2d or 01:30:00, got {describe(raw)}.")
    return seconds


def _unit(word: str) -> float:
    return next((seconds for pattern, seconds in _UNITS.items() if re.fullmatch(pattern, word)), 0)


def _size(raw: Any) -> int:
    spelt = text(raw).strip()
    if match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmgt]i?)b?", spelt, re.IGNORECASE):
        size = int(TypeAdapter(ByteSize).validate_python(f"{match[1]}{match[2]}b"))
    else:
        size = int(spelt) if re.fullmatch(r"[0-9]{7,15}", spelt) else 0  # bytes; a smaller number lacks its unit
    if not size:
        raise ValueError(f"expected a size with its unit, such as 6GB or 512MiB, got {describe(raw)}.")
    return size


def listed(raw: Any) -> Any:
    """A single value stands for a list of one."""
    return raw if isinstance(raw, list) else [raw]


def separated(separators: str) -> Callable[[Any], Any]:
    """Like `listed`, for items that cannot hold the separators themselves."""

    def split(raw: Any) -> Any:
        if not isinstance(raw, Value):
            return listed(raw)
        return [Value.of(unexpand(word.strip())) for word in re.split(f"[{separators}]", expand(raw)) if word.strip()]

    return split


def _swept(raw: Any) -> list[Value]:
    if isinstance(raw, dict):
        raise ValueError(
            "expected a list of values, got a mapping. Sweep a nested parameter by its dotted name, as in "
            "`optim.lr: [1e-3, 1e-2]`; if the mapping is the one value, put it in [ ]."
        )
    if is_null(raw):
        raise ValueError("there are no values. List some, or write [null].")
    if isinstance(raw, Value) and isinstance(raw.data, str) and _SEVERAL_NUMBERS.fullmatch(raw.data[:200]):
        several = ", ".join(re.split(r"[,;\s]+", raw.data))
        raise ValueError(f'write [{clip(several)}] for several values, or ["{clip(raw)}"] for this one text.')
    return [as_value(item) for item in listed(raw)]


def filled(items: list[T]) -> list[T]:
    if not items:
        raise ValueError("the list is empty. Give at least one value, or remove the key.")
    return items


Text = Annotated[str, BeforeValidator(text)]
Expanded = Annotated[str, BeforeValidator(expand)]
PathText = Annotated[str, PlainValidator(path)]
Flag = Annotated[bool, PlainValidator(_flag)]
Seconds = Annotated[float, PlainValidator(duration)]
Bytes = Annotated[int, PlainValidator(_size)]
QueueName = Annotated[Text, matching(r"[A-Za-z0-9_.-]{1,100}", "a name of letters, digits and _ . -")]
AnyValue = Annotated[Value, PlainValidator(as_value)]
Values = Annotated[list[Value], PlainValidator(_swept)]
SomeValues = Annotated[Values, AfterValidator(filled)]
OneOrMore = Annotated[list[T], BeforeValidator(listed)]


def inside(folder: str) -> AfterValidator:
    def check(spelt: str) -> str:
        path = PurePosixPath(spelt.removeprefix("{out}/"))
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError(f"expected a relative path that stays inside {folder}, got `{clip(spelt)}`.")
        return str(path)

    return AfterValidator(check)
