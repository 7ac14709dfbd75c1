"""Whether the cluster can run a plan, and why a run's jobs are waiting."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from broker.hosts import Host, obstacle, settle, shortfall
from broker.ledger import Ledger
from labq.errors import BadInput
from labq.spec import MAIN_STAGE, Plan, Resources, Stage
from labq.states import State
from results.view import RunView


def fit_to_local(plan: Plan, hosts: Sequence[Host], say: Callable[[str], None]) -> Plan:
    """Apply the submitter's CUDA_VISIBLE_DEVICES, and refuse what the local cluster can never run."""
    queue = plan.policy.queue
    if not (serving := [host for host in hosts if host.serves(queue)]):
        served = ", ".join(sorted({name for host in hosts for name in host.queues}))
        raise BadInput(f"No local worker serves queue {queue!r}. Use one of {served}, or start one with -Q {queue}.")
    cards = [card for host in serving for card in host.cards]
    if not cards and any(stage.resources.gpu_ids for stage in plan.stages.values()):
        say("This host has no GPU, so gpu_ids is ignored.")
    stages = {}
    for name, stage in plan.stages.items():
        request = stage.resources
        if not cards:
            request = replace(request, gpu_ids=None)
        elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            names = [word for word in map(str.strip, visible.split(",")) if word not in ("", "-1")]
            if (listed := request.gpu_ids) is not None:
                request = replace(request, gpus=settle(request, serving).gpus)
                allowed = [card for card in cards if any(map(card.is_named, names))]
                names = [word for word in listed if any(card.is_named(word) for card in allowed)]
            request = replace(request, gpu_ids=names)
        reasons = [shortfall(host, settle(request, serving)) for host in serving]
        if request.nodes > len(serving):
            raise BadInput(
                f"{_subject(stage)} needs {request.nodes} workers, and the local cluster has {len(serving)}. "
                "Lower `ddp.nodes`, or set LABQ_BROKER to a cluster of several hosts."
            )
        if reasons.count(None) < request.nodes:
            limited = request.gpu_ids != stage.resources.gpu_ids and cards
            remedy = f"Change `{'ddp' if (request.ranks or 1) > 1 else 'resources'}`" + (
                " or CUDA_VISIBLE_DEVICES" if limited else ""
            )
            raise BadInput(f"{_subject(stage)} can never run here: {next(filter(None, reasons))}. {remedy}.")
        stages[name] = replace(stage, resources=request)
    return replace(plan, stages=stages)


def why_waiting(view: RunView, ledger: Ledger) -> dict[str, str]:
    """For each stage with queued jobs that no live worker can start, the reason."""
    queued = {name for name, outcome in view.outcomes.items() if outcome.state is State.QUEUED}
    stages = {job.stage for job in view.jobs if job.name in queued} if queued else set()
    if not stages:
        return {}
    queue = view.plan.policy.queue
    hosts = [host for host in ledger.hosts() if host.serves(queue)]
    refusals = ledger.refusals(view.id)
    found = {name: _why(view.plan.stages[name].resources, queue, hosts, refusals) for name in sorted(stages)}
    return {name: reason for name, reason in found.items() if reason}


def _why(request: Resources, queue: str, hosts: list[Host], refusals: dict[str, str]) -> str | None:
    request = settle(request, hosts)
    if not (hosts := [host for host in hosts if not host.stopping]):
        return f"no worker serves queue {queue}; start one with `celery -A workers worker -Q {queue}`"
    reasons = [refusals.get(host.id) or obstacle(host, request) for host in hosts]
    if (able := reasons.count(None)) >= request.nodes:
        return None
    if request.nodes > 1:
        reasons.insert(0, f"it needs {request.nodes} workers, and {able} can run it")
    distinct = list(dict.fromkeys(filter(None, reasons)))
    return "; ".join(distinct[:3]) + (f"; and {len(distinct) - 3} more such reasons" if len(distinct) > 3 else "")


def _subject(stage: Stage) -> str:
    return "The job" if stage.name == MAIN_STAGE else f"Stage {stage.name}"
