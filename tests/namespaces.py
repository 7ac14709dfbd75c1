"""Hosts of their own, as network namespaces on one bridge that leads nowhere else. Needs root."""

import secrets
import subprocess
from contextlib import contextmanager

import pytest


def require(flag):
    """Skip where the kernel refuses a namespace: `-n` for a network's, `-m` for mounts."""
    if subprocess.run(["unshare", flag, "true"], capture_output=True).returncode:
        pytest.skip("needs root, outside a container that forbids namespaces")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Namespace:
    def __init__(self, name, address):
        self.name, self.address = name, address
        # Its host name is `localhost`, which resolves to a loopback address as a Debian host's own name does.
        self.prefix = ["ip", "netns", "exec", name, "unshare", "-u", "sh", "-c", 'hostname localhost; exec "$@"', "sh"]


@contextmanager
def network(count):
    """The first namespace holds the bridge, and the others are plugged into it."""
    require("-n")
    tag = secrets.token_hex(3)
    hosts = [Namespace(f"labq-{tag}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    try:
        for host in hosts:
            ip("netns", "add", host.name)
            if host is hosts[0]:
                ip("-n", host.name, "link", "add", "eth0", "type", "bridge")
            else:
                port = f"port{hosts.index(host)}"
                ip("-n", host.name, "link", "add", "eth0", "type", "veth", "peer", port, "netns", hosts[0].name)
                ip("-n", hosts[0].name, "link", "set", port, "master", "eth0", "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", host.name, "link", "set", interface, "up")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host.name], capture_output=True)
