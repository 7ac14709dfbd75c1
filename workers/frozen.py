"""Where a job would notice that it runs in a frozen copy: keeping its tools from harm, and explaining a failure."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from labq.model.handover import is_anothers
from labq.model.paths import RunPaths
from workers.launch import Launch

# Before each command, `uv run` and `pixi run` install the project as editable. From a frozen copy, that would point
# the user's own environment at the copy.
_NO_INSTALL = {".venv": {"UV_NO_SYNC": "1"}, ".pixi": {"PIXI_NO_INSTALL": "true"}}
_MODULE = re.compile(r"No module named '(\w+)")
_PATH = re.compile(r"""'([^']*/[^']*)'|"([^"]*/[^"]*)"|([^\s'":]*/[^\s'":,]*)""")


def environment_guards(launch: Launch) -> dict[str, str]:
    guards = _no_installs(launch)
    if launch.source and not any(os.path.exists(each / ".git") for each in (launch.source, *launch.source.parents)):
        guards["GIT_CEILING_DIRECTORIES"] = str(launch.run_dir.parent)  # the run may lie in some other repository
    if "GIT_CONFIG_COUNT" not in launch.env and is_anothers(run := RunPaths(launch.run_dir)):  # which git distrusts
        trusted = [os.path.realpath(path) for path in (launch.cwd, run.src, launch.job.path)]
        guards["GIT_CONFIG_COUNT"] = str(len(trusted))
        for number, path in enumerate(trusted):
            guards |= {f"GIT_CONFIG_KEY_{number}": "safe.directory", f"GIT_CONFIG_VALUE_{number}": path}
    return guards


def _no_installs(launch: Launch) -> dict[str, str]:
    """Only for an environment that exists. One that a job creates in the copy is its own, and has to be filled."""
    names = set(_linked_environments(RunPaths(launch.run_dir).src, launch.run_key))
    is_active = "--active" in " ".join(launch.argv or ()).split()
    named = launch.env.get("VIRTUAL_ENV" if is_active else "UV_PROJECT_ENVIRONMENT")
    if named and os.path.exists(launch.cwd / named):
        names.add(".venv")
    return {variable: value for name in names for variable, value in _NO_INSTALL[name].items()}


@lru_cache(maxsize=64)
def _linked_environments(src: Path, run_key: str) -> list[str]:
    """`run_key` is only for the cache, since a resume may freeze the source anew."""
    return [
        name
        for folder, folders, files in os.walk(src)
        if "pyproject.toml" in files or "pixi.toml" in files
        for name in _NO_INSTALL
        if name in folders and os.path.islink(f"{folder}/{name}")
    ]


def missed_above(lines: Iterable[str], cwd: Path, original: Path) -> str | None:
    """If a failed job's last lines name something that it would have found above its project: that, and the remedy."""
    real_cwd = os.path.realpath(cwd)
    for line in lines:
        modules = [f"{'../' * up}{name}{end}" for name in _MODULE.findall(line) for up in (1, 2) for end in ("", ".py")]
        paths = [os.path.join(real_cwd, "".join(match)) for match in _PATH.findall(line.replace("\0", ""))]
        missing = [os.path.relpath(path, real_cwd) for path in paths if not os.path.lexists(path)]
        for place in (*modules, *missing):
            up, found = place.split("/").count(".."), os.path.normpath(original / place)
            if 0 < up < len(original.parents) and os.path.exists(found) and not os.path.exists(cwd / place):
                top = original.parents[up - 1]
                return (
                    f"Jobs run in a frozen copy of {original.name}/, from which {place} is not found. Set `source: "
                    f"{top}`, and begin the command with `env -C {shlex.quote(str(original.relative_to(top)))}`."
                )
    return None
