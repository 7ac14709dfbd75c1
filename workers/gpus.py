"""This host's cards and who is using them. NVML is read here and nowhere else."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import pynvml

from broker.hosts import Card
from labq.errors import BadInput, MachineFault
from workers.strangers import User, work_of

_NOT_OFFERED = (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NOT_SUPPORTED)
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _AMD = "0x10de", "0x1002"
_CLASSES = ("03", "12")  # PCI's display controllers, and its processing accelerators
_BUILT_IN_BYTES = 2 << 30  # the most that a processor's own graphics usually sets aside


@dataclass(frozen=True)
class Load:
    """A card's use at one moment, by whomever."""

    memory: int  # bytes
    busy: float | None  # the share of the last moments in which a kernel ran; None where the card does not say
    is_exclusive: bool  # its compute mode admits one process only
    is_whole: bool = True  # false if `memory` is only the sum over the processes that are listed


class Gpus:
    """The cards that this worker may use. With no driver there are none, and `absence` says why."""

    def __init__(self) -> None:
        self.cards: list[Card] = []
        self.absence: str | None = None
        self.cuda: str | None = None  # the newest release that the driver supports
        self._handles: dict[str, Any] = {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and visible.strip() in ("", "-1"):
            self.absence = "CUDA_VISIBLE_DEVICES hides every GPU"
            return
        try:
            pynvml.nvmlInit()
            found = self._find(visible)
        except pynvml.NVMLError as error:
            if not _means_no_driver(error):
                raise MachineFault(
                    f"The NVIDIA driver is broken ({error}). See what nvidia-smi says; a reboot often mends it. "
                    f"To run on CPUs all the same, {_by_hand('')}"
                ) from None
            self.absence = "there is no NVIDIA driver"
            return
        self.cards = found if visible is None or not found else _select(found, visible)
        if not self.cards:
            self.absence = "the NVIDIA driver lists no GPU"
        with suppress(pynvml.NVMLError):
            release = pynvml.nvmlSystemGetCudaDriverVersion()
            self.cuda = f"{release // 1000}.{release % 1000 // 10}"

    def _find(self, visible: str | None) -> list[Card]:
        found, faults, split = [], [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if _is_split(handle):
                    split.append(str(index))
                else:
                    found.append(self._describe(index, handle))
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # a cgroup keeps that card for another job
                    faults.append(f"GPU {index} does not answer ({error})")
        if faults and not (visible and all(any(card.is_named(name) for card in found) for name in _names(visible))):
            others = ",".join(str(card.index) for card in found)
            raise MachineFault(
                f"{', '.join(faults)}. See what nvidia-smi says; a reboot often mends it."
                + (f" To use the other cards, {_by_hand(others)}" if found else "")
            )
        if split and (not found or any(name in split or name.startswith("MIG-") for name in _names(visible or ""))):
            raise MachineFault(
                f"GPU {', '.join(split)} is split by MIG, and labq books whole cards only. "
                "Start a worker by hand with whole cards in CUDA_VISIBLE_DEVICES, or with none to run on CPUs: "
                "CUDA_VISIBLE_DEVICES= celery -A workers worker -Q gpu"
            )
        return found

    def _describe(self, index: int, handle: Any) -> Card:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        self._handles[uuid] = handle
        memory = _memory(handle)
        return Card(index, uuid, _name(handle), memory[0] if memory else psutil.virtual_memory().total)

    def are_in_bus_order(self) -> bool:
        """Whether CUDA, told to count along the PCI bus, now gives each card the index that we know it by.

        NVML promises no order, and CUDA does not count a card that is lost or denied, nor a split one as it is.
        """
        try:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            uuids = dict(enumerate(map(pynvml.nvmlDeviceGetUUID, handles)))
            if any(map(_is_split, handles)) or any(uuids.get(card.index) != card.uuid for card in self.cards):
                return False
            if len(handles) == 1:
                return True
            places = [(info.domain, info.bus, info.device) for info in map(pynvml.nvmlDeviceGetPciInfo, handles)]
        except pynvml.NVMLError:
            return False
        return places == sorted(set(places))

    def read(self, ours: Collection[str]) -> list[Card]:
        """The cards as they are now. `ours` are the UUIDs on which a job of ours runs, or did a moment ago."""
        return [self._read(card, card.uuid in ours) for card in self.cards]

    def load(self, uuid: str) -> Load | None:
        """None if the card does not answer."""
        handle, busy, is_exclusive = self._handles[uuid], None, False
        with suppress(pynvml.NVMLError):
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        with suppress(pynvml.NVMLError):
            is_exclusive = pynvml.nvmlDeviceGetComputeMode(handle) != pynvml.NVML_COMPUTEMODE_DEFAULT
        with suppress(pynvml.NVMLError):
            if memory := _memory(handle):
                return Load(memory[1], busy, is_exclusive)
            return Load(sum(user.memory for user in _all_users(handle)), busy, is_exclusive, is_whole=False)
        return None

    def _read(self, card: Card, ours: bool) -> Card:
        handle = self._handles[card.uuid]
        try:
            memory, users = _memory(handle), _all_users(handle)
        except pynvml.NVMLError as error:
            return replace(card, unusable=f"does not answer ({error})")
        listed = sum(user.memory for user in users)
        used = memory[1] if memory else listed
        card = replace(card, used=used)
        with suppress(pynvml.NVMLError):
            card = replace(card, utilisation=pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED:
                return replace(card, unusable="has the compute mode Prohibited")
        # In a container NVML's pids are the host's. On a card of ours, a pid that we cannot see is presumably our job.
        others = [user for user in users if not (ours and _may_be_ours(user.pid))]
        unlisted = 0 if ours else max(0, used - listed)
        work = work_of(others, unlisted, card.utilisation)
        taken = unlisted + sum(user.memory for user in others)
        return replace(card, taken=taken, unusable=f"is busy with {work}" if work else None, is_busy=bool(work))


def _by_hand(visible: str) -> str:
    """A worker that starts on demand does not inherit this variable."""
    return f"start a worker by hand: `CUDA_VISIBLE_DEVICES={visible} celery -A workers worker -Q gpu`."


def _means_no_driver(error: pynvml.NVMLError) -> bool:
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return True
    # Clusters install the library on every node. It is a fault only where there is a card for it to drive.
    return error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_hardware()


def _has_nvidia_hardware() -> bool:
    return bool(_pci_cards(_NVIDIA))


def count_amd_cards() -> int:
    count = 0
    for device in _pci_cards(_AMD):
        with suppress(OSError, ValueError):
            count += int((device / "mem_info_vram_total").read_text()) > _BUILT_IN_BYTES
    return count


def _pci_cards(vendor: str) -> list[Path]:
    found = []
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            if (device / "vendor").read_text().strip() == vendor and (device / "class").read_text()[2:4] in _CLASSES:
                found.append(device)
    return found


def _names(visible: str) -> list[str]:
    return [name.strip() for name in visible.split(",") if name.strip()]


def _select(cards: list[Card], visible: str) -> list[Card]:
    chosen: dict[str, Card] = {}
    for name in _names(visible):
        matches = [card for card in cards if card.is_named(name)]
        if len(matches) != 1:
            known = ", ".join(f"{card.index} ({card.uuid})" for card in cards)
            raise BadInput(f"CUDA_VISIBLE_DEVICES names {name!r}, which is not one GPU. Choose from {known}.")
        chosen[matches[0].uuid] = matches[0]
    return list(chosen.values())


def _is_split(handle: Any) -> bool:
    """With MIG, a job would get one slice at most, and be booked as if it had the card."""
    with suppress(pynvml.NVMLError):  # most cards have no such mode
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _name(handle: Any) -> str:
    with suppress(UnicodeDecodeError):  # driver 555 gives garbage under WSL
        return str(pynvml.nvmlDeviceGetName(handle))
    return "NVIDIA GPU"


def _memory(handle: Any) -> tuple[int, int] | None:
    """Total and used bytes. None for a card that shares the host's memory, and gives an error or zeros."""
    # The first version of this call counts the driver's own reserve, 600 MiB on an idle H200, as used.
    for version in (pynvml.nvmlMemory_v2, None):
        try:
            info = pynvml.nvmlDeviceGetMemoryInfo(handle, version)
            return (info.total, info.used) if info.total else None
        except pynvml.NVMLError as error:
            if error.value not in _NOT_OFFERED:
                raise
    return None


def _all_users(handle: Any) -> list[User]:
    return list({user.pid: user for kind in ("Graphics", "Compute") for user in _users(handle, kind)}.values())


def _users(handle: Any, kind: str) -> list[User]:
    """The listed processes of a kind. Where there is no list, the card's used memory has to tell."""
    # On an old driver, the call without a version raises an error that is no NVMLError.
    for version in ("v3", "v2"):
        try:
            processes = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}")(handle)
            return [User(process.pid, process.usedGpuMemory or 0, kind == "Compute") for process in processes]
        except pynvml.NVMLError as error:
            if error.value not in (*_NOT_OFFERED, pynvml.NVML_ERROR_NO_PERMISSION):
                raise
    return []


def _may_be_ours(pid: int) -> bool:
    try:
        return any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return True
