"""Where workers run as another account: letting them into a run, and naming what they will still not reach."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from broker import cluster
from broker.hosts import Daemon
from broker.ledger import Ledger
from labq.errors import BadInput
from labq.files import is_groups, widened
from labq.model.accounts import Account
from labq.model.paths import resolved
from labq.model.text import first_few
from producers.paths import nearest_existing
from producers.source.entries import DATA, Copy, Folder, Link, is_within
from producers.source.snapshot import Snapshot
from producers.submission import Say, Submission

_MOST_NAMED = 8


def other_accounts(ledger: Ledger, submission: Submission) -> list[Account]:
    """Those that a run's workers run as, ours aside. While it has no worker, the standing consumers' stand in."""
    if cluster.is_local() or submission.slurm:
        return []
    hosts: Sequence[Daemon] = [host for host in ledger.hosts() if host.serves(submission.plan.policy.queue)]
    daemons = hosts or [each for each in ledger.consumers() if not each.on_demand]
    found = {each.account.uid: each.account for each in daemons if each.account}
    return [account for uid, account in sorted(found.items()) if uid != os.getuid()]


def open_output(output: Path, accounts: Sequence[Account]) -> list[str]:
    """Below a folder of the workers' group, make the output root one too, and let the group pass on the way there.

    That undoes only what the umask did: a folder that was closed on purpose stays so. Returns what was changed.
    """
    output, way = Path(os.path.realpath(output)), []
    for top in filter(os.path.exists, (output, *output.parents)):
        if is_groups(top) and top != output:
            break
        if not top.stat().st_mode & stat.S_ISGID:
            return []
        way.append(top)
    if not any(top.stat().st_gid in account.groups or not account.uid for account in accounts):
        return []
    changes: list[str] = []
    with suppress(OSError):  # what stays closed is named later
        for folder in reversed(way):
            if not (mode := stat.S_IMODE(folder.stat().st_mode)) & stat.S_IXGRP:
                if not _umask() & stat.S_IXGRP:
                    return changes
                folder.chmod(mode | stat.S_IXGRP)
                changes.append(f"The workers' group may now pass through {folder} (chmod g+x).")
        for folder in reversed((output, *output.parents)):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IXGRP)
        if (mode := stat.S_IMODE(output.stat().st_mode)) & 0o070 != 0o070:
            output.chmod(mode | 0o070)
    return changes


def admit_workers(submission: Submission, ledger: Ledger, say: Say) -> None:
    """Call before a run directory is made."""
    output, accounts = submission.output, other_accounts(ledger, submission)
    for change in open_output(output, accounts):
        say(change)
    for account in accounts:
        if not _may_work_in(account, output):
            say(
                f"Warning: workers run as {account.name}, who may not write in {output}. Set `output` to a place in "
                f"their group's folder. Or, before you submit, {account.to_work_in(output)}."
            )


def is_consumer_at_hand(ledger: Ledger, output: Path) -> bool:
    """Whether a run in `output` needs no consumer of its submitter's own. A colleague's would not take it."""
    if cluster.is_local():
        return bool(ledger.consumers())
    standing = [each.account for each in ledger.consumers() if not each.on_demand]
    return any(not account or _may_work_in(account, output) for account in standing)


def check_reach(submission: Submission, snapshot: Snapshot | None, accounts: Sequence[Account], say: Say) -> None:
    """Name what jobs may need and cannot read. Call within `sharing`, which decides the frozen files' modes."""
    plan = submission.plan
    python = Path(resolved(plan.python, plan.source))
    entries = snapshot.entries if snapshot else {} if plan.frozen else {plan.source: Link(plan.source, "")}
    for account in (each for each in accounts if each.uid):
        who = f"workers run as {account.name}, who may not"
        if private := list(_private(snapshot) if snapshot and is_groups(submission.output) else ()):
            text = (
                f"{who} read the frozen copy of {_some(private)}. List it under `snapshot.ignore` to keep it private, "
                f"or {account.to_read(Path(plan.source, place) for place in private[:_MOST_NAMED])} and submit again."
            )
            if plan.own_workdir:
                raise BadInput(f"With `workdir: own` a worker copies the whole source, but {text}")
            say(f"Warning: {text}")
        if account.is_kept_from(python, os.X_OK):
            say(f"Warning: {who} run {python}. Jobs wait until you set `python`, or {account.to_run(python)}.")
        closed = {
            place: link for place, link in entries.items() if isinstance(link, Link) and _is_closed(account, link)
        }
        secrets = {place: link for place, link in closed.items() if link.reason == "secret"}
        if rest := _by_top({place: link for place, link in closed.items() if place not in secrets}, plan.source):
            remedy = account.to_read(list(rest.values())[:_MOST_NAMED])
            say(f"Warning: {who} read {_some(list(rest))}. If jobs need that: {remedy}.")
        if secrets:
            say(f"Jobs run as {account.name}, who may not read {_some(list(secrets))}. Pass what they need in `env`.")


def _is_closed(account: Account, link: Link) -> bool:
    return os.path.isabs(link.target) and account.is_kept_from(Path(link.target))


def _by_top(links: dict[str, Link], source: str) -> dict[str, Path]:
    """The links' targets by place. A folder whose files are linked one by one stands for them."""
    found = {}
    for place, link in links.items():
        top, target = place.partition("/")[0], Path(link.target)
        if link.reason == DATA and target.is_relative_to(folder := Path(source, top)):
            place, target = top, folder
        found[place] = target
    return found


def _private(snapshot: Snapshot) -> Iterator[str]:
    """The topmost places that somebody closed, and whose frozen copies stay closed."""
    folders: list[str] = []
    for place, entry in snapshot.entries.items():
        if isinstance(entry, Copy | Folder) and not is_within(place, folders):
            with suppress(FileNotFoundError):
                mode = entry.mode if isinstance(entry, Folder) else os.stat(entry.original).st_mode
                if not widened(mode) & stat.S_IRGRP:
                    folders += [place] if isinstance(entry, Folder) else []
                    yield place


def _may_work_in(account: Account, output: Path) -> bool:
    return not account.is_kept_from(nearest_existing(output), os.W_OK)


def _some(places: list[str]) -> str:
    return first_few(places, _MOST_NAMED)


def _umask() -> int:
    os.umask(umask := os.umask(0o077))
    return umask
