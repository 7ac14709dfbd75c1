"""`labq fetch`: bring home what `leave` has kept on hosts."""

from __future__ import annotations

import sys

import click

from broker.remote import waking
from broker.remote.files import fetching
from broker.remote.ssh import LoginRefused
from labq.errors import ExitCode, MachineFault
from labq.files import locked
from labq.model.left import read_left
from labq.model.paths import JobDir
from labq.model.text import counted, spell_bytes
from producers import locate
from producers.commands.completion import job_argument, run_argument
from producers.paths import short_path
from producers.terminal.text import say


@click.command()
@run_argument()
@job_argument
def fetch(run: str, job: str | None) -> ExitCode:
    """Bring home the outputs that `leave` has kept on hosts.

    They are removed there once they are whole here.

    \b
      labq fetch 3
      labq fetch 3 lr-1e-2_seed-1
    """
    found = locate.find_run(run)
    name = locate.find_job(found, job).name if job else None
    folders = (
        [found.job(name).path, found.earlier(name).path] if name else [*found.jobs.glob("*"), *found.replaced.glob("*")]
    )
    with locked(found.private / "fetch.lock"):
        waiting = {each: left for each in map(JobDir, sorted(folders)) if (left := read_left(each))}
        if not waiting:
            say(f"{job or short_path(found.path)} has nothing on any host.")
            return ExitCode.OK
        away, fetched = set(), []
        for host in sorted({left.host for left in waiting.values()}):
            try:
                waking.log_in(host, say)
            except MachineFault as error:
                remedy = f" To log in, {waking.login_remedy(host)}." if isinstance(error, LoginRefused) else ""
                say(f"Cannot reach {host}: {error}.{remedy}")
                away.add(host)
        total = sum(left.size for left in waiting.values())
        with click.progressbar(length=total, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
            for folder, left in waiting.items():
                try:
                    if left.host not in away:
                        fetching.fetch(folder, left, bar.update)
                        fetched.append(left)
                except (MachineFault, OSError) as error:
                    say(f"{folder.path.name}, from {left.host}: {error}.")
    files, size = sum(len(left.files) for left in fetched), sum(left.size for left in fetched)
    say(f"Fetched {counted(files, 'file')} of {counted(len(fetched), 'job')}, {spell_bytes(size)}.")
    if len(fetched) < len(waiting):
        say("The rest stays where it is. The same command goes on from here.")
        return ExitCode.FAILED
    return ExitCode.OK
