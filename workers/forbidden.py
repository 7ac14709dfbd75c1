"""Telling when a job failed only because the worker's account may not read something of its submitter's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from labq.model.accounts import Account

_NAME = re.compile(r"""['"‘]([^'"’]+)['"’]|([^\s'":]+): Permission denied""")  # noqa: RUF001


def forbidden_read(lines: Iterable[str], cwd: Path, run_dir: Path) -> str | None:
    """If a failed job's last lines name such a file: that, and the remedy."""
    denied = [line.replace("\0", "") for line in lines if "Permission denied" in line]
    with suppress(OSError):
        if not denied or run_dir.stat().st_uid == os.getuid():
            return None
        me = Account.of(os.getuid())
        for name in ("".join(match) for line in denied for match in _NAME.findall(line)):
            if me.is_kept_from(path := Path(os.path.realpath(cwd / name))):
                remedy = me.to_read([path])
                return f"{me.name}, the worker's account, may not read {path}: {remedy}, then `labq resume`"
    return None
