"""Parties that meet in a real folder, among whatever else is there."""

import fcntl
import json
import multiprocessing
import os
import secrets
import signal
import stat
import struct
import time
from contextlib import ExitStack, closing

import pytest

from broker import settings
from broker.meeting import notes
from broker.meeting.locks import Folder
from broker.meeting.notes import VERSION, Want
from broker.meeting.survey import look_at
from producers.commands.workers import lines
from tests.waiting import wait_until
from workers.turns import seat as module
from workers.turns.seat import Seat

CARDS = ["GPU-a", "GPU-b"]
A, B = CARDS
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\neve"


@pytest.fixture
def place():
    with closing(Folder(settings.locks())) as folder:
        yield folder


@pytest.fixture
def sit(monkeypatch):
    with ExitStack() as stack:

        def sit(name):
            monkeypatch.setenv("LABQ_USER", name)
            (seat := Seat()).look(CARDS)
            stack.callback(seat.leave)
            return seat

        yield sit


@pytest.fixture
def fork():
    children = []

    def fork(target, *arguments):
        children.append(child := multiprocessing.get_context("fork").Process(target=target, args=arguments))
        child.start()
        return child

    yield fork
    for child in children:
        child.kill()
        child.join()


def reasons(seat):
    return {card: why.text for card, why in seat.look(CARDS).items()}


def want(count=1, **flags):
    return Want(count, CARDS, time.time(), "next", **flags)


def note_path(place, token):
    return place.path / f"labq-turns.{token:08x}.{secrets.token_hex(4)}"


def note(**fields):
    asked = {"count": 2, "cards": CARDS, "since": 0, "is_urgent": True}
    return json.dumps({"version": VERSION, "written": time.time(), "name": "eve", "want": asked} | fields)


def test_a_card_that_comes_free_is_kept_for_whoever_holds_fewer(sit):
    ada, bob = sit("ada"), sit("bob")
    claims = [ada.take([card], "run/job") for card in CARDS]
    assert reasons(bob)[A].startswith("is booked by ada") and reasons(bob)[A].endswith("for run/job")
    assert not bob.take([A], "")
    ada.wait_for(want())
    bob.wait_for(want())
    ada.give_back(claims[0])
    assert reasons(ada)[A].startswith("is kept for bob") and A not in reasons(bob)
    assert bob.take([A], "")


def test_a_failed_try_for_several_cards_keeps_none(sit):
    assert sit("ada").take([B], "") and not sit("bob").take(CARDS, "")
    assert list(reasons(sit("cy"))) == [B]


def test_a_job_for_several_cards_gathers_them_after_a_round_of_others(sit):
    ada, bob = sit("ada"), sit("bob")
    claims = [ada.take([card], "") for card in CARDS]
    bob.wait_for(want(2))
    ada.wait_for(want())
    for card, claim in zip(CARDS, claims, strict=True):
        bob.look(CARDS)
        ada.give_back(claim)
        claims[CARDS.index(card)] = ada.take([card], "", keep_waiting=True)
    bob.look(CARDS)
    for claim in claims:
        ada.give_back(claim)
    assert [why.split()[:4] for why in reasons(ada).values()] == [["is", "kept", "for", "bob"]] * 2


def test_use_outlasts_a_worker_and_leaves_one_file_for_a_person(sit, place):
    note_path(place, 7).write_text(note(name="ada", use_s=1000, written=time.time() - notes.HALF_LIFE_S))
    for _ in range(3):
        (seat := sit("ada")).leave()
        seat.look(CARDS)
    (ada,) = look_at(place.path).people
    assert ada.use_s == pytest.approx(500, abs=2) and not ada.waits
    assert len(os.listdir(place.path)) == 1


def race(inside, tally):
    seat, won = Seat(), 0
    seat.look(CARDS)
    while won < 100:
        if claim := seat.take([A], ""):
            inside.mkdir()  # fails if another has the card
            time.sleep(0.0002)
            inside.rmdir()
            seat.give_back(claim)
            won += 1
        time.sleep(secrets.randbelow(10) / 1e4)
    tally.touch()


def test_of_processes_that_race_for_a_card_never_two_have_it(fork, tmp_path):
    racers = [fork(race, tmp_path / "inside", tmp_path / f"done-{number}") for number in range(4)]
    wait_until(lambda: len(list(tmp_path.glob("done-*"))) == 4 or any(each.exitcode for each in racers), "the race")
    assert not any(each.exitcode for each in racers)


def hold_and_wait():
    (seat := Seat()).look(CARDS)
    seat.take([A], "")
    seat.wait_for(Want(1, [B], time.time(), is_urgent=True))
    while True:
        seat.look(CARDS)
        time.sleep(0.02)


def test_a_stopped_party_keeps_its_card_but_not_its_turn_and_a_dead_one_neither(sit, fork, monkeypatch):
    monkeypatch.setattr(module, "_REWRITE_S", 0.02)
    monkeypatch.setattr(module, "_PATIENCE_S", 600)
    monkeypatch.setattr(notes, "FRESH_S", 0.3)
    other, ada = fork(hold_and_wait), sit("ada")
    wait_until(lambda: len(reasons(ada)) == 2, "both cards to be withheld")
    os.kill(other.pid, signal.SIGSTOP)
    wait_until(lambda: list(reasons(ada)) == [A], "its turn to lapse")
    os.kill(other.pid, signal.SIGCONT)
    wait_until(lambda: len(reasons(ada)) == 2, "it to be heard again")
    other.kill()
    other.join()
    assert reasons(ada) == {}


def test_one_that_does_not_take_its_turn_loses_it_for_a_while(sit, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_S", 0.1)
    ada, bob = sit("ada"), sit("bob")
    bob.wait_for(want(2))
    assert len(reasons(ada)) == 2
    wait_until(lambda: bob.look(CARDS) == reasons(ada) == {}, "the cards to be anybody's")
    monkeypatch.setattr(module, "_PARDON_S", 0.1)
    assert len(reasons(ada)) == 2


def test_one_that_stands_still_is_not_taken_for_one_that_dawdles(sit, monkeypatch):
    monkeypatch.setattr(module, "_REWRITE_S", 0.02)
    monkeypatch.setattr(module, "_PATIENCE_S", 0.1)
    monkeypatch.setattr(notes, "FRESH_S", 600)
    ada, bob = sit("ada"), sit("bob")
    bob.wait_for(want(2))
    assert len(reasons(ada)) == 2
    time.sleep(0.15)  # past her patience, and he has not written since
    assert len(reasons(ada)) == 2


def linked(path, link):
    (target := path.parent.with_name(f"{path.parent.name}-target")).write_text(note())
    link(target, path)


def huge(path):
    path.write_text(note(name="e" * 100_000))
    os.truncate(path, 1 << 36)


GARBAGE = {
    "link": lambda path: linked(path, os.symlink),
    "hard link": lambda path: linked(path, os.link),
    "loop": lambda path: path.symlink_to(path),
    "fifo": os.mkfifo,
    "socket": lambda path: os.mknod(path, stat.S_IFSOCK),
    "folder": os.mkdir,
    "huge": huge,
    "empty": lambda path: path.touch(),
    "unreadable": lambda path: path.touch(mode=0),
    "binary": lambda path: path.write_bytes(bytes(range(255, 0, -1))),
    "deep": lambda path: path.write_text('{"x":' + "[" * 60_000),
    "list": lambda path: path.write_text("[1]"),
    "surrogate": lambda path: path.write_text(note(name="\ud800")),
    "negative": lambda path: path.write_text(note(use_s=-1)),
    "infinite": lambda path: path.write_text(note(use_s=0).replace('"use_s": 0', '"use_s": 1e999')),
    "many cards": lambda path: path.write_text(note(want={"count": 2, "since": 0, "cards": CARDS * 2000})),
    "future": lambda path: path.write_text(note(written=1e12)),
    "stale": lambda path: path.write_text(note(written=0)),
    "false holds": lambda path: path.write_text(note(want=None, holds=dict.fromkeys(CARDS, "x"))),
}


@pytest.mark.parametrize("kind", GARBAGE)
def test_garbage_stops_nobody(sit, place, kind):
    presence = place.attend(7)  # so that a sound note by that name would be heeded
    GARBAGE[kind](note_path(place, 7))
    ada = sit("ada")
    assert reasons(ada) == {} and ada.take(CARDS, "")
    assert [person.name.split()[0] for person in look_at(place.path).people] == ["ada"]
    note_path(place, 7).write_text(note())
    ada.give_back(ada._claims[0])
    assert len(reasons(ada)) == 2
    os.close(presence)
    assert reasons(ada) == {}


def test_thousands_of_files_hide_no_waiter(sit, place):
    for token in range(1, 3000):
        note_path(place, token).write_text(note(name=f"eve{token}", use_s=token))
    ada, bob = sit("ada"), sit("bob")
    bob.wait_for(want())
    assert [why.split()[3] for why in reasons(ada).values()] == ["bob"]
    shown = look_at(place.path).people
    assert len(shown) < 50 and shown[0].name.startswith("bob")


def test_an_old_copy_of_a_note_does_not_speak_for_its_party(sit, place):
    ada, bob = sit("ada"), sit("bob")
    for _ in range(10):
        note_path(place, bob._token).write_text(note(written=time.time() - 2))
    bob.wait_for(want())
    assert [why.split()[3] for why in reasons(ada).values()] == ["bob"]


def test_a_party_whose_note_is_replaced_by_a_folder_writes_another(sit, place):
    bob = sit("bob")
    (path,) = place.path.iterdir()
    path.unlink()
    path.mkdir()
    bob.wait_for(want())
    assert len(reasons(sit("ada"))) == 1 and not bob.turns().trouble


def test_no_name_brings_a_terminals_codes_to_the_screen(sit, place):
    descriptors = [place.attend(7), place.claim([A, ESCAPES], 7)]
    asked = {"count": 1, "cards": [B], "since": 0, "what": ESCAPES}
    note_path(place, 7).write_text(note(name=ESCAPES, holds={A: ESCAPES, ESCAPES: ESCAPES}, want=asked))
    ada = sit("ada\udcff")
    ada.wait_for(Want(1, CARDS, time.time(), "run-\udcff"))
    shown = [*reasons(ada).values(), *lines([], None, {"host": look_at(place.path)})]
    assert sum("eve" in line for line in shown) == 2 and any("run-?" in line for line in shown)
    assert all(line.isprintable() for line in shown)
    for descriptor in descriptors:
        os.close(descriptor)


def test_a_later_versions_cards_and_use_count_and_its_want_does_not(sit, place):
    descriptors = [place.attend(7), place.claim([A], 7)]
    note_path(place, 7).write_text(note(version=VERSION + 1, want=["new"], holds={A: "job"}, use_s=60, more={}))
    ada = sit("ada")
    assert list(reasons(ada)) == [A] and "eve" in reasons(ada)[A]
    assert ada.turns().people[0].use_s == pytest.approx(60, abs=1)
    assert f"version {VERSION + 1}" in ada.turns().trouble
    for descriptor in descriptors:
        os.close(descriptor)


def test_the_offsets_of_the_locks_are_those_of_every_release(sit, place):
    """A colleague's labq looks for this very byte."""
    (ada := sit("ada")).take([A], "")
    question = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 1 << 60, 0, 0)
    _, _, offset, length, _ = struct.unpack("hhqqi4x", fcntl.fcntl(place.fd, fcntl.F_OFD_GETLK, question))
    assert (offset, length) == ((1 << 60) + (0x0AFDA20 << 32) + ada._token, 1)


@pytest.mark.parametrize("kind", ["flock", "whole"])
def test_a_foreign_lock_stops_nobody_and_hides_no_booking(sit, kind):
    settings.locks().mkdir()
    foreign = os.open(settings.locks(), os.O_RDONLY)
    if kind == "flock":
        fcntl.flock(foreign, fcntl.LOCK_EX)
    else:
        fcntl.fcntl(foreign, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    ada, bob = sit("ada"), sit("bob")
    assert ada.take([A], "") and not bob.take([A], "")
    ada.wait_for(want())
    assert [why.split()[1] for _, why in sorted(reasons(bob).items())] == ["booked", "kept"]
    os.close(foreign)


@pytest.mark.parametrize("how", ["removed", "replaced", "emptied"])
def test_a_card_stays_booked_when_a_cleaner_has_been(sit, place, monkeypatch, how):
    monkeypatch.setattr(module, "_SETTLE_S", 0.2)
    ada, bob = sit("ada"), sit("bob")
    claim = ada.take([A], "")
    for path in place.path.iterdir():
        path.unlink()
    if how != "emptied":
        place.path.rmdir()
    if how == "replaced":
        place.path.mkdir()
    assert A in reasons(bob)  # before the holder has noticed
    wait_until(lambda: ada.look(CARDS) == {} and "ada" in reasons(bob)[A], "the holder to be back")
    wait_until(lambda: list(reasons(bob)) == [A], "the other card")
    assert not bob.take([A], "")
    ada.give_back(claim)
    assert bob.take([A], "")


def test_without_a_meeting_place_jobs_run_and_the_worker_says_so_once(sit, caplog):
    settings.locks().touch()
    ada = sit("ada")
    assert reasons(ada) == {} and ada.take([A], "")
    assert ada.turns().trouble == "Not a directory"
    assert caplog.text.count("LABQ_LOCKS") == 1
    settings.locks().unlink()
    ada.look(CARDS)
    assert not sit("bob").take([A], "")


def test_under_any_umask_all_may_read_a_note_and_write_beside_it(sit):
    before = os.umask(0o077)
    try:
        sit("ada")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (settings.locks(), *settings.locks().iterdir())] == [
        0o1777,
        0o644,
    ]


def test_no_file_that_exists_is_opened_to_create_or_to_write(sit, place, monkeypatch):
    """Under fs.protected_regular and fs.protected_fifos, the kernel would refuse that for a colleague's."""
    opened, real = [], os.open

    def spy(path, flags, *arguments, **options):
        opened.append(flags)
        return real(path, flags, *arguments, **options)

    note_path(place, 7).write_text(note(name="ada"))
    monkeypatch.setattr(os, "open", spy)
    ada, bob = sit("ada"), sit("bob")
    bob.wait_for(want())
    ada.give_back(ada.take([B], ""))
    assert reasons(ada) and look_at(place.path).people
    writing = [flags for flags in opened if flags & (os.O_CREAT | os.O_WRONLY | os.O_RDWR)]
    assert writing and all(flags & os.O_CREAT and flags & os.O_EXCL for flags in writing)
    assert all(flags & (os.O_NOFOLLOW | os.O_DIRECTORY | os.O_EXCL) for flags in opened)


def test_looking_creates_nothing():
    assert look_at(settings.locks()).people == [] and not settings.locks().exists()
