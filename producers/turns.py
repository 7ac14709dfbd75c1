"""In words: whose turn at a host's cards a job waits for."""

from __future__ import annotations

from collections.abc import Sequence

from broker.hosts import HeldCard, Host, Person, suitable_cards
from labq.model.spec import Resources
from labq.model.text import counted, spell_seconds

_NAMED = 6  # people of one host in a reason for waiting


def why_in_line(request: Resources, hosts: Sequence[Host]) -> str | None:
    """If others have cards that a settled request could use on these hosts, or are next for them."""
    shared = {
        host.name: host.turns.people
        for host in hosts
        if request.gpus and host.turns and any(card.withheld for card in suitable_cards(host, request))
    }
    places = [f"on {name} ({'; '.join(map(_spell, people[:_NAMED])) or 'unnamed'})" for name, people in shared.items()]
    more = f", and on {counted(len(places) - 2, 'more host')}" if places[2:] else ""
    return f"for its turn at the GPUs {', '.join(places[:2])}{more}" if places else None


def _spell(person: Person) -> str:
    doing = f"has GPU {spell_cards(person.holds)}" if person.holds else "waits" if person.waits else "has none"
    return f"{person.name} {doing}, recent use {spell_seconds(person.use_s)}"


def spell_cards(cards: Sequence[HeldCard]) -> str:
    return ",".join(card.uuid[:12] if card.index is None else str(card.index) for card in cards)
