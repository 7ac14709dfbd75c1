"""Whether the local cluster, with its hosts, can run a plan."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from broker import cluster
from broker.hosts import Host, settle, shortfall, suitable_cards, unmanaged
from broker.ledger import Ledger
from broker.remote import registry, waking
from broker.remote.files.survey import why_not_mirrored
from broker.remote.registry import Entry
from labq.errors import BadInput
from labq.model.spec import LOCAL, MAIN_STAGE, Plan, Resources, Stage
from labq.model.text import counted
from producers.config.document import suggest
from producers.submission import Say


def keep_home(plan: Plan, say: Say) -> Plan:
    """A run that hosts by SSH cannot take is fitted to this machine alone, so that it does not wait for their cards."""
    allowed = plan.policy.hosts
    if not (remote := waking.chosen(allowed)) or not (why := why_not_mirrored(plan)):
        return plan
    if allowed and LOCAL not in allowed:
        raise BadInput(f"This run cannot use {', '.join(sorted(remote))}: {why}.")
    say(f"This run does not use {', '.join(sorted(remote))}: {why}.")
    return replace(plan, policy=replace(plan.policy, hosts=[LOCAL]))


def choose_hosts(plan: Plan, say: Say) -> dict[str, Entry]:
    """The hosts by SSH that a run goes to."""
    allowed = plan.policy.hosts
    if why := registry.why_unused():
        if unusable := [name for name in allowed or () if name != LOCAL]:
            raise BadInput(
                f"`hosts` names {unusable[0]}, and hosts by SSH are not used, since {why}. Take `hosts` out, or submit "
                "from a shell without that."
            )
        if allowed is None and (known := registry.load().hosts):
            say(f"This run does not use {', '.join(known)}, since {why}.")
        return {}
    names = [LOCAL, *registry.in_use()]
    for name in allowed or ():
        if name not in names:
            raise BadInput(f"`hosts` names {name!r}, which `labq host add` has not added. {suggest(name, names)}")
    return waking.chosen(allowed)


def fit(plan: Plan, ledger: Ledger, remote: Mapping[str, Entry], say: Say) -> Plan:
    """A host counts with what it last offered, so one that is slow or down delays no submit."""
    allowed = plan.policy.hosts
    here = cluster.local_workers(ledger) if allowed is None or LOCAL in allowed else []
    if not remote:
        return fit_to_local(plan, here, say)
    serving = [host for host in here if host.serves(plan.policy.queue)]
    return fit_to_hosts(plan, [*(entry.offer for entry in remote.values()), *serving], say)


def fit_to_hosts(plan: Plan, hosts: Sequence[Host], say: Say) -> Plan:
    """Settle the number of cards now, or the first worker to be up would run the jobs on its CPUs."""
    visible = _visible_cards()
    stages = {}
    for name, stage in plan.stages.items():
        seeing = [host for host in hosts if suitable_cards(host, Resources(hub_gpu_ids=visible))]
        request = replace(settle(stage.resources, seeing), hub_gpu_ids=visible)
        if request.nodes > len(hosts):
            raise BadInput(
                f"{_subject(stage)} needs {request.nodes} workers, and this run has {counted(len(hosts), 'host')}. "
                "Lower `ddp.nodes`, or add hosts with `labq host add`."
            )
        reasons = [shortfall(host, request) for host in hosts]
        if reasons.count(None) < request.nodes:
            raise BadInput(
                f"{_subject(stage)} can never run: {'; '.join(list(filter(None, reasons))[:4])}. Change "
                f"`{_key_to_change(request)}`, or `labq host add` a host that has changed."
            )
        if request.gpu_ids and not request.gpus and stage.resources.gpus is None:
            say("No host has a GPU, so gpu_ids is ignored.")
        stages[name] = replace(stage, resources=request)
    return replace(plan, stages=stages)


def _visible_cards() -> list[str] | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if visible is None else [word for word in map(str.strip, visible.split(",")) if word not in ("", "-1")]


def fit_to_local(plan: Plan, hosts: Sequence[Host], say: Say) -> Plan:
    """Apply the submitter's CUDA_VISIBLE_DEVICES, and refuse what the local cluster can never run."""
    queue = plan.policy.queue
    if not (serving := [host for host in hosts if host.serves(queue)]):
        served = ", ".join(sorted({name for host in hosts for name in host.queues}))
        raise BadInput(f"No local worker serves queue {queue!r}. Use one of {served}, or start one with -Q {queue}.")
    cards = [card for host in serving for card in host.cards]
    note = None if cards else next(filter(None, map(unmanaged, serving)), None)
    if note and any(stage.resources.gpus is None for stage in plan.stages.values()):
        say(f"{note} If that is what you want, set `resources: {{gpus: 0}}`.")
    elif not cards and any(stage.resources.gpu_ids for stage in plan.stages.values()):
        say("This host has no GPU, so gpu_ids is ignored.")
    stages = {}
    for name, stage in plan.stages.items():
        request = stage.resources
        if not cards:
            request = replace(request, gpu_ids=None)
        elif (names := _visible_cards()) is not None:
            if (listed := request.gpu_ids) is not None:
                request = replace(request, gpus=settle(request, serving).gpus)
                allowed = [card for card in cards if any(map(card.is_named, names))]
                names = [word for word in listed if any(card.is_named(word) for card in allowed)]
            request = replace(request, gpu_ids=names)
        reasons = [shortfall(host, settle(request, serving)) for host in serving]
        if request.nodes > len(serving):
            raise BadInput(
                f"{_subject(stage)} needs {request.nodes} workers, and the local cluster has {len(serving)}. "
                "Lower `ddp.nodes`, add hosts with `labq host add`, or set LABQ_BROKER to a cluster of several hosts."
            )
        if reasons.count(None) < request.nodes:
            limited = request.gpu_ids != stage.resources.gpu_ids and cards
            remedy = f"Change `{_key_to_change(request)}`" + (" or CUDA_VISIBLE_DEVICES" if limited else "")
            raise BadInput(f"{_subject(stage)} can never run here: {next(filter(None, reasons))}. {remedy}.")
        stages[name] = replace(stage, resources=request)
    return replace(plan, stages=stages)


def _key_to_change(request: Resources) -> str:
    return "ddp" if (request.ranks or 1) > 1 else "resources"


def _subject(stage: Stage) -> str:
    return "The job" if stage.name == MAIN_STAGE else f"Stage {stage.name}"
