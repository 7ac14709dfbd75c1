"""What `labq doctor` and `labq host add` say of a host that is reached by SSH."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

import labq
from broker.hosts import Host, unmanaged
from broker.remote import registry, waking
from broker.remote.control import Control, Disk, hold
from broker.remote.layout import RemoteHost
from broker.remote.membership import for_each
from broker.remote.ssh import LoginRefused, Unreachable
from labq.errors import LabqError
from labq.model.text import counted
from producers.commands.diagnosis import FAIL, OK, WARN, Diagnosis

_AMPLE_ROOM = 10 << 30  # torch with CUDA, and as much again
_SKEW_S = 5
_NETWORK_DISKS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "afs", "fhgfs")


def spell_offer(offer: Host) -> str:
    if not offer.cards:
        lack = "no NVIDIA GPU" if unmanaged(offer) else "no GPU"
        return f"{lack}, {counted(offer.slots, 'CPU slot')}"
    models = Counter(f"{card.name} ({card.memory / 2**30:.0f} GiB)" for card in offer.cards)
    return ", ".join(f"{count} x {model}" for model, count in models.items())


def disk_faults(host: RemoteHost, disk: Disk) -> Iterator[tuple[str, str]]:
    """Each with its remedy."""
    move = f"`labq host remove {host.name}`, and add it again with --dir"
    if disk.free < _AMPLE_ROOM:
        text = f"{host.dir} has {disk.free / 2**30:.1f} GiB free, which may not hold an environment and data."
        yield text, f"Make room, or {move} on a larger disk."
    if disk.kind.startswith(_NETWORK_DISKS):
        text = f"{host.dir} is on {disk.kind}. Hosts that share it keep a copy each, and read it across the network."
        yield text, f"That works. For speed and quota, {move} on a local disk."
    if abs(disk.clock_ahead_s) > _SKEW_S:
        text = f"its clock is {abs(disk.clock_ahead_s):.0f} s {'ahead' if disk.clock_ahead_s > 0 else 'behind'}."
        yield text, "Its jobs' times of start will be off by that much. Ask its admin to turn on NTP."


def examine_hosts(allowed: Collection[str] | None) -> Iterator[Diagnosis]:
    try:
        known = registry.load()
    except LabqError as error:
        yield Diagnosis(FAIL, "hosts", str(error))
        return
    if known.hosts and (why := registry.why_unused()):
        yield Diagnosis(
            WARN, "hosts", f"they are not used, since {why}.", "Submit from a shell without that to use them."
        )
        return

    def examine(name: str) -> list[Diagnosis]:
        control, subject = Control(known.hub, known.hosts[name].host), f"host {name}"
        with hold(name):
            disk = control.disk()
            control.try_forwarding()
            python = control.install(lambda _: None)
            offer = registry.offer_of(control.offer(python), name)
        registry.update(name, labq_python=python, offer=offer)
        facts = f"reached, labq {labq.__version__}, {spell_offer(offer)}, {disk.free / 2**30:.0f} GiB free."
        found = [Diagnosis(WARN, subject, *fault) for fault in disk_faults(control.posting.host, disk)]
        if (trouble := known.hosts[name].trouble) and trouble.is_unreachable:
            registry.update(name, trouble=None)
        elif trouble:
            text = f"{trouble.text} ({waking.spell_age(known.hosts[name])})."
            found.append(Diagnosis(WARN, subject, text, "The next run tries again."))
        return [Diagnosis(OK, subject, facts), *found]

    for name, found in for_each(waking.chosen(allowed), examine):
        if isinstance(found, LoginRefused):
            yield Diagnosis(FAIL, f"host {name}", f"{found}.", f"To log in, {waking.login_remedy(name)}.")
        elif isinstance(found, LabqError):
            remedy = f"See that `ssh {name}` works" if isinstance(found, Unreachable) else "Mend that"
            yield Diagnosis(
                FAIL, f"host {name}", f"{str(found).rstrip('.')}.", f"{remedy}, or `labq host remove {name}`."
            )
        else:
            yield from found
