"""What a run's jobs can import from outside the project: installed packages, and folders of code."""

from __future__ import annotations

import glob
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from producers.probing import output_of
from producers.source.entries import is_within
from producers.source.provenance import PATIENCE_S
from producers.submission import Submission

# Start-up hooks may print, so the answer is fenced. setuptools keeps the places of an editable install in a module.
_ASK = r"""
import sys
finders = [module for name, module in list(sys.modules.items()) if name.startswith('__editable__')]
places = [place for each in finders for place in getattr(each, 'MAPPING', {}).values()]
places += [place for each in finders for group in getattr(each, 'NAMESPACES', {}).values() for place in group]
sys.stdout.write('\0'.join(['', sys.version, sys.base_prefix] + sys.path + places + ['']))
"""


@dataclass(frozen=True)
class Installed:
    version: str | None  # None if the interpreter did not answer
    packages: dict[str, list[str]]  # by name: each copy's version, and when it was installed
    folders: list[str]  # of editable installs and PYTHONPATH, whose files change under the same version


def installed(submission: Submission, environments: Iterable[str], programs: Iterable[str]) -> Installed:
    """For the run's interpreter, these environments, and those that these programs belong to."""
    plan, env = submission.plan, os.environ | submission.env
    if parts := submission.job_env.get("PYTHONPATH"):
        env["PYTHONPATH"] = "".join(plan.source if index % 2 else part for index, part in enumerate(parts))
    answer = output_of([plan.python, "-c", _ASK], Path(plan.source), env, PATIENCE_S) or ""
    if len(fields := answer.split("\0")[1:-1]) < 2:
        return Installed(None, {}, [])
    version, base, *path = fields
    if not plan.python_on_path:  # a shell script then finds another
        programs = [*programs, *filter(None, (shutil.which(it, path=env.get("PATH")) for it in ("python", "python3")))]
    tops = {*environments, *(os.path.dirname(os.path.dirname(it)) for it in programs if "/bin/" in it)}
    patterns = ("lib/python*/site-packages", "envs/*/lib/python*/site-packages")
    sites = {it for it in path if it.endswith("-packages")}
    sites |= {it for top in tops for pattern in patterns for it in glob.glob(f"{glob.escape(top)}/{pattern}")}
    folders = {it for it in path if os.path.isabs(it) and it not in sites and not it.startswith(f"{base}/lib")}
    packages = defaultdict(list)
    for site in sorted(set(map(os.path.realpath, sites))):
        with suppress(OSError), os.scandir(site) as entries:
            for entry in (it for it in entries if it.name.endswith((".dist-info", ".egg-info", ".egg-link", ".pth"))):
                packages[entry.name.partition("-")[0]].append(f"{entry.name} {entry.stat().st_mtime_ns}")
                project = _editable_project(entry.path)
                if project and not any(is_within(it, [project]) for it in folders):
                    folders.add(project)
    real = {os.path.realpath(it if os.path.exists(it) else f"{it}.py") for it in folders}  # a lone module has no suffix
    outside = sorted(it for it in real if os.path.exists(it) and not Path(it).is_relative_to(plan.source))
    return Installed(version, {name: sorted(copies) for name, copies in packages.items()}, outside)


def _editable_project(metadata: str) -> str | None:
    """The folder of an editable install, unless setuptools made it, and so the interpreter has named its places."""
    site, name = os.path.split(metadata)
    if os.path.exists(f"{site}/__editable__.{name.removesuffix('.dist-info')}.pth"):
        return None
    with suppress(OSError, ValueError, LookupError, TypeError), open(f"{metadata}/direct_url.json", "rb") as file:
        origin = json.load(file)
        if origin["dir_info"]["editable"]:
            return str(unquote(urlsplit(origin["url"]).path))
    return None
