"""How runs, jobs and outcomes are spelled in the ledger, and read back, also as version 1 wrote them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from broker.records import RunEntry, RunProgress
from labq.model import codec
from labq.model.attempt import Secrets
from labq.model.codec import Json
from labq.model.outcome import Outcome
from labq.model.spec import Job
from labq.model.states import Phase, State
from labq.model.upgrade import outcome_from, plan_from


def dump_entry(entry: RunEntry) -> dict[str, str]:
    """Fields of the run's hash, which the script never parses."""
    about = {
        "owner": entry.owner,
        "dir": entry.dir,
        "plan": entry.plan,
        "source": entry.source_digest,
        "opened_by": entry.opened_by,
    }
    return {
        "generation": entry.generation,
        "about": codec.dumps(about),
        "secrets": codec.dumps({"env": entry.secrets.env, "job_env": entry.secrets.job_env}),
        "home_secrets": codec.dumps({"base_env": entry.secrets.base_env, "mail": entry.secrets.mail}),
    }


def load_entry(run: str, fields: Mapping[str, str]) -> RunEntry:
    about = json.loads(fields["about"])
    given = json.loads(fields["secrets"] or "{}") | json.loads(fields.get("home_secrets") or "{}")
    folder, plan, secrets = Path(about["dir"]), plan_from(about["plan"]), codec.from_plain(Secrets, given)
    owner = about.get("owner") or about["label"].removesuffix(f"-{folder.name}")  # version 1 has only the label
    opened_by = about.get("opened_by", f":{owner}")  # an older producer tells no uid
    return RunEntry(run, owner, folder, plan, about["source"], secrets, fields["generation"], opened_by)


def dump_outcome(outcome: Outcome) -> str:
    """An outcome, less what the job's record says itself."""
    return codec.dumps({key: it for key, it in codec.to_sparse(outcome).items() if key not in ("state", "attempts")})


def load_outcome(text: str) -> Outcome:
    """From a job's record."""
    record = json.loads(text)
    given = {**codec.parse(record.get("outcome", "{}")), "state": record["state"], "attempts": record["attempts"]}
    if cause := record.get("cause"):  # the ledger's own overrules the worker's. Version 1 has only a text
        why, code = (cause, None) if isinstance(cause, str) else (cause["text"], cause["code"])
        given |= {"cause": why, "cause_code": code}
    return outcome_from(given)


def job_record(job: Job, outcome: Outcome) -> Json:
    record = {"name": job.name, "stage": job.stage, "attempts": outcome.attempts}
    if outcome.state.is_final:
        return {**record, "state": outcome.state.value, "outcome": dump_outcome(outcome)}
    parents = {how: name for how, name in (("after", job.after), ("behind", job.behind)) if name}
    return {**record, **parents, "spec": codec.dumps(codec.to_sparse(job))}


def load_progress(reply: Json) -> RunProgress:
    return RunProgress(
        phase=Phase(reply["phase"]),
        generation=reply["generation"],
        counts={state: reply["counts"][state.value] for state in State},
        done=reply["done"],
        age_s=reply["age_s"],
        held=reply["held"],
        cancelled=reply["cancelled"] or None,
        cancelling=reply["cancelling"],
        remarks=json.loads(reply["remarks"] or '""'),
        bars=reply["bars"],
        growing=reply["growing"],
        paused_by=None if reply["done"] or reply["cancelled"] else reply["paused"] or None,
        limit=reply["limit"] or None,
        notes={each["number"]: each["text"] for each in json.loads(reply["notes"] or "[]")},
    )
