"""A network namespace with nothing but loopback. Some peers listen on every interface, with no password."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

import psutil

_INSIDE = "BENCH_IN_NAMESPACE"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def enter():
    """Run this program again in a new namespace, if one can be made. Returns whether this process is in one."""
    if os.environ.pop(_INSIDE, None):
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return is_sealed()
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        if subprocess.run(["unshare", flags, "true"], capture_output=True).returncode == 0:
            os.execvpe("unshare", ["unshare", flags, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})
    return False


def is_sealed():
    return set(psutil.net_if_addrs()) >= {"lo"} and not any(
        address.family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        if name != "lo"
        for address in addresses
    )
