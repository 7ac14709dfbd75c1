"""The network between one worker and Redis: a TCP proxy on loopback that can fail in the ways of a real one."""

import select
import socket
import threading
import time
from contextlib import suppress

MODES = (
    "reset",  # connections are closed at once, and so are new ones
    "stall",  # bytes wait, and arrive when it heals
    "deaf",  # requests arrive and their replies are lost; connections are closed when it heals
    "forget",  # as when a host reboots: a connection is dead, which the worker learns only when it next sends
)


class Link:
    def __init__(self, redis_port):
        self.mode = None
        self.swallowed = 0  # calls of the ledger that went into a forgotten connection
        self._target = ("127.0.0.1", redis_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, worker):
        with worker, suppress(OSError):
            with socket.create_connection(self._target) as redis:
                is_forgotten = self._carry(worker, redis)
            while is_forgotten and (data := worker.recv(1 << 16)) and self.mode:
                self.swallowed += b"EVALSHA" in data

    def _carry(self, worker, redis):
        """Pass bytes on until the connection ends. Says whether it ends unknown to the worker."""
        for each in (worker, redis):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        has_gap = False
        while True:
            ready = select.select([worker, redis], [], [], 0.1)[0]
            while (mode := self.mode) == "stall":
                time.sleep(0.05)
            if mode in ("reset", "forget") or (has_gap and mode != "deaf"):
                return mode == "forget"
            for source in ready:
                if not (data := source.recv(1 << 16)):
                    return False
                if source is redis and mode == "deaf":
                    has_gap = True
                else:
                    (redis if source is worker else worker).sendall(data)
