"""The verbs that help to write a config."""

from __future__ import annotations

import ast
import json
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from labq.errors import BadInput
from producers.commands.json_schema import config_schema
from producers.config.document import check_text
from producers.config.frameworks import Framework, framework_of
from producers.config.splitting import split
from producers.config.starter.draft import Draft
from producers.config.starter.from_command import draft_command, script_of
from producers.config.starter.from_script import draft_script
from producers.config.starter.syntax import likely_metrics
from producers.planning.imports import parse_quietly
from producers.planning.interpreter import project_python
from producers.terminal.text import say

_FROM_COMMAND = "labq init -- python train.py --lr 3e-4"


class _Init(click.Command):
    """click drops the `--` that tells a command of one word from a script."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["has_dashes"] = "--" in args
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} A command goes after --: {_FROM_COMMAND}", ctx) from None


@click.command(cls=_Init)
@click.argument("script", nargs=-1, required=True, type=click.Path(), metavar="SCRIPT | -- COMMAND")
@click.option("-o", "--output", default="sweep.yaml", type=click.Path(), help="Default: sweep.yaml; - prints it.")
def init(script: Sequence[str], output: str) -> None:
    """Write a starter config from a command that works, or a script.

    Nothing is run. A command's values, or a Python script's argparse flags,
    become parameters. A script for Hydra, LightningCLI or HfArgumentParser
    gets the arguments that it needs.

    \b
      labq init -- python train.py --lr 3e-4 --seed 1
      labq init train.py
      labq init train.py -o lr.yaml
    """
    words = [check_text(word, "The command") for word in script]
    is_script = not click.get_current_context().meta["has_dashes"] or re.fullmatch(r"\S+\.py", words[0])
    try:
        draft = _from_script(words[0]) if len(words) == 1 and is_script else _from_command(words)
    except RecursionError:
        raise BadInput("The script is nested too deeply to be read. Write its config by hand.") from None
    source = Path.cwd()
    python = project_python(source)
    if python and python.is_relative_to(source):
        python = python.relative_to(source)
    text, todo = draft.text(str(python) if python else None), draft.advice()
    if output == "-":
        print(text, end="")
    else:
        try:
            with open(output, "x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise BadInput(
                f"Cannot create {output}: {error.strerror}. Name another file: labq init -o FILE ..."
            ) from None
        todo = [f"Wrote {output}.", *todo, f"To see its jobs: labq grid {shlex.quote(output)} --dry-run"]
    for line in todo:
        say(line)


def _parse(script: str) -> ast.AST:
    try:
        return parse_quietly(Path(script).read_bytes())
    except OSError as error:
        remedy = f"Name your training script, or a command, as in: {_FROM_COMMAND}"
        raise BadInput(f"Cannot read {script}: {error.strerror}. {remedy}") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        remedy = f"Give the command that runs it, as in: labq init -- bash {shlex.quote(script)}"
        raise BadInput(f"{script} is not a Python script: {error}. {remedy}") from None


def _from_script(script: str) -> Draft:
    place = os.path.relpath(script or ".")
    return draft_script(_parse(script), os.path.abspath(script) if place.startswith("..") else place)


def _from_command(argv: list[str]) -> Draft:
    if len(argv) == 1 and " " in argv[0].strip() and not os.path.exists(argv[0]):  # all of it within quotes
        try:
            argv = split(argv[0]) or [""]
        except ValueError as error:
            raise BadInput(f"Cannot use the command: {error}") from None
    draft = draft_command(argv)
    if script := script_of(argv)[1]:
        with suppress(BadInput):  # a module may be installed, and a script be written for a later Python
            tree = _parse(script)
            framework = framework_of(ast.unparse(tree))
            if framework is not Framework.HUGGING_FACE or "--do_eval" in argv:
                draft.metrics = likely_metrics(tree, framework)
    return draft


@click.command()
def schema() -> None:
    """Print a JSON Schema of configs, for editors.

    \b
      labq schema > labq.schema.json
    and, as a config's first line:
      # yaml-language-server: $schema=labq.schema.json
    """
    print(json.dumps(config_schema(), indent=1))
