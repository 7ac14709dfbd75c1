"""The environment of a run's jobs, as digests from which no value can be guessed."""

from __future__ import annotations

import hmac
import json
import os
import secrets
from contextlib import suppress

from broker import cluster, settings
from labq.model.shell import VOLATILE
from producers.planning.variables import SECRET_NAME
from producers.submission import Submission


class Signer:
    """Digests under a key that only the user can read. A run directory may be read by anyone."""

    def __init__(self, *, creates: bool) -> None:
        self._key = secrets.token_bytes(32)  # without a stored one, nothing compares equal
        path = settings.host_home().parent / "reuse-key"
        with suppress(OSError):
            if creates and not path.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(self._key)
        with suppress(OSError):
            self._key = path.read_bytes() or self._key

    def __call__(self, data: object) -> str:
        return hmac.digest(self._key, json.dumps(data, sort_keys=True).encode(), "sha256").hex()[:16]


def job_variables(submission: Submission) -> dict[str, object]:
    """Those that may bear on a result. Only on the local cluster and through Slurm does a job inherit the shell's."""
    shell = os.environ if cluster.is_local() or submission.slurm else {}
    inherited: dict[str, object] = {name: it for name, it in shell.items() if not VOLATILE.fullmatch(name)}
    if cards := shell.get("CUDA_VISIBLE_DEVICES"):  # a job gets its own, so only their number matters
        inherited["CUDA_VISIBLE_DEVICES"] = len(cards.split(","))
    return {**inherited, **submission.env, **submission.job_env}


def env_digest(submission: Submission) -> str:
    """Of the config's `env`, without its secrets. Empty if there is none."""
    env = {name: it for name, it in {**submission.env, **submission.job_env}.items() if not SECRET_NAME.fullmatch(name)}
    return Signer(creates=True)(env) if env else ""
