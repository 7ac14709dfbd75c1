"""Whose turn it is, decided with no folder, thread or clock."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from broker.meeting.notes import Want, decayed
from workers.turns.rule import GROUP_PATIENCE_S, Waiter, assign, is_overdue, must_make_way, to_drain

CARDS = list("0123")


def waiter(name, holds=0, use_s=0.0, count=1, cards=CARDS, since=0.0, **flags):
    return Waiter(ord(name[0]), name, Want(count, list(cards), since, **flags), holds, use_s)


def people(kept):
    return {card: each.person for card, each in kept.items()}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (waiter("bob", holds=1, use_s=9e5), waiter("ada", holds=2)),
        (waiter("bob", use_s=1, since=9), waiter("ada", use_s=2)),
        (waiter("bob", since=1), waiter("ada", since=2)),
        (waiter("bob", holds=1, count=3, is_gathering=True), waiter("ada")),
        (waiter("bob", holds=3, since=9, is_urgent=True), waiter("ada", count=2, is_gathering=True)),
    ],
    ids=["holds fewer", "used less", "waited longer", "gathers", "at a terminal"],
)
def test_a_free_card_goes_to(first, second):
    assert people(assign(["0"], [first, second])) == people(assign(["0"], [second, first])) == {"0": "bob"}


def test_the_first_in_line_leaves_another_the_only_card_that_she_can_use():
    assert people(assign(CARDS, [waiter("ada"), waiter("bob", holds=1, cards="0")])) == {"1": "ada", "0": "bob"}


@pytest.mark.parametrize(("holds", "use_s", "drained"), [(0, 0, 1), (2, 0, 1), (2, 9, 0), (3, 0, 0)])
def test_a_shared_card_is_drained_only_for_one_who_would_get_it(holds, use_s, drained):
    me, other = waiter("ada", holds=3, use_s=5), waiter("bob", holds, use_s)
    assert len(to_drain(CARDS[:3], me, [other], {})) == drained
    assert not to_drain(CARDS[:3], me, [other], {"3": other})


def test_of_two_groups_that_wait_for_each_other_only_the_younger_makes_way():
    def makes_way(since, other):
        return must_make_way(["0"], since, 100, 100, [Want(1, ["0"], 100, group_since=other)])

    assert makes_way(2, other=1) and not makes_way(1, other=2)
    assert not must_make_way(["0"], 2, 100, 1e6, [Want(1, ["1"], 100, group_since=1)])


@pytest.mark.parametrize(("age_s", "patience_s"), [(0, GROUP_PATIENCE_S), (5000, 5000)])
def test_a_group_makes_way_for_any_job_in_the_end_and_later_the_older_it_is(age_s, patience_s):
    rival = [Want(1, ["0"], 0)]
    assert not must_make_way(["0"], 1, 1 + age_s, age_s + patience_s, rival)
    assert must_make_way(["0"], 1, 1 + age_s, age_s + patience_s + 2, rival)


@dataclass
class Colleague:
    """She always has another job."""

    name: str
    count: int
    job_s: float
    use_s: float = 0.0
    spent_s: float = 0.0
    since: float = 0.0
    longest_wait_s: float = 0.0
    overtaken: int = 0
    is_gathering: bool = False


def simulate(seed, colleagues, days=8):
    """Returns the share of the cards' time that was idle."""
    dice, now, idle_s, running = random.Random(seed), 0.0, 0.0, {}  # by card: who has it, and until when

    def start_one():
        holds, line = Counter(person.name for person, _ in running.values()), {}
        for it in colleagues:
            cards = [card for card in CARDS if card not in running or running[card][0] is not it]
            if len(cards) >= it.count:
                me = waiter(it.name, holds[it.name], it.use_s, it.count, cards, it.since)
                others = [other.use_s for other in colleagues if other is not it]
                it.is_gathering |= it.count > 1 and is_overdue(me, it.overtaken, others)
                line[it.name] = waiter(
                    it.name, me.holds, it.use_s, it.count, cards, it.since, is_gathering=it.is_gathering
                )
        kept = people(assign([card for card in CARDS if card not in running], list(line.values())))
        for it in colleagues:
            if len(cards := [card for card in kept if kept[card] == it.name]) == it.count:
                running.update(dict.fromkeys(cards, (it, now + it.job_s * dice.uniform(0.5, 1.5))))
                for other in colleagues:
                    other.overtaken += it.count
                it.longest_wait_s = max(it.longest_wait_s, now - it.since)
                it.since, it.overtaken, it.is_gathering = now, 0, False
                return True
        for it in colleagues:
            it.is_gathering |= it.name in kept.values()
        return False

    while now < days * 86400:
        while start_one():
            pass
        step_s = min(until for _, until in running.values()) - now
        idle_s += step_s * (len(CARDS) - len(running))
        for it in colleagues:
            spent_s = step_s * sum(person is it for person, _ in running.values())
            it.use_s, it.spent_s = decayed(it.use_s, step_s) + spent_s, it.spent_s + spent_s
        now += step_s
        running = {card: held for card, held in running.items() if held[1] > now + 1e-6}
    for it in colleagues:
        it.longest_wait_s = max(it.longest_wait_s, now - it.since)
    return idle_s / now / len(CARDS)


def shares(colleagues):
    """1 is an equal one."""
    return [it.spent_s * len(colleagues) / sum(each.spent_s for each in colleagues) for it in colleagues]


@pytest.mark.parametrize("number", [2, 3, 5, 12])
def test_shares_are_equal_however_long_each_ones_jobs_are_and_no_card_is_idle(number):
    dice = random.Random(number)
    colleagues = [Colleague(chr(97 + index), 1, dice.choice([600, 1800, 3600])) for index in range(number)]
    assert simulate(number, colleagues, days=4) == 0
    assert shares(colleagues) == pytest.approx([1] * number, abs=0.1)


@pytest.mark.parametrize(("count", "job_s"), [(2, 900), (3, 900), (4, 900), (4, 7200)])
def test_a_job_for_several_cards_neither_starves_nor_starves_the_others(count, job_s):
    colleagues = [Colleague("ada", 1, 900), Colleague("bob", 1, 900), large := Colleague("cy", count, job_s)]
    assert simulate(count, colleagues, days=4) < 0.25
    assert large.longest_wait_s < 6 * job_s + 7200
    assert all(0.6 < share < 1.5 for share in shares(colleagues))
