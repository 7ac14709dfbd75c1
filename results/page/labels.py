"""Short labels for long names, which keep what tells one name from another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from os.path import commonprefix

from labq.model.text import shorten

_LONGEST = 4000


def told_apart(texts: Iterable[str], limit: int = 28) -> dict[str, str]:
    """A label for each text. One that is too long keeps its surroundings of each place where it parts from another.

    So different texts get different labels, even if that takes more than `limit` characters.
    """
    clean = {text: shorten(text, _LONGEST) for text in texts}
    if all(len(text) <= limit for text in clean.values()):
        return clean
    ordered = sorted(set(clean.values()))
    forks = zip(ordered, _forks(ordered), reversed(_forks(ordered[::-1])), strict=True)
    labels = {text: _around(text, {*before, *after}, limit) for text, before, after in forks}
    return {text: labels[own] for text, own in clean.items()}


def _forks(ordered: Sequence[str]) -> list[list[int]]:
    """For each text, the places where it first differs from any of those before it."""
    forks: list[list[int]] = [[]]
    for pair in pairwise(ordered):
        shared = len(commonprefix(pair))  # noqa: RUF071
        forks.append([*(place for place in forks[-1] if place < shared), shared])
    return forks


def _around(text: str, forks: set[int], limit: int) -> str:
    if len(text) <= limit:
        return text
    if not forks:
        return shorten(text, limit)
    room = max(3, limit // len(forks) - 1)
    kept = {index for fork in forks for index in range(fork - room // 4, fork + room - room // 4)}
    stretches = groupby(range(len(text)), kept.__contains__)
    return "".join("".join(text[index] for index in stretch) if is_kept else "…" for is_kept, stretch in stretches)
