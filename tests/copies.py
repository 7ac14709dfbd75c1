"""A hub and a host on one machine, for copying environments: a plain socket and a shell stand for the link."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from broker.records import RunEntry
from broker.remote.environments.serving import Environments
from broker.remote.layout import Posting, RemoteHost
from broker.remote.wire import Hub, Server
from labq.model.attempt import Secrets
from labq.model.spec import Plan, Resources, Stage
from workers.environment import path_with
from workers.remote.environment import environment_for
from workers.warm.parents import RUNNER


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def site_of(python):
    return next(Path(python).parents[1].glob("lib/python3.*/site-packages"))


def install(site, name, version="1", tag="py3-none-any", files=None):
    files = files or {f"{name}/__init__.py": f"version = {version!r}"}
    for old in site.glob(f"{name}-*.dist-info"):
        old.rename(site / f"{name}-{version}.dist-info")
    for place, text in files.items():
        write(site / place, text, 0o755 if text.startswith("#!") else 0o644)
    write(site / f"{name}-{version}.dist-info/WHEEL", f"Tag: {tag}\n")
    write(site / f"{name}-{version}.dist-info/RECORD", "".join(f"{place},,\n" for place in files))


def shell(path):
    """`run` for a host with this PATH. Its `commands` are those that it was given."""

    def run(command, *, send=None):
        run.commands.append(command)
        with tempfile.TemporaryFile() as given:
            if send:
                send(given)
            given.seek(0)
            return subprocess.run(["/bin/sh", "-c", command], stdin=given, capture_output=True, env={"PATH": path})

    run.commands = []
    return run


class Pair:
    """`hub` holds all of the hub's files, and `sent` the keys of the parts that were asked for."""

    def __init__(self, root, socket):
        self.hub, self.host = root / "hub", root / "the host"
        self.project, self.src = self.hub / "project", self.host / "src"
        for folder in (self.project, self.src):
            folder.mkdir(parents=True)
        self.entries, self.sent, self.told = {}, [], []
        self.handlers = Environments(self.entries.get).handlers()
        self.send = self.handlers["environment_parts"]
        self.handlers["environment_parts"] = lambda call: self.sent.extend(call.args["keys"]) or self.send(call)
        self._server, self._socket = Server(socket, "gpu1", self.handlers), str(socket)
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def submit(self, python, command=("python",), env=None, packages=None, **stage):
        stage = Stage(command=list(command), **{"resources": Resources(gpus=0), **stage})
        name = str(len(self.entries))
        write(self.hub / name / "run.json", json.dumps({"packages": packages or {}}))
        for copy in (self.hub / name / "src", self.src):
            for path in self.project.rglob("*.py"):
                if ".venv" not in path.parts:
                    write(copy / path.relative_to(self.project), path.read_text())
        base = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(self.hub / "home"), **(env or {})}
        plan = Plan("x", str(self.project), str(python), {"main": stage})
        self.entries[name] = RunEntry(name, "me", self.hub / name, plan, secrets=Secrets(base_env=base))
        return self.entries[name]

    def environment(self, entry, named=None, trim=int):
        posting = Posting("hub", RemoteHost("gpu1", str(self.host), named), self._socket)
        return environment_for(
            replace(entry, secrets=Secrets()), self.src, Hub(self._socket), posting, self.told.append, trim
        )

    def job(self, environment, line):
        """What a shell line prints on the host, while the hub's files are out of sight."""
        env = {"LABQ_SOURCE": str(self.project), "LABQ_FROZEN": str(self.src), **environment.variables}
        env["PYTHONPATH"] = f"{RUNNER / 'startup'}:{env['PYTHONPATH']}".rstrip(":")
        env["PATH"] = path_with(environment.python, env["PATH"], self.host)
        hidden = self.hub.rename(self.hub.with_name("hidden"))
        try:
            done = subprocess.run(line, shell=True, env=env, cwd=self.src, capture_output=True, text=True)
        finally:
            hidden.rename(self.hub)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()
