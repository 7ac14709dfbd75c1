"""Handing a message to a mail server (see docs/howto/mail.md)."""

from __future__ import annotations

import base64
import copy
import ipaddress
import smtplib
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from email.headerregistry import Address
from email.message import EmailMessage
from typing import Any

from broker.mail_check import MailStatus
from labq.errors import LabqError
from labq.model.spec import Mail
from labq.model.text import shorten

TIMEOUT_S = 20  # for each reply but one
# For the reply to the message itself, as RFC 5321 4.5.3.2.6 asks. A server that scans the mail has it by then.
ACCEPT_TIMEOUT_S = 600

_PORTS = {"implicit": 465, "starttls": 587, "none": 25}
_TLS_OF_PORT = {465: "implicit", 587: "starttls"}
_TLS_WORDS = {**{word: word for word in _PORTS}, "ssl": "implicit", "false": "none", "off": "none"}
_WRONG_NAME = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH


class MailError(LabqError):
    """The mail did not reach everybody. It is `temporary` if the same try may work later."""

    def __init__(self, cause: str, remedy: str = "", *, temporary: bool = False) -> None:
        super().__init__(cause, remedy)
        self.temporary = temporary


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    tls: str | None  # None: STARTTLS if the server offers it
    username: str | None
    password: str | None = field(repr=False)
    sender: str
    is_from_config: bool

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def setting(self, key: str) -> str:
        """A setting's name in the place that this server came from."""
        return f"mail.{key}" if self.is_from_config else f"LABQ_SMTP_{key.upper()}"


def choose_server(mail: Mail, environ: Mapping[str, str]) -> Server:
    """The config's server or the environment's. A mixture would send the lab's password to whatever a config names."""
    given = mail if mail.host else _from_environment(mail.to, environ)
    if not given.host:
        raise MailError("no mail server is known. Set mail.host in the config, or LABQ_SMTP_HOST for the consumer.")
    port = given.port or _PORTS[given.tls or ("implicit" if given.username else "none")]
    own_address = given.username if "@" in (given.username or "") else None
    sender = given.sender or own_address or f"labq <{_address(mail.to[0]).addr_spec}>"
    tls = given.tls or _TLS_OF_PORT.get(port)
    server = Server(given.host, port, tls, given.username, given.password, sender, is_from_config=given is mail)
    if bool(server.username) != bool(server.password):
        cause = f"a login needs both {server.setting('username')} and {server.setting('password')}."
        raise MailError(cause, "Set both, or neither.")
    return server


def deliver(message: EmailMessage, mail: Mail, environ: Mapping[str, str]) -> None:
    """Try once to send `message` to `mail.to`. Raises `MailError`, whose text never holds the password."""
    server = choose_server(mail, environ)
    with _session(server, environ) as session:
        refused = session.send_message(_addressed(message, mail, server))
        with suppress(OSError):  # the mail is accepted, and another try would send it twice
            session.quit()
    if refused:
        raise MailError(f"{server} refused {_refusals(refused, server)}. The other recipients have the mail.")


def examine_server(mail: Mail | None, environ: Mapping[str, str]) -> MailStatus:
    """For `labq doctor`."""
    if not (mail and mail.host) and not environ.get("LABQ_SMTP_HOST"):
        return MailStatus()
    try:
        server = choose_server(mail or Mail(["doctor@localhost"]), environ)
        with _session(server, environ):
            return MailStatus(True, f"{server} answers" + (" and accepts the login." if server.username else "."))
    except MailError as error:
        return MailStatus(False, error.cause, error.remedy)


@contextmanager
def _session(server: Server, environ: Mapping[str, str]) -> Iterator[smtplib.SMTP]:
    """A connection that is secured and logged in. What goes wrong with it, in the block too, becomes a `MailError`."""
    try:
        context = _ssl_context(environ)
        with closing(_connect(server, context)) as session:
            _secure(session, server, context)
            _log_in(session, server)
            yield session
    except (OSError, ValueError) as error:
        raise _explain(error, server) from None


def _from_environment(to: list[str], environ: Mapping[str, str]) -> Mail:
    host, port, username, sender, tls = (
        environ.get(f"LABQ_SMTP_{key}", "").strip() or None for key in ("HOST", "PORT", "USERNAME", "FROM", "TLS")
    )
    if host and ("/" in host or "@" in host or host.count(":") == 1):  # not quoted, as a URL may hold a password
        raise MailError("LABQ_SMTP_HOST must be a host name alone.", "The port goes in LABQ_SMTP_PORT.")
    if port and not (port.isdecimal() and 0 < int(port) < 65536):
        raise MailError(f"LABQ_SMTP_PORT is {port!r}.", "Use a number from 1 to 65535.")
    if tls and tls.lower() not in _TLS_WORDS:
        raise MailError(f"LABQ_SMTP_TLS is {tls!r}.", "Use implicit, starttls or none, or leave it to follow the port.")
    password = environ.get("LABQ_SMTP_PASSWORD") or None
    return Mail(to, host, int(port) if port else None, username, password, sender, tls and _TLS_WORDS[tls.lower()])


def _addressed(message: EmailMessage, mail: Mail, server: Server) -> EmailMessage:
    message = copy.deepcopy(message)
    message["From"] = _address(server.sender)
    message["To"] = [_address(text) for text in mail.to]
    if mail.sender and not server.is_from_config:
        message["Reply-To"] = _address(mail.sender)
    return message


def _address(text: str) -> Address:
    """`me@lab.org` or `Name <me@lab.org>`. Whatever the name holds, it stays one name."""
    name, _, rest = text.rpartition("<")
    user, at, domain = rest.rstrip("> ").rpartition("@")
    if not at:
        raise MailError(f"{text!r} is not a mail address.")
    return Address(shorten(name, 100).strip('" ').replace("=?", "= ?"), user.strip(), domain)


def _ssl_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    """The system's authorities, and those that `environ` names: it may be a submitter's, not this process's."""
    context = ssl.create_default_context()
    if path := environ.get("SSL_CERT_FILE"):
        with suppress(OSError):  # as OpenSSL does. If the file mattered, verification fails and names the variable
            context.load_verify_locations(path)
    return context


class _Session(smtplib.SMTP):
    def data(self, msg: Any) -> tuple[int, bytes]:
        assert self.sock
        self.sock.settimeout(ACCEPT_TIMEOUT_S)
        reply = super().data(msg)
        self.sock.settimeout(TIMEOUT_S)
        return reply


class _TlsSession(_Session, smtplib.SMTP_SSL):
    pass


def _connect(server: Server, context: ssl.SSLContext) -> smtplib.SMTP:
    if server.tls == "implicit":
        return _TlsSession(server.host, server.port, timeout=TIMEOUT_S, context=context)
    return _Session(server.host, server.port, timeout=TIMEOUT_S)


def _secure(session: smtplib.SMTP, server: Server, context: ssl.SSLContext) -> None:
    session.ehlo_or_helo_if_needed()
    if server.tls in ("implicit", "none"):
        return
    if session.has_extn("starttls"):
        session.starttls(context=context)
        session.ehlo_or_helo_if_needed()
    elif server.tls == "starttls":
        raise MailError(
            f"{server} does not offer STARTTLS.", f"Check {server.setting('port')} and {server.setting('tls')}."
        )


def _log_in(session: smtplib.SMTP, server: Server) -> None:
    if not server.username or not server.password:
        return
    if not _is_private(session.sock):
        raise MailError(
            f"the connection to {server} is not encrypted, so the password was not sent.",
            f"Use port 465 or 587, or leave out {server.setting('username')} if the server needs no login.",
        )
    if not session.has_extn("auth"):
        remedy = f"Leave out {server.setting('username')} and the password."
        if server.tls == "none" and session.has_extn("starttls"):  # most servers offer a login only after that
            remedy = f"Set {server.setting('tls')} to starttls."
        raise MailError(f"{server} offers no login.", remedy)
    if (server.username + server.password).isascii():
        session.login(server.username, server.password)
        return
    # smtplib logs in with ASCII only, though AUTH PLAIN is defined for UTF-8.
    code, reply = session.docmd("AUTH", "PLAIN " + _base64(f"\0{server.username}\0{server.password}"))
    if code != 235:
        raise smtplib.SMTPAuthenticationError(code, reply)


def _is_private(connection: socket.socket | None) -> bool:
    if isinstance(connection, ssl.SSLSocket):
        return True
    return connection is not None and ipaddress.ip_address(connection.getpeername()[0]).is_loopback


def _explain(error: OSError | ValueError, server: Server) -> MailError:
    check_port = f"Check {server.setting('port')} and {server.setting('tls')}."
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = "Name the authority that signed it in SSL_CERT_FILE"
        if error.verify_code in _WRONG_NAME:
            remedy = f"Set {server.setting('host')} to the name in the certificate"
        if server.tls is None and not server.username:
            remedy += f", or set {server.setting('tls')} to none"
        return MailError(
            f"the certificate of {server} is not trusted ({error.verify_message.rstrip('.')}).", f"{remedy}."
        )
    if isinstance(error, ssl.SSLError) and not isinstance(error, (ssl.SSLEOFError, ssl.SSLZeroReturnError)):
        return MailError(f"{server} does not speak TLS as expected ({error.reason}).", check_port)
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        may_pass = any(code < 500 for code, _ in error.recipients.values())
        return MailError(f"{server} refused {_refusals(error.recipients, server)}.", temporary=may_pass)
    if isinstance(error, smtplib.SMTPResponseException):
        reply = f"({error.smtp_code} {_quote(error.smtp_error, server)})"
        if isinstance(error, smtplib.SMTPAuthenticationError):
            text, remedy = f"refused the login of {server.username}", f"Check {server.setting('password')}."
        elif error.smtp_code == 530:
            text, remedy = "wants a login or TLS", f"Check {server.setting('username')} and {server.setting('tls')}."
        elif isinstance(error, smtplib.SMTPSenderRefused) and error.smtp_code != 552:  # MAIL FROM also tells the size
            text, remedy = f"refused mail from {error.sender}", f"Check {server.setting('from')}."
        else:
            text, remedy = "refused the mail", ""
        return MailError(f"{server} {text} {reply}.", remedy, temporary=400 <= error.smtp_code < 500)
    cause = _quote(getattr(error, "strerror", None) or str(error), server)
    if isinstance(error, smtplib.SMTPServerDisconnected):
        return MailError(f"{server} stopped answering ({cause}).", check_port, temporary=True)
    if isinstance(error, (smtplib.SMTPException, ValueError)):
        return MailError(f"the mail could not be given to {server}: {cause}")
    return MailError(f"{server} cannot be reached ({cause}).", temporary=True)


def _refusals(refused: Mapping[str, tuple[int, bytes]], server: Server) -> str:
    return ", ".join(f"{address} ({code} {_quote(reply, server)})" for address, (code, reply) in refused.items())


def _quote(reply: bytes | str, server: Server) -> str:
    """A server's words on one line. Some repeat the command that they refuse, which may be the login."""
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
    if password := server.password:
        for secret in (_base64(f"\0{server.username}\0{password}"), _base64(password), password):
            text = text.replace(secret, "***")
    return shorten(text, 300)


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="surrogateescape")).decode()
