"""`labq debug`: an ordinary attempt, in a scratch workspace, whose one process gets the terminal and no runner."""

from __future__ import annotations

import os
import secrets
import shlex
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from labq.errors import BadInput, MachineFault
from labq.files import remove
from labq.model.commands import render_argv
from labq.model.session import Session
from workers.attempt import Attempt
from workers.endings import Ending, Exit
from workers.groups import Participant
from workers.launch import Launch
from workers.program import argv_of, set_up
from workers.terminal import foreground
from workers.terminal.cards import booked
from workers.terminal.foreground import say
from workers.workspaces import ScratchWorkspace, workspace_for


def debug(session: Session) -> int:
    spec = session.spec
    assert spec and spec.origin.scratch
    folder = Path(spec.origin.scratch.folder)
    try:
        if refusal := workspace_for(spec.origin).refusal(socket.gethostname()):
            raise BadInput(f"{refusal}.")
        with booked(session, spec.work.stage.resources) as (booking, locks):
            (ended,) = _InTerminal(session, locks).lead(booking, None)
        if ended.code is None:
            raise MachineFault(f"{ended.error}. The scratch folder was {folder}; TMPDIR chooses its place.")
        return ended.code
    finally:
        if session.keeps_scratch:
            say(f"Its files are kept in {folder}")
        else:
            with suppress(OSError):
                remove(folder)


class _InTerminal(Attempt):
    def __init__(self, session: Session, locks: Sequence[int]) -> None:
        assert session.spec
        super().__init__(session.spec, "terminal", lease_s=0)
        self._session, self._locks = session, locks

    def _execute(self, launches: Sequence[Launch], group: Participant | None) -> list[Exit]:
        (launch,), session, work = launches, self._session, self.spec.work
        assert isinstance(self._workspace, ScratchWorkspace)
        for path in self._workspace.unprotected:
            say(f"{path} is too large to copy, so it is not protected: the job must only read it.")
        if launch.is_group:
            say("The group runs as one rank, with WORLD_SIZE=1.")
        say(f"{{out}} is {launch.out}" + ("" if session.keeps_scratch else ", and goes at the end without --keep."))
        say(f"The job's command: {shlex.join(argv_of(launch))}")
        if session.command:
            stage = replace(work.stage, command=session.command, checkpoint=None)
            launch = replace(launch, argv=render_argv(replace(work, stage=stage), self._paths.places), function=None)
        try:
            argv, env = set_up(launch, secrets.token_hex(8))
        except ValueError as error:
            raise BadInput(error) from None
        if os.isatty(0):
            env = {"HYDRA_FULL_ERROR": "1", **env, "LABQ_DEBUG": "1"}  # or Hydra would catch the exception
            if env.get("PYTHONBREAKPOINT") == "0":
                del env["PYTHONBREAKPOINT"]
        else:
            say("There is no terminal, so there is no pdb, and breakpoint() is passed over.")
            env["PYTHONBREAKPOINT"] = "0"
        has_input = os.isatty(0) or bool(session.command)
        code = foreground.run(argv, env, str(launch.cwd), self._locks, session.time_s, has_input=has_input)
        return [Exit(Ending.EXITED, code)]
