"""`labq host`: the machines that runs from here also go to, by SSH."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from broker import cluster, ondemand, settings
from broker.hosts import Host
from broker.remote import membership, registry, waking
from broker.remote.control import Control
from broker.remote.membership import Options, for_each
from broker.remote.registry import Entry
from broker.remote.ssh import Connection, LoginRefused, Unreachable, check_name
from labq.errors import BadInput, ExitCode, LabqError
from labq.model.codec import Json
from labq.model.text import counted
from producers.commands.host_checks import disk_faults, spell_offer
from producers.config.document import suggest
from producers.terminal.text import print_columns, say


@click.group()
def host() -> None:
    """Add, list and remove machines that you reach by SSH.

    \b
      labq host add gpu1 ada@gpu2
      labq host list
      labq host remove gpu1
    """


@host.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--python", metavar="PATH", help="Run jobs with this Python there, not in a copy of your environment.")
@click.option("--dir", "folder", metavar="PATH", help=f"labq's folder there.  [default: ~/{membership.DEFAULT_DIR}]")
@click.option("--gpu-ids", metavar="0,1", help="Use only these of its cards.")
@click.option("--map", "maps", multiple=True, metavar="HERE=THERE", help="Data that it has already, and where.")
def add(names: Sequence[str], python: str | None, folder: str | None, gpu_ids: str | None, maps: Sequence[str]) -> int:
    """Put labq on machines, so that your runs also use them.

    A name is whatever ssh takes. For a host that is known, this logs in again
    and changes the options that you give. '' puts back an option's default.

    \b
      labq host add gpu1 ada@gpu2
      labq host add gpu3 --dir /scratch/ada --map /data=/mnt/data
    """
    for name in names:
        check_name(name)
    cards = None if gpu_ids is None else [word for word in map(str.strip, gpu_ids.split(",")) if word]
    options, known = Options(folder, python, cards, _read_maps(maps) if maps else None), registry.load().hosts
    if why := registry.why_unused():
        say(f"Runs from this shell do not use hosts, since {why}.")
    opened = dict(for_each(dict.fromkeys(names), lambda name: Connection(name).open()))
    asking = [name for name, result in opened.items() if isinstance(result, LoginRefused) and settings.has_terminal()]
    for name in asking:  # one prompt at a time
        try:
            say(f"Logging in to {name}.")
            opened[name] = Connection(name).open(may_ask=True)
        except Unreachable as error:
            opened[name] = error

    def add_one(name: str) -> None:
        if isinstance(fault := opened[name], LabqError):
            remedy = waking.login_remedy(name) if isinstance(fault, LoginRefused) and name not in asking else None
            raise Unreachable(f"{fault}. " + (f"To log in, {remedy}" if remedy else f"See that `ssh {name}` works"))
        asks = name in asking or (not opened[name] and name in known and known[name].asks)
        entry, disk = membership.add(name, options, lambda text: say(f"{name}: {text}"), asks=asks)
        for text, remedy in disk_faults(entry.host, disk):
            say(f"{name}: {text} {remedy}")
        print(f"{name}: {'updated' if name in known else 'added'}, with {spell_offer(entry.offer)}.", flush=True)

    code = ExitCode.OK
    for name, failure in for_each(opened, add_one):
        if failure:
            say(f"labq: cannot add {name}: {str(failure).rstrip('.')}.")
            code = failure.exit_code
            if name not in known:
                Connection(name).close()
    return code


def _read_maps(pairs: Sequence[str]) -> dict[str, str]:
    maps = {}
    for pair in filter(None, pairs):
        here, _, there = pair.partition("=")
        if not here or not there:
            raise BadInput(f"--map {pair} does not name two paths. Write it as --map /data=/mnt/data.")
        maps[os.path.abspath(Path(here).expanduser())] = there
    return maps


@host.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_hosts(as_json: bool) -> None:
    """List the hosts, their cards, and why one is down or idle.

    Connects to none. `labq doctor` does.
    """
    entries, why = registry.load().hosts, registry.why_unused()
    ledger = cluster.connect_if_used() if entries and not why else None
    workers = {each.ssh_name: each for each in ledger.hosts()} if ledger else {}
    refusals = [ledger.refusals(run) for run in ledger.open_runs()] if ledger else []
    rows = [_describe(entry, workers.get(name), refusals) for name, entry in entries.items()]
    if as_json:
        print(json.dumps(rows, indent=1))
    elif rows:
        cells = [[row["name"], row["state"], spell_offer(entries[row["name"]].offer), row["why"] or ""] for row in rows]
        print_columns(["host", "state", "offers", "note"], cells)
    else:
        say("No hosts. Add one with `labq host add NAME`.")
    if rows and why:
        say(f"Runs from this shell do not use them, since {why}.")


def _describe(entry: Entry, worker: Host | None, refusals: Sequence[dict[str, str]]) -> Json:
    why = None
    if entry.trouble:
        state, why = "down", f"{waking.spell_trouble(entry)}; {waking.spell_age(entry)}"
    elif worker and worker.bookings:
        state, why = "busy", counted(len(worker.bookings), "job")
    elif worker:
        unusable = (f"GPU {card.index} {card.unusable}" for card in worker.cards if card.unusable)
        reasons = [*(each[worker.id] for each in refusals if worker.id in each), *unusable]
        state, why = "idle", "; ".join(dict.fromkeys(reasons)) or "no job waits for it"
    elif entry.asks and not Connection(entry.host.name).is_open():
        state, why = "down", f"it wants a login; {waking.login_remedy(entry.host.name)}"
    elif ondemand.link().pid() and waking.is_called(entry.host.name):
        state = "connecting"
    else:
        state, why = "idle", "its worker starts with a run"
    cards = [{key: getattr(card, key) for key in ("index", "uuid", "name", "memory")} for card in entry.offer.cards]
    offer = {key: getattr(entry.offer, key) for key in ("cores", "slots", "memory")}
    return {**asdict(entry.host), "state": state, "why": why, "cards": cards, **offer}


@host.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--yes", is_flag=True, help="Delete outputs that were left there, without asking.")
@click.option("--forget", is_flag=True, help="Do not connect: for a host that is gone.")
def remove(names: Sequence[str], yes: bool, forget: bool) -> int:
    """Stop using hosts, and delete what labq put there.

    Their running jobs go back to the queue, and lose no retry.

    \b
      labq host remove gpu1
      labq host remove gpu2 --forget
    """
    known = registry.load()
    for name in names:
        if name not in known.hosts:
            raise BadInput(f"There is no host {name!r}. {suggest(name, known.hosts) if known.hosts else ''}".strip())

    def may_erase(control: Control) -> None:
        if not yes and (left := control.left_outputs()):
            text = f"it holds {counted(len(left), 'output')} that `leave` kept there, such as {left[0]}"
            if not (settings.has_terminal() and click.confirm(f"{name}: {text}. Delete for good?", err=True)):
                raise BadInput(f"{text}. Bring them home with `labq fetch RUN`, or delete them with --yes")

    code = ExitCode.OK
    for name in dict.fromkeys(names):
        try:
            if forget:
                membership.forget(name)
                folder = Control(known.hub, known.hosts[name].host).posting.paths.path
                say(f"Forgot {name}. Its worker leaves by itself, and {folder} there is yours to delete.")
            else:
                waking.log_in(name, say)
                membership.remove(name, may_erase)
                say(f"Removed {name}.")
        except LabqError as error:
            remedy = "" if isinstance(error, BadInput) else f" To drop it here alone: labq host remove {name} --forget"
            say(f"labq: cannot remove {name}: {str(error).rstrip('.')}.{remedy}")
            code = error.exit_code
    return code
