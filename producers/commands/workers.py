"""`labq workers`: what runs on each card, and for whom."""

from __future__ import annotations

import json
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

import click

from broker import cluster, settings
from broker.hosts import Booking, Card, Host, Turns
from broker.ledger import Ledger
from broker.meeting.survey import look_at
from labq.model.codec import Json, from_plain
from labq.model.text import counted
from producers.terminal.people import shares_lines, turns_lines
from producers.terminal.text import columns, say, screen_width, wrapped

HEADER = ["gpu", "model", "GiB", "use", "owner", "run", "job"]


@click.command()
@click.option("--people", is_flag=True, help="Only who has the cards, who waits, and their recent use.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def workers(people: bool, as_json: bool) -> None:
    """List the workers, and each card's memory, use, job and owner.

    Also says why a worker leaves a run's jobs to others, and who takes turns at the cards.

    \b
      labq workers
      labq workers --people --json
    """
    ledger = cluster.connect_if_used()
    found = survey(ledger) if ledger else []
    meetings = _meetings(found)
    if socket.gethostname() not in meetings and (here := look_at(settings.locks())).people:
        meetings[socket.gethostname()] = here
    if as_json:
        shown = [{"name": name, **asdict(each)} for name, each in meetings.items()] if people else found
        print(json.dumps(shown, indent=1))
        return
    listed = [*lines([] if people else found, screen_width(), meetings)]
    listed += shares_lines(ledger.people() if ledger else [], screen_width())
    if listed:
        print(*listed, sep="\n", flush=True)
    if people and not listed:
        say("Nobody has used the cards lately.")
    if people or found:
        return
    if cluster.is_local():
        say("No worker is running. The local cluster starts one with the first job.")
    else:
        say(f"No worker is attached to {cluster.name()}. Start one with `celery -A workers worker -Q gpu`.")


def survey(ledger: Ledger) -> list[Json]:
    refusals = {run.label: ledger.refusals(run.id) for run in ledger.open_entries()}
    return [
        {
            **{key: getattr(host, key) for key in ("id", "name", "pid", "queues", "cores", "slots", "on_demand")},
            "memory": host.memory,
            "ssh_name": host.ssh_name,
            "state": _state(host),
            "set_aside": ledger.why_set_aside(host.id, settings.user()),
            "cards": [_card(card, host) for card in host.cards],
            "turns": host.turns and asdict(host.turns),
            "cpu_jobs": [_job(booking) for booking in host.bookings if not booking.cards],
            "left_out": {label: reasons[host.id] for label, reasons in refusals.items() if host.id in reasons},
        }
        for host in ledger.hosts()
    ]


def _state(host: Host) -> str:
    if host.stopping:
        return "stopping"
    return "making room" if host.is_making_room else "busy" if host.bookings else "idle"


def _card(card: Card, host: Host) -> Json:
    return {**asdict(card), "jobs": [_job(booking) for booking in host.bookings if card.uuid in booking.cards]}


def _job(booking: Booking) -> Json:
    return {"owner": booking.owner, "run": booking.run, "job": booking.job}


def _meetings(found: Sequence[Json]) -> dict[str, Turns]:
    return {worker["name"]: from_plain(Turns, worker["turns"]) for worker in found if worker.get("turns")}


def lines(found: Sequence[Json], width: int | None, meetings: Mapping[str, Turns] | None = None) -> Iterator[str]:
    """`meetings` are by host, and by default those that the workers report."""
    for worker in found:
        offer = counted(len(worker["cards"]), "GPU") if worker["cards"] else counted(worker["slots"], "CPU slot")
        about = f"{worker['state']}, {offer}, queue {','.join(worker['queues'])}"
        yield from wrapped(f"{worker['name']}:{worker['pid']}  {about}", width, rest="    ")
        rows = [row for card in worker["cards"] for row in _rows(card)]
        rows += [["cpu", "", "", "", job["owner"], job["run"], job["job"]] for job in worker["cpu_jobs"]]
        if rows:
            shown = [at for at, title in enumerate(HEADER) if title == "job" or any(row[at] for row in rows)]
            header, *rows = ([row[at] for at in shown] for row in (HEADER, *rows))
            yield from (f"  {line}" for line in columns(header, rows, width and width - 2))
        aside = worker.get("set_aside")
        left_out = [f"left out of {run}: {why}" for run, why in worker["left_out"].items() if why != aside]
        for line in filter(None, [aside, *left_out]):
            yield from wrapped(line, width, "  ", "    ")
    own = _meetings(found)
    for name, meeting in (own if meetings is None else meetings).items():
        is_shared = len(meeting.people) > 1 or any(card.get("withheld") for worker in found for card in worker["cards"])
        if meeting.people and (is_shared or name not in own):
            yield from turns_lines(name, meeting.people, width)
        if meeting.trouble:
            yield from wrapped(f"Turns in {meeting.place} on {name} may be unfair: {meeting.trouble}.", width)


def _rows(card: Json) -> Iterator[list[str]]:
    used, utilisation = card["used"], card["utilisation"]
    memory = f"{'?' if used is None else f'{used / 2**30:.1f}'}/{card['memory'] / 2**30:.0f}"
    model = card["name"].removeprefix("NVIDIA ").removeprefix("GeForce ")
    facts = [str(card["index"]), model, memory, "?" if utilisation is None else f"{utilisation}%"]
    for job in card["jobs"]:
        yield [*facts, job["owner"], job["run"], job["job"]]
        facts = [facts[0], "", "", ""]
    if (why := card["unusable"] or card.get("withheld")) or not card["jobs"]:
        yield [*facts, "", "", f"({why or 'free'})"]
