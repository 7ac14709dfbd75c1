"""Unix accounts of their own, for tests and benchmarks that run as root.

    with Accounts("ada", "bob", umask=0o077) as accounts:
        ada = accounts["ada"]
        ada.run("labq", "grid", "sweep.yaml")    # in her home, with her own uid, umask and local cluster

The kernel knows them as it knows any account. Their names are in a copy of /etc/passwd that only their own processes
see, in a mount namespace, so the machine is left as it was. There they also see this Python and this checkout, even if
those lie in root's home, and nothing else of that home.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from tests.waiting import wait_until

GROUP = "labq-test"  # that all belong to, besides a group of their own
_NEEDED = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, Path(__file__).parents[1])}


def are_possible():
    return os.geteuid() == 0 and not subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode


class Account:
    """`prefix` is the command that runs another as this account."""

    def __init__(self, name, uid, home, prefix, env):
        self.name, self.uid, self.home, self.prefix = name, uid, home, prefix
        self.env = {"HOME": str(home), "USER": name, "LOGNAME": name, **env}
        self.children = []

    def write(self, name, text):
        """As she would, with her umask. `name` is taken from her home."""
        path = self.home / name
        self.run("sh", "-c", 'mkdir -p "$(dirname "$1")" && cat > "$1"', "sh", path, input=textwrap.dedent(text))
        return path

    def run(self, *argv, code=0, cwd=None, input="", timeout=150, **env):
        options = self._options(argv, cwd, env)
        done = subprocess.run(**options, input=input, capture_output=True, text=True, timeout=timeout)
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def spawn(self, *argv, cwd=None, **env):
        """Start a process in a session of its own. `.log` is the file with its output."""
        log = self.home.with_name(f"{self.name}-{len(self.children)}.log")
        with open(log, "ab") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            child = subprocess.Popen(**self._options(argv, cwd, env), **streams, start_new_session=True)
        child.log = log
        self.children.append(child)
        return child

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.uids().real == self.uid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def _options(self, argv, cwd, env):
        env = {name: str(value) for name, value in (self.env | env).items() if value is not None}
        return {"args": [*self.prefix, *map(str, argv)], "cwd": cwd or self.home, "env": env}


class Accounts(dict):
    """By name. `root` is a folder that all may read, `gid` is GROUP's, and `env` is given to all."""

    def __init__(self, *names, umask=0o022, **env):
        self.root = Path(tempfile.mkdtemp(prefix="accounts-"))
        self.root.chmod(0o755)
        self.gid = 1_000_000 + 100 * secrets.randbelow(10_000_000)  # far above any of the machine's own
        uids = {name: self.gid + 1 + number for number, name in enumerate(names)}
        users = [f"{name}:x:{uid}:{uid}::{self.root / name}:/bin/sh" for name, uid in uids.items()]
        groups = [f"{GROUP}:x:{self.gid}:{','.join(names)}", *(f"{name}:x:{uid}:" for name, uid in uids.items())]
        mounts = [self._extended("passwd", users), self._extended("group", groups), *self._openings()]
        script = "; ".join([*(shlex.join(["mount", "-n", "--rbind", *each]) for each in mounts), f"umask {umask:03o}"])
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {"PATH": path, "LANG": "C.UTF-8", "LABQ_LOCKS": self.root / "locks", "CUDA_VISIBLE_DEVICES": "", **env}
        (self.root / "locks").mkdir()
        (self.root / "locks").chmod(0o1777)  # as /dev/shm is
        for name, uid in uids.items():
            (home := self.root / name).mkdir()
            home.chmod(0o777 & ~umask)
            os.chown(home, uid, uid)
            become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={self.gid}"]
            prefix = ["unshare", "-m", "sh", "-ec", f'{script}; exec "$@"', "sh", *become]
            self[name] = Account(name, uid, home, prefix, env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        def all_gone():
            left = [process for account in self.values() for process in account.processes()]
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            return not left

        for child in (child for account in self.values() for child in account.children):
            child.kill()
            child.wait()
        wait_until(all_gone, "the accounts' processes to die")
        shutil.rmtree(self.root)

    def _extended(self, name, lines):
        (copy := self.root / name).write_text("\n".join([*Path("/etc", name).read_text().splitlines(), *lines, ""]))
        copy.chmod(0o644)
        return str(copy), f"/etc/{name}"

    def _openings(self):
        """Mounts that put, in place of each closed folder, an open one with only what is needed of it."""
        inner, outer = [], {}
        for path in sorted(_NEEDED):
            if closed := next((each for each in reversed(path.parents) if not each.stat().st_mode & 0o001), None):
                stand_in = outer.setdefault(closed, self.root / f"open-{len(outer)}")
                (target := stand_in / path.relative_to(closed)).mkdir(parents=True, exist_ok=True)
                for folder in (stand_in, *stand_in.rglob("*")):
                    folder.chmod(0o755)
                inner.append((str(path), str(target)))
        return [*inner, *((str(stand_in), str(closed)) for closed, stand_in in outer.items())]
