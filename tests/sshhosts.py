"""Hosts for a Lab, each a real sshd behind a relay on loopback that can delay, stall or cut its connections.

    gpu1 = ssh_hosts.start("gpu1")          # the fixture; `ssh_hosts.lab` is the `local` one
    local.labq("host", "add", "gpu1")

A plain host is this account with another HOME, and sees the hub's files. An `isolated` one needs root: it has a
network, a host name, a /tmp and an account of its own, sees none of the hub's files, and reaches only its like.
"""

import getpass
import json
import os
import queue
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from broker.remote.ssh import digest
from tests import namespaces
from tests.lab import MARK
from tests.waiting import wait_until

ACCOUNT, UID = "ada", 47001  # on an isolated host
_CHECKOUT = Path(__file__).resolve().parents[1]
_MOST_ISOLATED = 4


class Relay:
    """Gives each connection to a server of its own, as inetd does.

    `mode` is None, "down" (connections are closed, and so are new ones) or "stall" (bytes wait, as when a hub sleeps).
    """

    def __init__(self, serve, delay_s=0.0):
        self.mode, self.delay_s = None, delay_s  # the delay is that of a round trip
        self.connections = 0  # so far
        self.is_bypassed = False  # then sshd gets new connections itself, at full speed and with no faults
        self._serve, self._open = serve, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Close the connections that are open. New ones are served."""
        for each in list(self._open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def down(self):
        self.mode = "down"
        self.cut()

    def stall(self):
        self.mode = "stall"

    def heal(self):
        self.mode = None

    def close(self):
        self.down()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._listener.accept()[0]], daemon=True).start()

    def _connect(self, client):
        self.connections += 1
        if self.is_bypassed:
            with client:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return self._serve(client).wait()
        near, far = socket.socketpair()
        with client, near:
            with far:
                if self.mode == "down":
                    return
                server = self._serve(far)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open |= {client, near}
            back = threading.Thread(target=self._carry, args=[near, client], daemon=True)
            back.start()
            self._carry(client, near)
            back.join()
            self._open -= {client, near}
        server.wait()

    def _carry(self, source, target):
        under_way = queue.Queue(256)

        def take():
            with suppress(OSError):
                while data := source.recv(1 << 18):
                    under_way.put((time.monotonic() + self.delay_s / 2, data))
            under_way.put(None)

        threading.Thread(target=take, daemon=True).start()
        for due, data in iter(under_way.get, None):
            while (left := due - time.monotonic()) > 0 or self.mode == "stall":
                time.sleep(left if left > 0 else 0.05)
            with suppress(OSError):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class SshHost:
    """`dir` is the host's own folder as the test sees it, and `inside` is the same as the host sees it.

    Likewise `home` and `home_inside`. `address` is an isolated host's, by which the others reach it.
    The `common` folder of all hosts and the test, in which a job can say what it does, is at `common_inside`.
    """

    def __init__(self, hosts, name, namespace, delay_s, room, shell, password, env, sshd):
        self.name, self.lab, self._hosts = name, hosts.lab, hosts
        self.dir = self.inside = hosts.dir / name
        self.home = self.home_inside = self.dir / "home"
        self.home.mkdir(parents=True)
        self.common_inside = hosts.common
        self.user, self.address, self._enter = getpass.getuser(), None, []
        shutil.copy(hosts.dir / "host_key", self.dir)
        shutil.copy(hosts.dir / "key.pub", self.dir / "authorized_keys")
        if namespace:
            self._isolate(namespace, room, password)
        self.env = {MARK: self.lab.mark, "HOME": self.home_inside, "LABQ_SLOTS": 2}
        self.env |= {"LABQ_LOCKS": "/dev/shm" if namespace else self.dir / "locks", **env}
        self.options = {
            "HostKey": self.inside / "host_key",
            "AuthorizedKeysFile": "none" if password else self.inside / "authorized_keys",
            "PasswordAuthentication": "yes" if password else "no",
            "KbdInteractiveAuthentication": "no",
            "KexAlgorithms": "curve25519-sha256",
            "StrictModes": "no",
            "UsePAM": "no",
            "PermitUserRC": "no",
            "ForceCommand": f'cd && SHELL={shell} exec {shell} -c "$SSH_ORIGINAL_COMMAND"',
            **sshd,
        }
        self.relay = Relay(self._serve, delay_s)

    def _isolate(self, namespace, room, password):
        self.user, self.address, self.namespace = ACCOUNT, namespace.address, namespace
        self.inside, self.home_inside = Path("/mnt"), Path("/home", ACCOUNT)
        self.common_inside = self.inside / "common"
        (self.dir / "common").mkdir()
        hashed = _output("openssl", "passwd", "-6", password).strip() if password else "*"
        account = f"{ACCOUNT}:{hashed}:{UID}:{UID}::{self.home_inside}:/bin/sh\n"
        (self.dir / "passwd").write_text(Path("/etc/passwd").read_text() + account)
        (self.dir / "tmp").mkdir()
        (self.dir / "tmp").chmod(0o1777)
        lent = self._hosts.lent.items()
        hubs = (_CHECKOUT, Path(sys.prefix), Path(sys.base_prefix), Path.home(), self.lab.root)
        hidden = {"/home", "/dev/shm"} | {f"/{path.parts[1]}" for path in hubs} - {"/usr", "/tmp", "/mnt"}
        home = f"-t tmpfs -o size={room} tmpfs" if room else "--bind /mnt/home"
        steps = [
            f"mount --bind {shlex.quote(str(self.dir))} /mnt",
            f"mount --bind {shlex.quote(str(self._hosts.common))} {self.common_inside}",
            *(f"mkdir /mnt/{name}; mount --bind -o ro {shlex.quote(path)} /mnt/{name}" for name, path in lent),
            "cd /",
            *(f"mount -t tmpfs tmpfs {path}" for path in sorted(hidden)),
            "mount --bind /mnt/tmp /tmp",
            "mount --bind /mnt/passwd /etc/passwd",
            f"mkdir {self.home_inside}",
            f"mount {home} {self.home_inside}",
            f"chown {UID}:{UID} {self.home_inside}",
            f"hostname {self.name}",
            "touch /mnt/ready",
            "exec sleep infinity",
        ]
        holder = self.lab.spawn("ip", "netns", "exec", namespace.name, "unshare", "-mu", "sh", "-ec", "\n".join(steps))
        wait_until(lambda: (self.dir / "ready").exists() or holder.poll() is not None, "a host's namespaces")
        assert holder.poll() is None, holder.log.read_text()
        self._enter = ["nsenter", "-t", str(holder.pid), "-m", "-n", "-u"]
        if room:
            self.home = Path(f"/proc/{holder.pid}/root{self.home_inside}")

    def _serve(self, connection):
        """`env` and `options` are read for each connection, so a test may change them."""
        variables = " ".join(f'"{name}={value}"' for name, value in self.env.items())
        flags = [f"-o{name}={value}" for name, value in {**self.options, "SetEnv": variables}.items()]
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert sshd, "these tests need sshd; `make test-all` installs it"
        argv = [*self._enter, sshd, "-i", "-f", "/dev/null", "-E", self.inside / "sshd.log", *flags]
        return subprocess.Popen(argv, stdin=connection, stdout=connection, env={MARK: self.lab.mark}, cwd="/")

    def run(self, command, code=0):
        """Run a shell command there through a connection of its own, and return its output."""
        return self.lab.run(*shlex.split(self._hosts.command), self.name, command, code=code).stdout

    def processes(self, words=""):
        """Those of its logins, with these words in their command line."""
        found = []
        for process in self.lab.running(words):
            with suppress(Exception):
                if process.environ().get("SSH_HOST_UNDER_TEST") == self.name:
                    found.append(process)
        return found


class SshHosts:
    """Sets the Lab's LABQ_SSH. `command` is that, for a test that connects from its own process."""

    def __init__(self, lab):
        self.lab, self.dir = lab, lab.root / "ssh"
        self.common = self.dir / ".common"
        self.common.mkdir(parents=True)
        self.common.chmod(0o777)
        self.lent = {}  # name -> a folder of the hub's, that isolated hosts which start later can read in /mnt
        self._stack, self._namespaces = ExitStack(), None
        for key in ("key", "host_key"):
            _output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.dir / key)
        (self.dir / "known_hosts").write_text(f"under-test {(self.dir / 'host_key.pub').read_text()}")
        self.config = self.dir / "config"
        # A name that no test has started leads nowhere, and is not looked up.
        self._defaults = (
            f"Host *\n ProxyCommand false\n IdentityFile {self.dir / 'key'}\n IdentitiesOnly yes\n IdentityAgent none\n"
            f" HostKeyAlias under-test\n UserKnownHostsFile {self.dir / 'known_hosts'}\n"
        )
        self.config.write_text(self._defaults)
        self.command = lab.env["LABQ_SSH"] = shlex.join(["ssh", "-F", str(self.config)])
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)

    def start(self, name, *, isolated=False, delay_s=0.0, room=None, shell="/bin/sh", password=None, env=(), sshd=()):
        """`room` is the size of its home, such as "200m"; that and `password` need `isolated`.

        `env` is added to its logins' variables, and `sshd` to the server's options.
        """
        if isolated and self._namespaces is None:
            namespaces.require("-m")
            self._namespaces = self._stack.enter_context(namespaces.network(_MOST_ISOLATED))[:]
        env = {"SSH_HOST_UNDER_TEST": name, **dict(env)}
        namespace = self._namespaces.pop(0) if isolated else None
        host = SshHost(self, name, namespace, delay_s, room, shell, password, env, dict(sshd))
        self._stack.callback(host.relay.close)
        entry = f"Host {name}\n HostName 127.0.0.1\n Port {host.relay.port}\n User {host.user}\n ProxyCommand none\n"
        self.config.write_text(entry + self.config.read_text())
        return host

    def spare_namespace(self):
        """One more on the isolated hosts' network."""
        return self._namespaces.pop(0)

    def close(self):
        self._stack.close()
        self.lab.close()
        for registry in self.lab.root.glob("home/*/hosts.json"):  # sockets lie in /tmp, where their paths are short
            hub = json.loads(registry.read_text())["hub"]
            for folder in Path("/tmp").glob(f"labq-{hub}-*"):
                shutil.rmtree(folder, ignore_errors=True)
        for home in self.lab.root.glob("home/*"):
            shutil.rmtree(f"/tmp/labq-{os.getuid()}-{digest(str(home / 'links'))}", ignore_errors=True)
        for log in self.dir.glob("*/home/**/worker.log"):  # shown if the test fails
            print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}")


def _output(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout
