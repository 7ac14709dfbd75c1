"""What `labq doctor` looks at. Each check gives a `Diagnosis`, with a remedy unless it is `ok`."""

from __future__ import annotations

import os
import platform
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import redis
from kombu.exceptions import KombuError

import labq
from broker import cluster, local, mail_check, renewal
from broker.app import make_app
from broker.health import Checkup, redis_risks, refusal_to_write
from broker.hosts import Host
from broker.ledger import Ledger
from broker.mail_check import MailStatus
from labq.errors import LabqError, NoBroker
from labq.files import sharing
from labq.model.accounts import Account
from labq.model.codec import from_plain
from labq.model.spec import Mail
from labq.model.text import counted
from producers.commands.card_checks import examine_cards, examine_turns
from producers.commands.diagnosis import FAIL, OK, WARN, Diagnosis
from producers.commands.host_checks import examine_hosts
from producers.paths import nearest_existing
from producers.submitting.access import open_output
from results.mail.smtp import examine_server

_REPLY_S = 10
_PINGS = 3
_MIN_SHARED_MEMORY_BYTES = 1 << 30


@dataclass(frozen=True)
class Needs:
    """What a run from here would ask of the cluster."""

    output: Path
    python: str
    queue: str | None = None
    mail: Mail | None = None
    wants_cards: bool = True
    env: dict[str, str] = field(default_factory=dict, repr=False)
    hosts: list[str] | None = None


def examine(needs: Needs) -> Iterator[Diagnosis]:
    """The first diagnosis says whether Redis is within reach."""
    try:
        ledger = cluster.connect()
        ledger.hosts()  # runs the ledger's script
        if refusal := refusal_to_write(ledger):
            raise refusal
    except NoBroker as error:
        yield Diagnosis(FAIL, "Redis", error.cause, error.remedy)
        yield from _mail(None, needs.mail)
    else:
        yield Diagnosis(OK, "Redis", f"reached {cluster.name()}.")
        yield from _redis(ledger)
        yield from _workers(ledger, needs)
        yield from examine_hosts(needs.hosts)
        yield from _consumers(ledger)
        yield from _mail(ledger, needs.mail)


def _redis(ledger: Ledger) -> Iterator[Diagnosis]:
    if (risks := redis_risks(ledger)) is None:
        remedy = "Allow +info, or see that it has `appendonly yes`."
        yield Diagnosis(WARN, "Redis", "its settings may not be read.", remedy)
    elif risks:
        yield from (Diagnosis(FAIL, "Redis", risk, remedy) for risk, remedy in risks.items())
    else:
        yield Diagnosis(OK, "Redis", "it persists each change, and evicts nothing.")
    for folder in local.damaged_data() if cluster.is_local() else ():
        remedy = "`labq resume` the runs that `labq status` calls interrupted, and delete that folder."
        yield Diagnosis(WARN, "Redis", f"data that it could not load was set aside in {folder}.", remedy)


def _workers(ledger: Ledger, needs: Needs) -> Iterator[Diagnosis]:
    try:
        differences = renewal.renew(ledger) if cluster.is_local() else {}
        hosts = cluster.local_workers(ledger) if cluster.is_local() else ledger.hosts()
    except LabqError as error:
        yield Diagnosis(FAIL, "workers", str(error), "Mend what its log names.")
        return
    yield from (Diagnosis(WARN, "workers", text, remedy) for text, remedy in differences.items())
    for host in hosts:
        if not host.on_demand and renewal.is_outdated(host):
            text = "its labq was upgraded or deleted after it started."
            yield Diagnosis(FAIL, f"worker {host.label}", text, "Stop it with SIGTERM, and start it again.")
    taking = [host for host in hosts if host.on_demand or not host.stopping]  # one on demand gets a successor
    if not any(not needs.queue or host.serves(needs.queue) for host in taking):
        text = f"none serves queue {needs.queue}." if needs.queue else "none takes work."
        remedy = f"Start one on each host with `celery -A workers worker -Q {needs.queue or 'gpu'}`."
        yield Diagnosis(FAIL, "workers", text, remedy)
    accounts = [host.account for host in hosts if host.account and host.account.uid != os.getuid()]
    yield from (Diagnosis(OK, "output", change) for change in open_output(needs.output, accounts))
    # Made as a run directory is, so that it gets the same rights.
    parent = nearest_existing(needs.output)
    folder = parent / f".labq-doctor-{secrets.token_hex(4)}"
    try:
        with sharing(parent):
            folder.mkdir()
    except OSError as error:
        yield Diagnosis(
            FAIL, "output", f"cannot write in {parent}: {error.strerror}.", "Set `output` to another folder."
        )
    output_exists = os.path.exists(folder)
    try:
        reports = _ask(ledger, hosts, folder, needs.python) if hosts else {}
    except (KombuError, redis.RedisError) as error:
        remedy = "Allow this Redis user Celery's keys and channels, as in docs/explanation/security.md."
        yield Diagnosis(FAIL, "workers", f"they cannot be asked ({error}).", remedy)
        return
    finally:
        with suppress(OSError):
            folder.rmdir()
    for host in hosts:
        yield from examine_worker(host, reports.get(host.id), needs, output_exists)
    yield from examine_turns(hosts)
    if needs.wants_cards:
        serving = [host for host in hosts if not needs.queue or host.serves(needs.queue)]
        yield from examine_cards(serving, needs.python, needs.env)


def _ask(ledger: Ledger, hosts: Sequence[Host], folder: Path, python: str) -> dict[str, Checkup]:
    with make_app(ledger.url) as app:
        count = len({host.id for host in (*hosts, *ledger.hosts())})  # the workers of hosts by SSH answer too
        for _ in range(_PINGS):  # a new worker is in the ledger a moment before it listens, and would miss the question
            if len(app.control.ping(limit=count, timeout=1)) >= count:
                break
        asked = {"folder": str(folder), "python": python}
        replies = app.control.broadcast("labq_checkup", asked, reply=True, limit=count, timeout=_REPLY_S)
    # A worker that does not know the command replies with Celery's error.
    reports = [from_plain(Checkup, plain) for reply in replies for plain in reply.values() if "worker" in plain]
    return {report.worker: report for report in reports}


def examine_worker(host: Host, report: Checkup | None, needs: Needs, output_exists: bool) -> Iterator[Diagnosis]:
    subject = f"worker {host.label}"
    if not report:
        remedy = "Read its log. Restart it if it hangs, or runs another release of labq."
        yield Diagnosis(FAIL, subject, f"it did not answer within {_REPLY_S} s.", remedy)
        return
    faults = [*_card_faults(host), *_host_faults(report, host.account, needs, output_exists)]
    yield from (Diagnosis(grade, subject, text, remedy) for grade, text, remedy in faults)
    if not any(grade == FAIL for grade, _, _ in faults):
        gpus = counted(len(host.cards), "GPU") if host.cards else "no GPU"
        facts = [f"labq {report.version}", f"Python {report.python_version}", gpus]
        if report.shared_memory is not None:
            facts.append(f"{report.shared_memory / 2**30:.1f} GiB of shared memory")
        if output_exists:
            facts.append(f"may write in {needs.output}")
        yield Diagnosis(OK, subject, ", ".join(facts) + ".")


def _card_faults(host: Host) -> Iterator[tuple[str, str, str]]:
    for card in host.cards:
        if card.unusable:
            remedy = f"It gets no job until that ends. See `nvidia-smi -i {card.index}` on {host.name}."
            if card.is_busy:
                how = ": `labq down`, which cancels open runs, then set that for the next command"
                remedy += " To run beside it, start the worker again with LABQ_GPU_IGNORE=all"
                remedy += f"{how}." if host.on_demand else "."
            yield WARN if card.is_busy else FAIL, f"GPU {card.index} {card.unusable}.", remedy


def _host_faults(
    report: Checkup, account: Account | None, needs: Needs, output_exists: bool
) -> Iterator[tuple[str, str, str]]:
    if report.version != labq.__version__:
        text = f"it runs labq {report.version}, and this is {labq.__version__}."
        yield FAIL, text, "Install the same release on every host, and restart the worker."
    if (size := report.shared_memory) is not None and size < _MIN_SHARED_MEMORY_BYTES:
        text = f"/dev/shm has {size / 2**20:.0f} MiB, too little for DataLoader workers and NCCL."
        yield WARN, text, "Give its container `shm_size: 8gb`, or `mount -o remount,size=8G /dev/shm`."
    if report.sees is None:
        yield FAIL, f"looking for {needs.output} and {needs.python} hangs.", "Check that host's network mounts."
        return
    if not report.has_python and account and account.is_kept_from(Path(needs.python), os.X_OK):
        text = f"it runs as {account.name}, who may not run {needs.python}."
        yield FAIL, text, f"Set `python` to another, or {account.to_run(Path(needs.python))}."
    elif not report.has_python:
        yield FAIL, f"it has no {needs.python}.", "Put the environment at that path on every host, or set `python`."
    elif report.python_version.split(".")[:2] != list(platform.python_version_tuple()[:2]):
        text = f"it runs under Python {report.python_version}, and this command under {platform.python_version()}."
        yield WARN, text, f"Jobs use {needs.python}: see that it is the same environment there."
    if not output_exists or (report.sees and report.may_write):
        return
    if account and (report.sees or account.closed_above(needs.output / "run")):
        text = f"it runs as {account.name}, who may not write in new folders of {needs.output}."
        yield FAIL, text, f"Set `output` to a place in its group's folder, or {account.to_work_in(needs.output)}."
    elif report.sees:
        text = f"it may not write in new folders of {needs.output}."
        yield FAIL, text, "Give its user write access: a common group, and `chmod g+ws` there."
    else:
        yield FAIL, f"it cannot see {needs.output}.", "Mount it at that path, or set `output` to a shared folder."


def _consumers(ledger: Ledger) -> Iterator[Diagnosis]:
    consumers = ledger.consumers()
    standing = sorted({each.name for each in consumers if not each.on_demand})
    remedy = "Run `python -m results` on a host that may write in the output directory."
    unheld = [
        entry.label
        for entry in ledger.open_entries()
        if (progress := ledger.progress(entry.id)) and not progress.held and progress.age_s > ledger.lease_s
    ]
    if unheld:
        remedy += " Or have its submitter `labq watch` each, which starts one for her runs alone."
        yield Diagnosis(FAIL, "consumer", f"none writes the tables of {', '.join(unheld)}.", remedy)
    elif standing:
        yield Diagnosis(OK, "consumer", f"running on {', '.join(standing)}.")
    elif cluster.is_local():
        yield Diagnosis(OK, "consumer", "it starts with a run.")
    else:
        yield Diagnosis(
            WARN, "consumer", "none stands by, so a run's tables and mail need its submitter's host.", remedy
        )


def _mail(ledger: Ledger | None, mail: Mail | None) -> Iterator[Diagnosis]:
    """Try the server that a run from here would use: the config's, or else each consumer's own.

    If there is no consumer, a submit would start one with this environment, so that is tried.
    """
    is_set_here = (mail and mail.host) or (cluster.is_local() and "LABQ_SMTP_HOST" in os.environ)
    consumers = ledger.consumers() if ledger and not is_set_here else []
    # On a shared cluster, a consumer that a submit started may be a colleague's, with her own login.
    asked = {each.id: each for each in consumers if cluster.is_local() or not each.on_demand}
    answers = mail_check.ask(ledger, asked) if ledger and asked else {}
    if not answers:
        yield _judge_mail("mail", examine_server(mail, os.environ), mail)
    for consumer, status in sorted(answers.items()):
        subject = f"mail of consumer {asked[consumer].label}"
        if status is None:
            remedy = "Read its log, and check its LABQ_SMTP_HOST and LABQ_SMTP_PORT. Restart it if it hangs."
            yield Diagnosis(FAIL, subject, f"it did not answer within {mail_check.REPLY_S} s.", remedy)
        else:
            yield _judge_mail(subject, status, mail)


def _judge_mail(subject: str, status: MailStatus, mail: Mail | None) -> Diagnosis:
    if status.works:
        return Diagnosis(OK, subject, status.text)
    if status.works is False:
        remedy = status.remedy or "Check the server's host and port, and that it is up."
        return Diagnosis(FAIL, subject, status.text, remedy)
    if not mail:
        return Diagnosis(OK, subject, "no server is set, so a config that wants mail must name one.")
    remedy = f"Set `mail.host` in the config, or LABQ_SMTP_HOST {'here' if cluster.is_local() else 'for the consumer'}."
    return Diagnosis(FAIL, subject, "the config asks for mail, and no server is set.", remedy)
