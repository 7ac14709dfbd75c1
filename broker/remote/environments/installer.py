"""The host's end of bootstrap.py."""

import glob
import os
import shutil
import time
from contextlib import suppress
from typing import IO, Any, Callable, Dict, List

from broker.remote.environments.build import Source, build
from broker.remote.environments.manifest import READY, Part, Unfit, manifest_from, parts_from

_KEPT_S = 86400.0  # how long another release stays after its last start


class _Needs(Exception):
    """With the keys of parts, or with none for the list of the interpreter's."""


class _Input(Source):
    def __init__(self, request: Dict[str, Any], stream: IO[bytes]) -> None:
        self._request, self._stream = request, stream

    def interpreter(self) -> List[Part]:
        if "interpreter" not in self._request:
            raise _Needs
        return parts_from(self._request["interpreter"])

    def fetch(self, parts: List[Part], receive: Callable[[IO[bytes]], None]) -> None:
        keys = [part.key for part in parts]
        if keys != self._request["keys"]:
            raise _Needs(*keys)
        receive(self._stream)


def install(request: Dict[str, Any], stream: IO[bytes]) -> Dict[str, Any]:
    try:
        build(request["root"], manifest_from(request["manifest"]), _Input(request, stream), lambda _: None)
    except _Needs as needs:
        return {"keys": needs.args}
    except Unfit as error:
        return {"refusal": str(error)}
    finally:
        while stream.read(1 << 16):  # so that the hub's write does not fail
            pass
    _remove_unused_releases(request["root"])
    return {}


def _remove_unused_releases(root: str) -> None:
    commands = b""
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        with suppress(OSError), open(path, "rb") as file:
            commands += file.read()
    for ready in glob.glob(os.path.join(glob.escape(root), "labq-*", READY)):
        folder = os.path.dirname(ready)
        if time.time() - os.path.getmtime(ready) > _KEPT_S and os.fsencode(folder) not in commands:
            os.unlink(ready)
            shutil.rmtree(folder, ignore_errors=True)
