"""What a daemon tells the ledger about itself, and whether what a worker offers could ever meet a request."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from broker import settings
from broker.installation import THIS, Installation
from labq.model.accounts import Account
from labq.model.spec import ALL, LOCAL, Resources
from labq.model.text import counted

ROUTE_MARK = "@"


@dataclass(frozen=True)
class Card:
    index: int  # as nvidia-smi numbers it
    uuid: str
    name: str
    memory: int  # bytes
    taken: int = 0  # bytes that are not ours to book, such as a desktop's
    unusable: str | None = None  # why no job may start on it now
    is_busy: bool = False  # it is unusable since somebody else computes on it, and not for a fault
    withheld: str | None = None  # why a job must wait for it: another party on this host has it, or is next in turn
    # Only to be shown, and None where the card does not say.
    used: int | None = field(default=None, compare=False)  # bytes, by whomever
    utilisation: int | None = field(default=None, compare=False)  # percent

    def is_named(self, name: str) -> bool:
        """CUDA also accepts the beginning of a UUID."""
        return name == str(self.index) or (name.startswith("GPU-") and self.uuid.startswith(name))


@dataclass(frozen=True)
class Booking:
    """What one job holds, from before it starts until its last process is gone."""

    cards: list[str] = field(default_factory=list)  # UUIDs
    share: float = 0.0  # of each of those cards
    memory: int = 0  # bytes on each
    cores: float = 0.0
    threads: int = 1  # of each rank
    ranks: int = 1
    owner: str = ""
    run: str = ""  # the name of its directory
    job: str = ""
    indexes: list[int] = field(default_factory=list)  # of the cards, as nvidia-smi numbers them
    in_bus_order: bool = False  # so CUDA can be told the cards by those indexes
    host_memory: int = 0  # bytes


@dataclass(frozen=True)
class HeldCard:
    index: int | None
    uuid: str
    job: str


@dataclass(frozen=True)
class WaitingJob:
    gpus: int
    job: str
    waited_s: float


@dataclass(frozen=True)
class Person:
    """Somebody who takes turns at a host's cards, through any number of workers and terminals."""

    name: str
    holds: list[HeldCard]
    waits: list[WaitingJob]
    use_s: float  # recent card-seconds


@dataclass(frozen=True)
class Turns:
    """What a host's meeting place shows (see meeting/)."""

    place: str
    people: list[Person] = field(default_factory=list)
    trouble: str | None = None  # why turns there may be unfair


@dataclass(frozen=True)
class Daemon:
    """A worker or a consumer. It lives for as long as the ledger lists it."""

    id: str  # new at each start
    name: str  # its host's; on a host by SSH, the name under which that was added
    pid: int = field(default=0, kw_only=True)
    on_demand: bool = field(default=False, kw_only=True)  # a command started it, and it leaves when it is idle
    installation: Installation | None = field(default=None, kw_only=True)  # told only on the local cluster
    account: Account | None = field(default=None, kw_only=True)  # told only on a shared one

    @classmethod
    def this_process(cls) -> Daemon:
        name, pid = socket.gethostname(), os.getpid()
        me = Daemon(f"{name}:{pid}:{secrets.token_hex(3)}", name, pid=pid, on_demand=settings.is_on_demand())
        return replace(me, account=Account.of(os.getuid())) if settings.broker_url() else replace(me, installation=THIS)

    @property
    def label(self) -> str:
        return f"{self.name}:{self.pid}"


@dataclass(frozen=True)
class Host(Daemon):
    """A worker, with what it offers."""

    queues: list[str]
    cores: int
    slots: int  # jobs without a card at once
    cards: list[Card] = field(default_factory=list)
    bookings: list[Booking] = field(default_factory=list)
    taking: bool = True  # false while it holds a job that does not fit yet
    stopping: bool = False
    batch_job: str = ""  # the Slurm job that it is, if labq submitted that
    cuda: str | None = None  # the newest release that its driver supports
    amd_cards: int = 0
    gpu_ignore: list[str] = field(default_factory=list)  # its LABQ_GPU_IGNORE
    memory: int = 0  # bytes that jobs may book; 0 from a worker too old to book any
    ssh_name: str | None = None  # as its hub knows it; None for a worker that shares its submitters' disk
    turns: Turns | None = None  # if it has cards
    routes: list[str] = field(default_factory=list)  # what it pops from besides `queues`; see `route`
    awaits_slot: bool = False  # the job that it holds needs no card, and every CPU slot is taken

    @property
    def is_making_room(self) -> bool:
        """Whether it holds a job that does not fit yet, for another reason than that its CPU slots are all full."""
        return not self.taking and not self.awaits_slot

    def serves(self, queue: str, hosts: Collection[str] | None = None) -> bool:
        """Whether it is for a run with these keys. One on demand takes up whichever queue has work."""
        return (self.on_demand or queue in self.queues) and self.is_among(hosts)

    def is_among(self, hosts: Collection[str] | None) -> bool:
        return not hosts or (self.ssh_name or LOCAL) in hosts


def route(queue: str, hosts: Collection[str] | None) -> str:
    """The Celery queue of a run. Each choice of hosts has its own, so that no other worker ever pops its messages."""
    return queue + "".join(ROUTE_MARK + quote(name, safe="") for name in sorted(set(hosts or ())))


def unmanaged(host: Host) -> str | None:
    """What to say of a host whose only cards are of a make that labq cannot book."""
    if host.cards or not host.amd_cards:
        return None
    return f"{host.name} has AMD cards, which labq does not manage: it books only NVIDIA's, and jobs get CPU slots."


def settle(request: Resources, hosts: Sequence[Host]) -> Resources:
    """Decide how many cards a request means: unless it says, one a rank if any of the queue's `hosts` has one."""
    if request.gpus is not None:
        return request
    has_cards = request.gpu_ids != [] and any(host.cards for host in hosts)
    return replace(request, gpus=(request.ranks or 1) if has_cards else 0)


def sized(host: Host, request: Resources) -> Resources:
    """A settled request, with ALL made a number."""
    if request.gpus == ALL:
        request = replace(request, gpus=max(1, len(suitable_cards(host, request))))
    return replace(request, ranks=request.gpus or host.slots) if request.ranks == ALL else request


def suitable_cards(host: Host, request: Resources) -> list[Card]:
    visible = None if host.ssh_name else request.hub_gpu_ids
    return [
        card
        for card in host.cards
        if (request.gpu_ids is None or any(map(card.is_named, request.gpu_ids)))
        and (visible is None or any(map(card.is_named, visible)))
        and card.memory >= (request.gpu_memory or 0)
    ]


def shortfall(host: Host, request: Resources) -> str | None:
    """Why a host could never run a settled request, even if it were empty."""
    request = sized(host, request)
    if not request.gpus and (request.ranks or 1) > host.slots:
        return f"its {request.ranks} ranks need a CPU slot each, and {host.name} has {host.slots} (see LABQ_SLOTS)"
    if (request.cpus or 0) > host.cores:
        return f"it needs {request.cpus} cores, and {host.name} has {host.cores}"
    if request.memory and 0 < host.memory < request.memory:
        return f"it needs {request.memory / 2**30:.4g} GiB of memory, and {host.name} has {host.memory / 2**30:.4g} GiB"
    found = len(suitable_cards(host, request))
    if found >= (request.gpus or 0):
        return None
    need = counted(request.gpus or 0, "GPU")
    if request.gpu_memory:
        need += f" with {request.gpu_memory / 2**30:.3g} GiB"
    if request.gpu_ids is not None:
        need += f" among gpu_ids [{', '.join(request.gpu_ids)}]"
    if request.hub_gpu_ids is not None and host.cards and not host.ssh_name:
        need += f" among CUDA_VISIBLE_DEVICES={','.join(request.hub_gpu_ids)}"
    cards = ", ".join(f"{card.index} ({card.memory / 2**30:.0f} GiB)" for card in host.cards)
    none = "only AMD cards, which labq does not manage" if host.amd_cards else "none"
    return f"it needs {need}, and {host.name} has " + (f"only GPU {cards}" if cards else none)


def obstacle(host: Host, request: Resources) -> str | None:
    """Why a host cannot run a settled request, whatever becomes of its own jobs."""
    if never := shortfall(host, request):
        return never
    request = sized(host, request)
    suitable = suitable_cards(host, request)
    unusable = {
        card.index: card.unusable or "has too little free memory"
        for card in suitable
        if card.unusable or card.memory - card.taken < (request.gpu_memory or 0)
    }
    if len(suitable) - len(unusable) >= (request.gpus or 0):
        return None
    is_busy = any(card.is_busy for card in suitable)
    remedy = "; a worker started with LABQ_GPU_IGNORE=all would not wait" if is_busy else ""
    return f"on {host.name}, " + ", ".join(f"GPU {index} {why}" for index, why in unusable.items()) + remedy
