"""Putting labq on a host, with nothing there but a shell and some Python 3."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess
from typing import IO, Protocol

import labq
from broker.remote.environments.interpreter import survey_interpreter
from broker.remote.environments.manifest import READY, Manifest
from broker.remote.environments.parts import Changed, Shipment
from broker.remote.environments.survey import own_facts, survey_labq
from broker.remote.layout import HostPaths
from labq.errors import MachineFault
from labq.model.codec import Json

_MARK = "labq-install:"  # a login may print, too
_MODULES = ("manifest", "probe", "relocate", "build", "installer")  # each after those that it imports
_LOADER = """\
import json, sys, types
request = json.loads(sys.stdin.buffer.readline().decode())
for name, text in request["modules"]:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(text, name, "exec"), vars(module))
print(sys.argv[1] + json.dumps(module.install(request, sys.stdin.buffer)))
"""
_PYTHONS = ["python3", *(f"python3.{minor}" for minor in range(15, 5, -1)), "python", "/usr/libexec/platform-python"]


class Run(Protocol):
    """Runs a script in sh on the host, as `Connection.run` does."""

    def __call__(
        self, command: str, *, send: Callable[[IO[bytes]], object] | None = None
    ) -> CompletedProcess[bytes]: ...


def install_labq(run: Run, paths: HostPaths, say: Callable[[str], object], python: str | None = None) -> str:
    """Returns a Python on the host that can run a worker. Raises MachineFault.

    `python` is the environment that the user named there. It serves where no copy can, if it has this release.
    """
    manifest, shipment = survey_labq()
    folder = paths.environments / manifest.name
    ready, own = shlex.quote(str(folder / READY)), str(folder / "bin" / "python")
    if not run(f"test -f {ready} && test -x {shlex.quote(own)} && touch {ready}").returncode:
        return own
    say(f"installing labq {labq.__version__} in {paths.environments}")
    if not (refusal := _install(run, paths, manifest, shipment, python)):
        return own
    check = f"import labq, workers.worker; assert labq.__version__ == {labq.__version__!r}"
    if python and not run(shlex.join([python, "-I", "-c", check])).returncode:
        return python
    raise MachineFault(f"labq cannot be put on the host: {refusal}")


def _install(run: Run, paths: HostPaths, manifest: Manifest, shipment: Shipment, python: str | None) -> str | None:
    """Returns why it cannot be done. A command's input goes one way, so each says what the next must bring."""
    pythons = shlex.join([*_PYTHONS, *filter(None, [python])])
    is_usable = shlex.quote("import sys; sys.exit(sys.version_info < (3, 6))")
    loader = shlex.quote(_LOADER)
    none = json.dumps({"refusal": "it has no Python 3.6 or later on its PATH. Install one, or name it with --python."})
    command = (
        f'for p in {pythons}; do "$p" -c {is_usable} 2>/dev/null </dev/null && exec "$p" -I -c {loader} {_MARK}; done; '
        f"cat >/dev/null; echo {shlex.quote(_MARK + none)}"
    )
    modules = [
        (f"{__package__}.{name}", Path(__file__).with_name(f"{name}.py").read_text("utf-8")) for name in _MODULES
    ]
    request: Json = {"modules": modules, "root": str(paths.environments), "manifest": manifest, "keys": []}
    interpreter = None
    for _ in range(4):  # a first look, the interpreter's list, its files, and labq's
        is_interpreter = interpreter and request["keys"] == [part.key for part in interpreter.parts]
        try:
            done = run(
                command, send=partial(_send, request, interpreter if interpreter and is_interpreter else shipment)
            )
        except Changed as error:
            return f"{error} changed on the hub meanwhile. Try again."
        _, found, text = done.stdout.decode(errors="replace").rpartition(_MARK)
        if not found:
            return done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {done.returncode}."
        answer = json.loads(text.partition("\n")[0])
        if "keys" not in answer:
            return str(answer["refusal"]) if answer else None
        request["keys"] = answer["keys"]
        if not answer["keys"]:
            interpreter = survey_interpreter(own_facts())
            request["interpreter"] = interpreter.parts
    return f"what was sent to {paths.environments} vanished. Try again."


def _send(request: Json, shipment: Shipment, stream: IO[bytes]) -> None:
    stream.write(json.dumps(request).encode() + b"\n")
    if request["keys"]:
        shipment.send(request["keys"], stream)
