"""The verbs that help to write a config."""

from __future__ import annotations

import ast
import json
import os
import shlex
import warnings
from pathlib import Path

import click

from labq.errors import BadInput
from producers.commands.json_schema import config_schema
from producers.config.starter import starter
from producers.terminal.text import say


@click.command()
@click.argument("script", type=click.Path())
@click.option("-o", "--output", default="sweep.yaml", type=click.Path(), help="Default: sweep.yaml; - prints it.")
def init(script: str, output: str) -> None:
    """Write a starter config for a Python script.

    The script is read, not run. Its argparse flags become parameters. Hydra,
    LightningCLI and HfArgumentParser get the arguments that they need.

    \b
      labq init train.py
      labq init train.py -o lr.yaml
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(Path(script).read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {script}: {error.strerror}. Name your training script.") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(f"{script} is not a Python script: {error}. Name one that is.") from None
    place = os.path.relpath(script)
    try:
        text, todo = starter(tree, os.path.abspath(script) if place.startswith("..") else place)
    except RecursionError:
        raise BadInput(f"{script} is nested too deeply to be read. Write its config by hand.") from None
    if output == "-":
        print(text, end="")
    else:
        try:
            with open(output, "x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise BadInput(f"Cannot create {output}: {error.strerror}. Name another file with -o.") from None
        todo = [f"Wrote {output}.", *todo, f"To see its jobs: labq grid {shlex.quote(output)} --dry-run"]
    for line in todo:
        say(line)


@click.command()
def schema() -> None:
    """Print a JSON Schema of configs, for editors.

    \b
      labq schema > labq.schema.json
    and, as a config's first line:
      # yaml-language-server: $schema=labq.schema.json
    """
    print(json.dumps(config_schema(), indent=1))
