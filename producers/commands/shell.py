"""`labq shell`: a card of this host for a shell, a notebook or a command."""

from __future__ import annotations

import os
from collections.abc import Sequence

import click

from labq.errors import BadInput
from labq.model.session import Session
from producers.config import fields
from producers.terminal.handover import hand_over


def _duration(ctx: click.Context, _: click.Parameter, text: str | None) -> float | None:
    try:
        seconds = None if text is None else fields.duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if seconds == 0:
        raise click.BadParameter("give a time above 0, such as 2h, or leave it out for no limit.")
    return seconds


time_option = click.option("--time", "time_s", callback=_duration, metavar="2h", help="Stop it after this long.")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--gpus", type=click.IntRange(min=0), metavar="N", help="How many cards. Default: one, if any.")
@time_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def shell(gpus: int | None, time_s: float | None, command: Sequence[str]) -> None:
    """Take this host's next free card, for a shell or a command.

    It goes ahead of queued jobs. The card is given back at the end, and
    whatever was started in it is stopped.

    \b
      labq shell
      labq shell --gpus 2 --time 2h -- jupyter lab
    """
    if not command and not os.isatty(0):
        raise BadInput("A shell needs a terminal. Give a command, as in `labq shell -- python train.py`.")
    what = f"labq shell: {os.path.basename(command[0])}" if command else "labq shell"  # arguments may be private
    hand_over(Session(what, list(command) or [os.environ.get("SHELL") or "/bin/sh"], os.getcwd(), gpus, time_s))
