"""The hub's Python itself, for a host that has none like it."""

from __future__ import annotations

import os
import re
import subprocess

from broker.remote.environments.parts import Files, Shipment, file_at, walk
from labq.model.codec import Json

_UNUSED = re.compile(r"site-packages|dist-packages|test|idlelib|ensurepip|config-.*|sitecustomize\.py")
# These belong with the host's own loader.
_GLIBC = re.compile(r"lib(c|m|dl|rt|util|pthread|resolv|anl|mvec)\.so")


def survey_interpreter(facts: Json) -> Shipment:
    """Its program, standard library, headers and shared libraries, laid out below python/ as they are on the hub."""
    base, stdlib = os.path.realpath(facts["base"]), facts["stdlib"]
    name = "python" + facts["machine"]["version"].rpartition(".")[0]
    program = os.path.join(base, "bin", name)
    files: Files = {f"python/bin/{name}": file_at(program if os.path.exists(program) else facts["executable"])}
    files |= walk(
        stdlib,
        f"python/{os.path.relpath(stdlib, base)}",
        lambda entry: os.path.dirname(entry.path) == stdlib and bool(_UNUSED.fullmatch(entry.name)),
    )
    if os.path.isdir(headers := os.path.join(base, "include", os.path.basename(facts["headers"]))):
        files |= walk(headers, f"python/include/{os.path.basename(headers)}")  # torch.compile needs them
    compiled = [file.path for place, file in files.items() if place.endswith(".so") or place.startswith("python/bin/")]
    listed = subprocess.run(["ldd", *compiled], capture_output=True, errors="surrogateescape").stdout
    for library, path in set(re.findall(r"^\s+([^/\s]+) => (/.*) \(0x", listed, re.MULTILINE)):
        if not _GLIBC.match(library):
            # uv's and conda's find their own by a relative path. A distribution's are used only where a host has none.
            is_own = base != "/usr" and os.path.realpath(path).startswith(f"{base}/")
            files[f"python/{'lib' if is_own else 'system'}/{library}"] = file_at(path)
    return Shipment({"python": files})
