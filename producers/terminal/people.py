"""The people who share a host or a broker: their tables, and the question before acting on another's run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import click

from broker import settings
from broker.hosts import Person
from broker.records import Share
from labq.model.spec import Policy
from labq.model.text import counted, spell_seconds
from producers.paths import short_path
from producers.terminal.text import columns, say
from producers.turns import spell_cards
from results.rundir import RunDir

yes_option = click.option("--yes", is_flag=True, help="Do not ask if the run is another person's.")


def confirm_if_anothers(run: RunDir, action: str, *, yes: bool) -> None:
    """Run numbers are short, and colleagues may share an output root."""
    if yes or not settings.has_terminal() or (owner := run.read_info().user) == settings.user():
        return
    if not click.confirm(f"{short_path(run.path)} is {owner}'s run. {action}?", err=True):
        say("Nothing was changed.")
        raise click.Abort


def turns_rows(people: Sequence[Person]) -> list[list[str]]:
    """A header, and who meets at a host's cards: private clusters, terminals, and a shared broker's worker as one."""
    rows = [[each.name, spell_cards(each.holds), spell_seconds(each.use_s), _spell_jobs(each)] for each in people]
    return [["person", "has GPU", "recent use", "jobs"], *rows]


def turns_lines(host: str, people: Sequence[Person], width: int | None) -> Iterator[str]:
    header, *rows = turns_rows(people)
    return _table(f"Turns at the GPUs of {host}", header, rows, width)


def shares_lines(shares: Sequence[Share], width: int | None) -> Iterator[str]:
    """Those who submit to one broker, if there are several."""
    rows = [
        [
            each.name,
            f"{round(each.cards, 2):g}",
            f"{round(each.slots, 2):g}",
            _spell_use(each),
            f"{each.waiting:,}",
            ", ".join(
                f"{name} ({counted(count, 'run')})"
                for name, count in sorted(each.priorities.items())
                if name != Policy.priority
            ),
        ]
        for each in shares
    ]
    if len(rows) > 1:
        header = ["person", "GPUs", "slots", "recent use", "waiting", "priority"]
        yield from _table("Shares of the broker's workers", header, rows, width)


def _table(title: str, header: list[str], rows: list[list[str]], width: int | None) -> Iterator[str]:
    yield title
    yield from (f"  {line}" for line in columns(header, rows, width and width - 2))


def _spell_jobs(person: Person) -> str:
    waits = (f"{it.job} has waited {spell_seconds(it.waited_s)} for {counted(it.gpus, 'GPU')}" for it in person.waits)
    return ", ".join([*dict.fromkeys(card.job for card in person.holds), *waits])


def _spell_use(share: Share) -> str:
    uses = {"GPUs": share.card_use_s, "slots": share.slot_use_s}
    return ", ".join(f"{spell_seconds(use_s)} of {unit}" for unit, use_s in uses.items() if use_s) or "none"
