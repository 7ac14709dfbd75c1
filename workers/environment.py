"""The environment that a job starts with."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

from broker import settings
from broker.hosts import Booking
from labq.files import replacing
from labq.model.attempt import Secrets

_NOT_INHERITED = (
    # Whoever knows these can run code on every worker, or send mail as the lab.
    *settings.BROKER_VARIABLES,
    "CELERY_BROKER_READ_URL",
    "CELERY_BROKER_WRITE_URL",
    "CELERY_RESULT_BACKEND",
    "LABQ_SMTP_PASSWORD",
    "FLOWER_BASIC_AUTH",
    # These describe the worker or the submitter's session, and not the job.
    settings.ON_DEMAND_VARIABLE,
    settings.BATCH_VARIABLE,
    settings.HUB_VARIABLE,
    "LABQ_DEBUG",
    # Lightning, JAX and many scripts take these to mean that srun has started their ranks.
    *(f"SLURM_{name}" for name in ("NTASKS", "NPROCS", "NTASKS_PER_NODE", "PROCID", "LOCALID", "NODEID", "GTIDS")),
)
_BUS_ORDER = "PCI_BUS_ID"
_PYTHONS = ("python", "python3")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# Renderers go by EGL's list of the host's cards, and take one index: PyBullet, MuJoCo and dm_control, pyrender.
EGL_VARIABLES = ("EGL_VISIBLE_DEVICES", "MUJOCO_EGL_DEVICE_ID", "EGL_DEVICE_ID")
SET_FOR_EACH_JOB = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", *_THREADS, *EGL_VARIABLES)


def job_environment(secrets: Secrets, booking: Booking, own: dict[str, str], gpu_names: str | None) -> dict[str, str]:
    """`own` has the variables that were filled in for this job."""
    inherited = os.environ if secrets.base_env is None else secrets.base_env
    passwords = _passwords(secrets)
    env = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED and value not in passwords}
    env = env | secrets.env | own | egl_device(secrets, booking, 0)
    # torch takes MKL's number over OpenMP's, so a user who set either one has chosen for both.
    threads = next((env[name] for name in _THREADS if name in env), str(booking.threads))
    return dict.fromkeys(_THREADS, threads) | env | card_variables(booking, env, gpu_names)


def card_variables(booking: Booking, env: dict[str, str], gpu_names: str | None) -> dict[str, str]:
    """Indexes wherever they are sure to name the booked cards, since much code calls int() on CUDA_VISIBLE_DEVICES."""
    uuids = ",".join(booking.cards)
    variables = {"LABQ_GPU_UUIDS": uuids, "CUDA_VISIBLE_DEVICES": uuids}
    if booking.in_bus_order and gpu_names != "uuid" and env.get("CUDA_DEVICE_ORDER", _BUS_ORDER) == _BUS_ORDER:
        variables |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, booking.indexes)), "CUDA_DEVICE_ORDER": _BUS_ORDER}
    return variables


def egl_device(secrets: Secrets, booking: Booking, local_rank: int) -> dict[str, str]:
    """A rank's card, in those of the renderers' variables that neither the config nor the submitter's shell sets."""
    if not booking.indexes:
        return {}
    chosen = {*(secrets.base_env or ()), *secrets.env, *secrets.job_env}
    index = booking.indexes[local_rank % len(booking.indexes)]
    return {name: str(index) for name in EGL_VARIABLES if name not in chosen}


def path_with(python: str, path: str, run_dir: Path) -> str:
    """A PATH on which `python` and `python3` are this one, and its environment's programs come first."""
    if _leads_to(python, path):
        return path
    folder = Path(python).parent
    is_environment = any(os.path.exists(folder.with_name(name)) for name in ("pyvenv.cfg", "conda-meta") if folder.name)
    if is_environment:  # not a folder like /usr/bin, which would hide the user's own
        path = f"{folder}{os.pathsep}{path}"
        if _leads_to(python, path):
            return path
    with open(python, "rb") as file:
        if file.read(2) == b"#!":  # a wrapper may itself call `python`, and would then call itself
            return path
    scripts = run_dir / f".python-{hashlib.sha256(os.fsencode(python)).hexdigest()[:8]}"
    scripts.mkdir(exist_ok=True)
    for name in _PYTHONS:
        if not (scripts / name).exists():
            with replacing(scripts / name, binary=True) as script:  # a link would lose a virtual environment
                script.write(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n'))
                os.fchmod(script.fileno(), 0o755)
    return f"{scripts}{os.pathsep}{path}"


def _leads_to(python: str, path: str) -> bool:
    found = (shutil.which(name, path=path) for name in _PYTHONS)
    return all(it and os.path.dirname(it) == os.path.dirname(python) and os.path.samefile(it, python) for it in found)


def _passwords(secrets: Secrets) -> set[str]:
    """They may also stand under a name of the user's, as with `password: ${SMTP_PASSWORD}`."""
    broker = unquote(urlsplit(settings.broker_url() or "").password or "")
    own = secrets.mail.password if secrets.mail else None
    return set(filter(None, [broker, own, os.environ.get("LABQ_SMTP_PASSWORD")]))
