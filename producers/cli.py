"""The `labq` command: its list of verbs, and how errors become one line and an exit code."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import click

import labq
from labq.errors import ExitCode, LabqError
from producers.terminal.text import say

# The verbs by task, each with its module in producers/commands/. That is imported only when the verb is used, so that
# `status` does not wait for the config reader.
TASKS = {
    "First day": {"init": "authoring", "grid": "submit", "watch": "watch", "logs": "logs", "report": "report"},
    "Run": {"run": "single", "train": "submit", "record": "record", "call": "single", "resume": "submit"},
    "Follow and steer": {
        "status": "status",
        "runs": "runs",
        "ui": "ui",
        "debug": "debug",
        "cancel": "control",
        "pause": "control",
        "limit": "control",
    },
    "Results": {
        "compare": "compare",
        "plot": "plot",
        "best": "best",
        "paper": "paper",
        "fetch": "fetch",
        "verify": "record",
        "clean": "clean",
    },
    "Machines": {
        "host": "host",
        "workers": "workers",
        "shell": "shell",
        "doctor": "doctor",
        "flower": "flower",
        "slurm": "slurm",
        "down": "control",
    },
    "Editor and shell": {"schema": "authoring", "completion": "completion"},
}
VERBS = {verb: module for verbs in TASKS.values() for verb, module in verbs.items()}
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 80}


def _command(verb: str) -> click.Command:
    with _quick_imports():
        command: click.Command = getattr(import_module(f"producers.commands.{VERBS[verb]}"), verb)
    return command


@contextmanager
def _quick_imports() -> Iterator[None]:
    """Imports are most of a short command's time. redis-py loads OpenTelemetry if it is installed, and we use none."""
    sys.modules.setdefault("opentelemetry", None)  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        if not sys.modules["opentelemetry"]:
            del sys.modules["opentelemetry"]


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in VERBS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, VERBS))
        for task, verbs in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(verb.ljust(width), _command(verb).get_short_help_str(200)) for verb in verbs])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """The verbs come first."""
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)


_EPILOG = """`labq VERB --help` has examples. Nothing needs starting: labq brings up a private cluster on this host,
unless LABQ_BROKER names a shared Redis."""


@click.group(cls=_Verbs, context_settings=_SETTINGS, epilog=_EPILOG)
@click.version_option(labq.__version__, message="labq %(version)s")
def root() -> None:
    """Run experiments on your GPU machines, and get the finished table.

    \b
      labq init -- python train.py --lr 1e-3   # drafts sweep.yaml
      labq grid sweep.yaml                     # runs it, and prints its table
    """


def main(verb: str | None = None) -> None:
    """Run `labq`, or one verb as if it were the program."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if verb:
            name = f"python -m producers.{verb}"
            code = _command(verb).main(prog_name=name, standalone_mode=False, **_SETTINGS)  # type: ignore[call-overload]
        else:
            code = root.main(prog_name="labq", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        code = ExitCode.INTERRUPTED
    except LabqError as error:
        say(f"labq: {error}")
        code = error.exit_code
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = ExitCode.FAILED
    except OSError as error:
        say(f"labq: {error}")
        code = ExitCode.FAILED
    sys.exit(int(code or 0))
