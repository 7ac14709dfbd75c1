"""labq's public surface, a fact to a line. `python -m tests.formats.public` adds the new ones to public.txt."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import click
from click.testing import CliRunner

from labq.errors import ExitCode
from labq.model.states import State
from producers import cli

PINNED = Path(__file__).with_name("public.txt")
ROOT = Path(__file__).resolve().parents[2]

_OURS = ("labq", "producers")
_MODULES = ("labq", "labq.data", "labq.dist", "labq.errors", "labq.parallel", "producers")
_HANDED_OUT = {"labq.Context", "producers.Run", "producers.Status"}  # labq alone makes these


def pinned():
    return {line for line in PINNED.read_text().splitlines() if line and not line.startswith("#")}


def current():
    return {*_python(), *_commands(), *_config_keys(), *_words()}


def _python():
    for name in _MODULES:
        module = import_module(name)
        for member in (*module.__all__, *["Trainer"] * (name == "labq")):
            yield from _describe(f"{name}.{member}", getattr(module, member))


def _describe(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing):
        yield from _parameters(name, thing)
    elif inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.partition(".")[0] in _OURS]
        if name not in _HANDED_OUT and any("__init__" in vars(base) for base in ours):
            yield from _parameters(name, thing.__init__)
        for member in {each for base in ours for each in (*vars(base), *inspect.get_annotations(base))}:
            if not member.startswith("_"):
                found = getattr(thing, member, None)
                yield from _describe(f"{name}.{member}", found if inspect.isfunction(found) else None)


def _parameters(name, function):
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(given, 1):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        where = f" at {place}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        default = "" if each.default is each.empty else "=" + re.sub(r" at 0x\w+", "", repr(each.default))
        yield f"python {name}({stars}{each.name}{default}){where}"


def _commands():
    context = click.Context(cli.root)
    commands = {verb: cli.root.get_command(context, verb) for verb in cli.root.list_commands(context)}
    for verb, group in list(commands.items()):
        commands |= {f"{verb} {name}": command for name, command in getattr(group, "commands", {}).items()}
    for verb, command in commands.items():
        yield f"command {verb}"
        for each in command.params:
            if isinstance(each, click.Option):
                yield from (f"command {verb} {flag}" for flag in (*each.opts, *each.secondary_opts))
            if isinstance(each.type, click.Choice):
                yield from (f"command {verb} {each.opts[-1]} {choice}" for choice in each.type.choices)


def _config_keys():
    return {f"config {key}" for key in _keys(json.loads(CliRunner().invoke(cli.root, ["schema"]).stdout), "")}


def _keys(schema, path):
    """The dotted keys and fixed choices of a JSON Schema. `*` is a name of the user's."""
    if not isinstance(schema, dict):
        return
    for name, inner in schema.get("properties", {}).items():
        yield path + name
        yield from _keys(inner, f"{path}{name}.")
    yield from (f"{path[:-1]}: {choice}" for choice in schema.get("enum", ()) if isinstance(choice, str))
    yield from _keys(schema.get("additionalProperties"), f"{path}*.")
    for inner in (*schema.get("anyOf", ()), *map(schema.get, ("then", "else", "items"))):
        yield from _keys(inner, path)


def _words():
    yield from (f"state {state.value}" for state in State)
    yield from (f"exit {code.value} {code.name}" for code in ExitCode)
    lines = [line for page in ROOT.glob("docs/**/*.md") for line in page.read_text().splitlines()]
    docs = "\n".join(line for line in lines if "are private" not in line)
    packages = ("labq", "broker", "workers", "producers", "results")
    source = "".join(path.read_text() for package in packages for path in ROOT.glob(f"{package}/**/*.py"))
    documented, used = ({*re.findall(r"\bLABQ_[A-Z_]*[A-Z]\b", text)} for text in (docs, source))
    yield from (f"variable {name}" for name in documented & used)


if __name__ == "__main__":
    header = "# What a release has promised. Lines are added by `python -m tests.formats.public`, and never removed.\n"
    PINNED.write_text(header + "".join(f"{line}\n" for line in sorted(pinned() | current())))
