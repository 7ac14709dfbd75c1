"""The HTTP side of `labq ui`: who may ask, and handing each question to a thread (see docs/explanation/security.md)."""

from __future__ import annotations

import asyncio
import errno
import getpass
import hashlib
import hmac
import ipaddress
import json
import logging
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

from tornado import httpserver, iostream, netutil, web

from labq.errors import BadInput, LabqError
from producers.commands.ui.questions import Questions
from producers.terminal.text import say
from results.page.encoding import encode
from results.page.rendering import live_page

logger = logging.getLogger("labq.ui")

DEFAULT_PORT = 8642

_THREADS = 6
_MAX_BODY_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; sandbox; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def serve(address: str, port: int | None) -> None:
    sockets, token = _listen(address, port), secrets.token_urlsafe(24)
    bound, port = sockets[0].getsockname()[:2]
    is_loopback = all(ipaddress.ip_address(each.getsockname()[0]).is_loopback for each in sockets)
    host = f"[{bound}]" if ":" in bound else bound
    if ipaddress.ip_address(bound).is_unspecified:
        host = socket.gethostname()
    names = {"localhost"}
    if not is_loopback:
        names |= {address.lower(), socket.gethostname().lower(), socket.getfqdn().lower()}

    async def run() -> None:
        pool = ThreadPoolExecutor(_THREADS)
        routes: Any = [("/", _Page), (r"/api/(\w+)", _Question)]
        app = web.Application(
            routes,
            default_handler_class=_Guarded,
            log_function=lambda handler: None,
            **{"token": token, "names": names, "pool": pool, "questions": Questions()},  # type: ignore[arg-type]
        )
        httpserver.HTTPServer(app, max_body_size=_MAX_BODY_BYTES).add_sockets(sockets)
        # A browser sends no part of an address after the #, so the token is in no log and goes to no other port.
        print(f"http://{host}:{port}/#token={token}", flush=True)
        if is_loopback:
            say(f"From another machine, first: ssh -L {port}:{host}:{port} {getpass.getuser()}@{socket.gethostname()}")
        else:
            say("Warning: the token and your runs cross the network in the clear. On loopback, ssh -L protects both.")
        say("Ctrl-C stops the page, and no run.")
        pool.submit(import_module, "scipy.special")  # or the first run to be opened would wait for it
        await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        asyncio.run(run())


def _listen(address: str, port: int | None) -> list[socket.socket]:
    try:
        return netutil.bind_sockets(DEFAULT_PORT if port is None else port, address or "127.0.0.1")
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) != errno.EADDRINUSE:
            why = getattr(error, "strerror", error)
            raise BadInput(f"Cannot listen on {address}: {why}. Check --address and --port.") from None
    if port is not None:
        raise BadInput(f"Port {port} is in use on {address}. Choose another with --port N, or leave that out.")
    return _listen(address, 0)


class _Guarded(web.RequestHandler):
    """Refuses a name that somebody else's DNS could point here, and a request that another site's page made."""

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        request = self.request
        if request.host_name not in self.settings["names"] and not _is_ip_address(request.host_name):
            self.refuse(403, "This page is not served under that host name. Use the address that `labq ui` printed.")
        elif request.headers.get("Origin", own := f"http://{request.host}") != own:
            self.refuse(403, "Requests from other pages are refused.")
        elif type(self) is _Guarded:
            self.refuse(404, "There is no such page.")

    def refuse(self, status: int, why: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.finish(encode({"error": why}))


def _is_ip_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host.strip("[]")))
    return False


class _Page(_Guarded):
    def get(self) -> None:
        page, policy = live_page()
        self.set_header("Content-Security-Policy", f"{policy}; frame-ancestors 'none'")
        self.finish(page)


class _Question(_Guarded):
    async def post(self, name: str) -> None:
        given = self.request.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(given, f"Bearer {self.settings['token']}".encode()):
            self.refuse(401, "Open the whole address that `labq ui` printed. Its token is new at each start.")
            return
        try:
            answer = await asyncio.wrap_future(self.settings["pool"].submit(self._answer, name))
        except (LabqError, OSError) as error:
            self.refuse(400, str(error))
        except Exception as error:
            logger.exception("Cannot answer %s", name)
            self.refuse(500, f"labq has a fault here ({type(error).__name__}). The terminal of `labq ui` has more.")
        else:
            with suppress(iostream.StreamClosedError):
                await (self._send_json(*answer) if isinstance(answer, tuple) else self._send_file(answer))

    def _answer(self, name: str) -> tuple[bytes, str] | BinaryIO:
        try:
            arguments = json.loads(self.request.body or "{}")
        except (ValueError, RecursionError):
            raise BadInput("The request is no JSON.") from None
        answer: bytes | BinaryIO = self.settings["questions"].answer(name, arguments)
        return (answer, hashlib.sha256(answer).hexdigest()[:24]) if isinstance(answer, bytes) else answer

    async def _send_json(self, text: bytes, version: str) -> None:
        self.set_header("X-Version", version)
        if self.request.headers.get("X-Version") == version:
            self.set_status(204)  # the page has this answer already
            await self.finish()
        else:
            self.set_header("Content-Type", "application/json")
            await self.finish(text)

    async def _send_file(self, file: BinaryIO) -> None:
        """Whatever it holds, a browser takes it for bytes to save."""
        self.set_header("Content-Type", "application/octet-stream")
        self.set_header("Content-Disposition", "attachment")
        with file:
            while chunk := await asyncio.wrap_future(self.settings["pool"].submit(file.read, _CHUNK_BYTES)):
                self.write(chunk)
                await self.flush()
