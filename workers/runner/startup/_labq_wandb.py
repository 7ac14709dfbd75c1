"""In the jobs of a W&B sweep file: what a script gives to `wandb.log` or to its summary also goes to `labq.log`.

It waits for the script's own import of wandb, so a process that has none pays nothing.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _report(values: Any, step: Any = None) -> None:
    from labq import injob

    if hasattr(values, "items") and (numbers := injob.flatten(values)[0]):  # images and tables are W&B's alone
        injob.log(numbers, step=step)


def _listen(owner: type, name: str, hear: Callable[..., None]) -> None:
    from functools import wraps

    method = getattr(owner, name)

    @wraps(method)
    def heard(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        hear(*arguments, **keywords)
        return result

    setattr(owner, name, heard)


def _patch_run(module: ModuleType) -> None:
    _listen(module.Run, "log", lambda data, step=None, *_, **__: _report(data, step))


def _patch_summary(module: ModuleType) -> None:
    _listen(module.Summary, "update", lambda d: _report(d))  # `summary[key] = value` comes this way too


PATCHES = {"wandb.sdk.wandb_run": _patch_run, "wandb.sdk.wandb_summary": _patch_summary}


class Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in PATCHES:
            return None
        from _frozen_importlib_external import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.loader:  # each module has a loader of its own
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, Finder())
