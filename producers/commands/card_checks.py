"""What `labq doctor` finds out about whether jobs would really compute on the workers' cards."""

from __future__ import annotations

import json
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from broker.hosts import Host, unmanaged
from broker.meeting.survey import REMEDY
from labq.model.codec import from_plain
from producers.commands.diagnosis import FAIL, OK, WARN, Diagnosis

_IMPORT_S = 120
_MARK = "labq-torch:"
# It may run under Python 3.8, where labq is not installed. is_available() takes no memory on a card.
_PROBE = f"""
import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.util, json, warnings
if importlib.util.find_spec("torch"):
    import torch
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        works = torch.cuda.is_available()
    why = str(said[0].message).partition("\\n")[0].partition(". ")[0] if said else ""
    found = dict(version=str(torch.__version__), cuda=torch.version.cuda, works=works, why=why)
    print("\\n{_MARK}" + json.dumps(found))
"""
_FOR_CPUS = "set `resources: {gpus: 0}` for jobs that need no card"


@dataclass(frozen=True)
class _Torch:
    version: str
    cuda: str | None  # the release that it was built for
    works: bool  # with the cards of this host
    why: str


def examine_cards(hosts: Sequence[Host], python: str, env: Mapping[str, str]) -> Iterator[Diagnosis]:
    """`python` is asked on this host. Another host's driver is compared with what it says."""
    for host in hosts:
        if text := unmanaged(host):
            remedy = "If CPUs are what you want, set `resources: {gpus: 0}`."
            yield Diagnosis(WARN, f"worker {host.label}", text, remedy)
    if not (with_cards := {host.name: host for host in hosts if host.cards}):
        return
    here = with_cards.get(socket.gethostname())
    sound = [card.uuid for card in here.cards if card.is_busy or not card.unusable] if here else []
    try:
        torch = _ask(python, {**os.environ, **env, "CUDA_VISIBLE_DEVICES": ",".join(sound)})
    except ValueError as error:
        remedy = "Mend that environment, or set `python` to another."
        yield Diagnosis(WARN, "torch", f"{python} cannot import it: {error}", remedy)
        return
    if torch and not torch.cuda:
        text = f"{python} has torch {torch.version}, which is built without CUDA."
        yield Diagnosis(WARN, "torch", text, f"Install a CUDA build there, or {_FOR_CPUS}.")
    elif torch:
        yield from (_judge(torch, host, was_tried=host is here and bool(sound)) for host in with_cards.values())


def examine_turns(hosts: Sequence[Host]) -> Iterator[Diagnosis]:
    """Whether each host's workers can meet their colleagues' there."""
    for name in dict.fromkeys(host.name for host in hosts if host.turns):
        subject, meetings = f"turns on {name}", [host.turns for host in hosts if host.name == name and host.turns]
        if len(places := sorted({each.place for each in meetings})) > 1:
            text = f"its workers meet apart, in {' and '.join(places)}, and may book one card."
            yield Diagnosis(WARN, subject, text, REMEDY)
        elif trouble := next(filter(None, (each.trouble for each in meetings)), None):
            remedy = f"{REMEDY} All should run the same release of labq."
            yield Diagnosis(WARN, subject, f"those in {places[0]} may be unfair: {trouble}.", remedy)
        else:
            seen = ", ".join(person.name for person in meetings[0].people) or "nobody"
            yield Diagnosis(OK, subject, f"cards are booked in {places[0]}, lately by {seen}.")


def _judge(torch: _Torch, host: Host, *, was_tried: bool) -> Diagnosis:
    subject, built = f"torch on {host.name}", f"{torch.version} is built for CUDA {torch.cuda}"
    if was_tried and torch.works:
        return Diagnosis(OK, subject, f"{built}, and finds the cards.")
    # Within one major release of CUDA, a newer build runs on an older driver.
    if host.cuda and int(str(torch.cuda).partition(".")[0]) > int(host.cuda.partition(".")[0]):
        text = f"{built}, and the driver supports only {host.cuda}, so jobs would fail or train on the CPU."
        remedy = f"Install a torch built for CUDA {host.cuda} or older, or update the driver."
        return Diagnosis(FAIL, subject, text, remedy)
    if was_tried:
        text = f"{built}, and finds no card{f' ({torch.why})' if torch.why else ''}."
        remedy = f"Set `python` to one whose torch.cuda.is_available() is true, or {_FOR_CPUS}."
        return Diagnosis(FAIL, subject, text, remedy)
    driver = f"the driver supports {host.cuda}" if host.cuda else "the driver does not say what it supports"
    return Diagnosis(OK, subject, f"{built}, and {driver}. It was not tried there.")


def _ask(python: str, env: Mapping[str, str]) -> _Torch | None:
    """None if it has no torch. Raises ValueError with the reason if the import fails."""
    try:
        done = subprocess.run(
            [python, "-c", _PROBE],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_IMPORT_S,
        )
    except OSError:
        return None  # each worker's own check reports a missing Python
    except subprocess.TimeoutExpired:
        raise ValueError(f"no answer within {_IMPORT_S} s.") from None
    if done.returncode:
        raise ValueError(done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}.")
    _, found, answer = done.stdout.rpartition(_MARK)
    return from_plain(_Torch, json.loads(answer.partition("\n")[0])) if found else None
