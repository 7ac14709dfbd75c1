"""The verbs that run jobs with no config file."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from broker import cluster, ondemand
from broker.remote import registry
from labq.errors import BadInput, ExitCode, JobFailed
from labq.model.spec import LOCAL
from labq.model.values import Value
from producers.commands.submit import Request, submit_new, submit_options
from producers.config import load, parse_value
from producers.config.fields import unexpand
from producers.config.shell_lines import MAX_FILE_BYTES, read_commands
from producers.planning.project import run_name
from producers.planning.single import plan_command, plan_commands, plan_function
from producers.submitting.start import start
from producers.terminal.progress import Watcher
from producers.terminal.text import say

_gpus = click.option("--gpus", type=click.IntRange(min=0), metavar="N", help="Cards for a job. Default: one, if any.")


@click.command(context_settings={"allow_interspersed_args": False})
@_gpus
@click.option("--name", help="The run's name. Default: the script's, or the file's.")
@click.option("--file", type=click.Path(readable=False), help="Run each line as a shell command; - is stdin.")
@submit_options
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(command: Sequence[str], gpus: int | None, name: str | None, file: str | None, **given: Any) -> ExitCode:
    """Run one command and show its output, or each line of a file.

    \b
      labq run -- python train.py --epochs 3 --out {out}
      labq run --gpus 2 --set timeout=1h --detach -- python train.py
      labq run --file cmds.txt
    """
    if bool(command) == (file is not None):
        raise click.UsageError("Give either a command after --, or --file with a file of commands.")
    if file is not None:
        asked = Request(**given)
        name = name or run_name(Path("stdin" if file == "-" else file).stem)
        submission = plan_commands(_commands_in(file), name=name, settings=_settings(gpus), overrides=asked.overrides)
        return submit_new(submission, asked)
    given["fail_fast"] = False  # there is no other job to cancel
    asked = Request(**given)
    submission = plan_command(command, name=name, settings=_settings(gpus), overrides=asked.overrides)
    return submit_new(submission, asked, echo=sys.stdout)


@click.command()
@_gpus
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Set a config key, such as queue.")
@click.argument("function")
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
def call(function: str, arguments: Sequence[str], gpus: int | None, overrides: Sequence[str]) -> ExitCode:
    """Print what a function returns on a worker. Leaves no run directory.

    \b
      labq call torch.cuda.get_device_name
      labq call model.count_parameters width=128
    """
    # Workers on other hosts see the project, and not this host's temporary files.
    place = ondemand.private_home() if cluster.is_local() else Path.cwd()
    with tempfile.TemporaryDirectory(prefix=".labq-call-", dir=place, ignore_cleanup_errors=True) as output:
        Path(output).chmod(place.stat().st_mode)
        settings = {**_settings(gpus), "snapshot": False, "output": unexpand(output), "priority": "high"}
        if registry.in_use():  # only here can it work in the project itself, and keep what it writes
            settings["hosts"] = [LOCAL]
            settings["snapshot"] = bool(load({}, overrides).find(["hosts"]))
        view = start(plan_function(function, _keywords(arguments), settings=settings, overrides=overrides), say)
        code = Watcher(view, echo=sys.stderr).wait()
        outcome = view.outcome(view.jobs[0])
        if code is ExitCode.FAILED:
            raise JobFailed(f"{function} did not return: {outcome.cause}")
        returned = view.run.job(view.jobs[0].name).attempt(outcome.attempts).returned
        if code is ExitCode.OK and returned.exists():  # it may have called sys.exit(0)
            said = json.loads(returned.read_bytes())
            print(said["value"] if isinstance(said["value"], str) else said["repr"])
        return code


def _commands_in(file: str) -> dict[int, str]:
    if file == "-" and sys.stdin.isatty():
        say("Type one command to a line, and then Ctrl-D.")
    try:
        with click.open_file(file, "rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}. Name a file with one command to a line.") from None
    return read_commands(raw, "stdin" if file == "-" else file)


def _settings(gpus: int | None) -> dict[str, Any]:
    return {} if gpus is None else {"resources": {"gpus": gpus}}


def _keywords(arguments: Sequence[str]) -> dict[str, Value]:
    keywords = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key or key in keywords:
            raise BadInput(f"Cannot use the argument {argument!r}. Write each one once, as key=value.")
        keywords[key] = parse_value(text)
    return keywords
