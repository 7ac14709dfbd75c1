"""`python -m workers.terminal FD` runs the `Session` that it reads from that descriptor. Private."""

from __future__ import annotations

import os
import sys

from labq.errors import ExitCode, LabqError
from labq.model import codec
from labq.model.attempt import Secrets
from labq.model.encoding import restart_in_utf8
from labq.model.session import Session
from labq.model.spec import Resources
from workers.environment import card_variables, egl_device
from workers.terminal import foreground
from workers.terminal.cards import booked
from workers.terminal.job import debug


def _shell(session: Session) -> int:
    with booked(session, Resources()) as (booking, locks):
        env = dict(os.environ)
        if booking.cards or session.gpus == 0:
            env |= egl_device(Secrets(base_env=env), booking, 0) | card_variables(booking, env, None)
        return foreground.run(session.command, env, session.cwd, locks, session.time_s)


def _hold(session: Session) -> int:
    try:
        return debug(session) if session.spec else _shell(session)
    except (LabqError, OSError) as error:
        foreground.say(f"labq: {error}")
        return error.exit_code if isinstance(error, LabqError) else ExitCode.FAILED


def main() -> None:
    restart_in_utf8()
    with open(int(sys.argv[1]), encoding="ascii") as file:
        session = codec.loads(Session, file.read())
    os.chdir(session.cwd)
    foreground.stand_in_for(lambda: _hold(session))


if __name__ == "__main__":
    main()
