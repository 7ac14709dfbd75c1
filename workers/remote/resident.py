"""What a hub runs on a host to describe it, and to start and stop its worker there."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace

from broker import ondemand, settings
from broker.remote import layout
from broker.remote.layout import Posting
from labq.errors import BadInput, LabqError
from labq.files import write_text
from labq.model import codec

_PROFILE_S = 15
_STOP_S = 30
_LOOK_S = 0.2
_MARK = "labq-environment-begins"
_FROM_HUB = (settings.HUB_VARIABLE, "LABQ_BROKER", "LABQ_HOME", "LABQ_LEASE_S", "LABQ_IDLE_S")
# A login may be adopted by a Slurm job, whose id would give each connection another LABQ_HOME.
_UNWANTED = ("SLURM_JOB_ID", "CELERY_BROKER_URL", "SSH_AUTH_SOCK")


def _enter_login_environment(posting: Posting) -> None:
    """sshd runs a command without the profile, in which people load modules and set LABQ_SLOTS or their proxies."""
    # Given on its input, since csh takes -l only as its one argument. A file, since a profile may start a daemon.
    with tempfile.TemporaryFile() as output, suppress(OSError, subprocess.TimeoutExpired):
        script = f"echo {_MARK}; exec /usr/bin/env -0\n".encode()
        shell, home = os.environ.get("SHELL", "/bin/sh"), os.path.expanduser("~")
        subprocess.run(
            [shell, "-l"], input=script, stdout=output, stderr=subprocess.DEVNULL, cwd=home, timeout=_PROFILE_S
        )
        output.seek(0)
        for pair in os.fsdecode(output.read()).partition(f"{_MARK}\n")[2].split("\0"):
            name, _, value = pair.partition("=")
            if name and name not in _FROM_HUB:
                os.environ[name] = value
    for name in _UNWANTED:
        os.environ.pop(name, None)
    if posting.host.gpu_ids is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(posting.host.gpu_ids)


def offer(posting: Posting) -> None:
    # Imported here, as `attend` is on the way to the first job.
    from broker.hosts import Host
    from workers.gpus import Gpus, count_amd_cards
    from workers.machine import usable_cores, usable_memory

    _enter_login_environment(posting)
    try:
        gpus, cores = Gpus(), usable_cores()
    except BadInput as error:
        sys.exit(str(error).replace("CUDA_VISIBLE_DEVICES", "--gpu-ids") if posting.host.gpu_ids else str(error))
    host = Host("", "", [], cores, settings.slots(cores), gpus.cards, memory=usable_memory())
    print(codec.dumps(replace(host, cuda=gpus.cuda, amd_cards=count_amd_cards())))


def attend(posting: Posting) -> None:
    """Start the worker unless it runs, and stay until it or the hub's session ends."""
    worker, note = ondemand.worker(), ondemand.private_home() / "worker.started-with"
    wanted = f"{sys.executable}\n{os.environ[settings.HUB_VARIABLE]}"
    if not worker.pid():
        _enter_login_environment(posting)
        write_text(note, wanted)
        cards = os.environ.get("CUDA_VISIBLE_DEVICES")  # `ensure` drops it from a daemon's environment
        visible = [] if cards is None else [f"CUDA_VISIBLE_DEVICES={cards}"]
        node = "celery@" + re.sub(r"[^\w.-]", "-", posting.host.name)  # for Flower; hosts' own names may be the same
        ondemand.Process(worker.name, ("env", *visible, *worker.argv, "-n", node)).ensure()
    elif note.read_text(encoding="utf-8") not in (wanted, ""):
        # It has another release or other options, and leaves after its jobs. A second signal would stop those.
        write_text(note, "")
        worker.stop(0)
    pid = worker.pid()
    print(f"labq-worker {pid or 0}", flush=True)
    while pid and worker.pid() == pid:
        if select.select([sys.stdin], [], [], _LOOK_S)[0]:
            return
    print(worker.last_log_line(), file=sys.stderr)


def stop(grace_s: float) -> None:
    worker = ondemand.worker()
    if not worker.stop(grace_s + _STOP_S, signal.SIGQUIT) and not worker.stop(_STOP_S, signal.SIGKILL):
        sys.exit("it outlives SIGKILL")


def main(verb: str, *arguments: str) -> None:
    posting = layout.posting()
    assert posting
    for name in _UNWANTED:
        os.environ.pop(name, None)
    try:
        if verb == "stop":
            stop(float(arguments[0]))
        else:
            {"offer": offer, "attend": attend}[verb](posting)
    except (LabqError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
