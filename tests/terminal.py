"""An interactive bash on a real pseudo-terminal, as a user has it."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
from contextlib import suppress

from tests.waiting import wait_until


class Terminal:
    def __init__(self, lab):
        self._master, slave = os.openpty()
        self._unread = self.shown = ""
        self.resize(24, 200)
        self.bash = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
            cwd=lab.dir,
            env=lab._env({"PS1": "ready> ", "TERM": "dumb", "HISTFILE": "/dev/null"}),
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        os.close(slave)
        self.expect("ready> ")

    def press(self, keys):
        os.write(self._master, keys.encode())

    def type(self, line):
        self.press(f"{line}\n")

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, pattern):
        """Wait for this, after what was expected last."""

        def found():
            while select.select([self._master], [], [], 0)[0]:
                text = os.read(self._master, 65536).decode(errors="replace")
                self._unread += text
                self.shown += text
            return re.search(pattern, self._unread)

        try:
            match = wait_until(found, repr(pattern), 40)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.shown}") from None
        self._unread = self._unread[match.end() :]
        return match

    def exit_code(self):
        self.expect("ready> ")
        self.type("echo code=$?")
        return int(self.expect(r"code=(\d+)\s+ready> ")[1])

    def close(self):
        with suppress(OSError):
            master, self._master = self._master, -1
            os.close(master)
        self.bash.wait(30)
