"""What an interpreter says of itself. `ask` runs this file's text in it."""

import sys

if __name__ == "__main__":  # a project's own json.py must not be taken for Python's
    sys.path[:] = [entry for entry in sys.path if entry]

import json
import os
import re
import site
import subprocess
import sysconfig
from typing import Any, Dict, List, Optional

_MARK = "labq-probe:"  # start-up hooks may print
# Parts of the standard library that need a shared library, or that a distribution packs apart.
_OPTIONAL = ("ssl", "ctypes", "sqlite3", "zlib", "bz2", "lzma", "decimal", "pyexpat", "multiprocessing", "unittest")


def machine() -> Dict[str, Any]:
    try:
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    except (ValueError, OSError):
        glibc = ""
    return {
        "version": "{}.{}.{}".format(*sys.version_info),
        "abi": sysconfig.get_config_var("EXT_SUFFIX"),
        "platform": f"{os.uname().sysname} on {os.uname().machine}",
        "glibc": glibc,
    }


def _versions(folders: List[str]) -> Dict[str, str]:
    found: Dict[str, str] = {}
    for folder in filter(os.path.isdir, folders):
        for entry in sorted(os.listdir(folder)):
            match = re.fullmatch(r"([^-]+)-([^-]+)(-.*)?\.(dist|egg)-info", entry)
            if match:
                found.setdefault(re.sub(r"[_.]+", "-", match.group(1)).lower(), match.group(2))
    return found


def _torch(folders: List[str]) -> Optional[Dict[str, str]]:
    """Its version, and the releases of CUDA and so on that it was built for, without the seconds of an import."""
    for folder in folders:
        path = os.path.join(folder, "torch", "version.py")
        if os.path.isfile(path):
            with open(path) as file:
                return dict(re.findall(r"""^(\w+)[^=\n]*= *['"](.*)['"]""", file.read(), re.MULTILINE))
    return None


def _describe() -> Dict[str, Any]:
    sites = {os.path.realpath(each) for each in [*site.getsitepackages(), site.getusersitepackages()]}
    stdlib = os.path.dirname(os.path.realpath(os.__file__))
    finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
    path = [each for each in sys.path if os.path.isabs(each)]
    return {
        "machine": machine(),
        "executable": sys.executable,
        "prefix": sys.prefix,
        "base": sys.base_prefix,
        "stdlib": stdlib,
        "headers": sysconfig.get_config_var("INCLUDEPY"),
        "sites": [each for each in path if os.path.realpath(each) in sites],
        "added": path[min([i for i, each in enumerate(path) if os.path.realpath(each) in sites] or [len(path)]) :],
        "editable": {name: place for each in finders for name, place in getattr(each, "MAPPING", {}).items()},
        "packages": _versions(path),
        "torch": _torch(path),
        "modules": [name for name in _OPTIONAL if _loads(name)],
    }


def _loads(module: str) -> bool:
    try:
        __import__(module)
    except ImportError:
        return False
    return True


def clean_environment(env: Dict[str, str]) -> Dict[str, str]:
    return {name: value for name, value in env.items() if name not in ("PYTHONPATH", "PYTHONHOME")}


def ask(python: str, env: Dict[str, str], cwd: str = "/") -> Dict[str, Any]:
    """Raises ValueError with the reason if it does not run."""
    with open(__file__, encoding="utf-8") as file:
        argv = [python, "-c", file.read()]
    try:
        done = subprocess.run(
            argv, env=clean_environment(env), cwd=cwd, input=b"", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise ValueError(error.strerror) from None
    said, found, answer = done.stdout.decode(errors="replace").rpartition(_MARK)
    if not found:
        raise ValueError((said + answer).strip().rpartition("\n")[2] or f"exit code {done.returncode}")
    return dict(json.loads(answer.partition("\n")[0]))


if __name__ == "__main__":
    print(_MARK + json.dumps(_describe()))
