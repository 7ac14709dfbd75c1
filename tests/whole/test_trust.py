"""A guarded broker works, and no secret gets out. The ACL is the one in docs/explanation/security.md."""

import json
import re
import socket
import stat
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
import redis
import trustme

from tests.flower import Flower
from tests.jobs import states
from tests.lab import free_port
from tests.smtp import SmtpServer
from tests.waiting import wait_until

SECRET = "hush0"  # in every password, and the same when percent-encoded
PASSWORD = f"{SECRET}/@#redis"
PAGE = (Path(__file__).resolve().parents[2] / "docs/explanation/security.md").read_text()
ACL = re.search(r"^user labq on >PASSWORD (.*)$", PAGE, re.MULTILINE)[1]

NOSY = """
    import os, sys
    for name in sorted(os.environ, key=lambda name: name.startswith(("LABQ", "FLOWER", "CELERY"))):
        print(name, len(os.environ[name]) if name == "TOKEN" else os.environ[name])
    sys.exit(sys.argv[1] == "2")
"""


def start_guarded(lab, settings, url):
    """A Redis with these settings, which are in a file so that no listing shows them."""
    (conf := lab.root / "redis.conf").write_text(f"bind 127.0.0.1\nappendonly yes\nsave ''\n{settings}")
    server = lab.spawn("redis-server", conf, cwd=lab.root)
    lab.env["LABQ_BROKER"] = url

    def answers():
        assert server.poll() is None, server.log.read_text()
        with suppress(redis.ConnectionError):
            return lab.ledger.redis.ping()

    wait_until(answers, "Redis to answer")


def with_tls_and_acl(lab):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(lab.root / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(lab.root / "redis.pem")
    has_channel_rules = "v=6.0." not in lab.run("redis-server", "--version").stdout
    acl = ACL if has_channel_rules else re.sub(r"resetchannels |&\S+ ", "", ACL)  # as the page advises
    settings = f"""
        port 0
        tls-port {port}
        tls-cert-file redis.pem
        tls-key-file redis.pem
        tls-auth-clients no
        user default off
        user admin on >admin +@all
        user labq on >{PASSWORD} {acl}
    """
    place = f"127.0.0.1:{port}/0?ssl_ca_certs={lab.root}/ca.pem"
    start_guarded(lab, settings, f"rediss://labq:{quote(PASSWORD, safe='')}@{place}")
    return redis.Redis.from_url(f"rediss://admin:admin@{place}")


def with_password(lab):
    port = free_port()
    start_guarded(
        lab, f"port {port}\nrequirepass {PASSWORD}", f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/3"
    )
    return lab.ledger.redis


def with_socket_and_password(lab):
    place = lab.root / "s"
    settings = f"port 0\nunixsocket {place}\nrequirepass {PASSWORD}"
    start_guarded(lab, settings, f"redis+socket://:{quote(PASSWORD, safe='')}@{place}")
    return lab.ledger.redis


@pytest.mark.parametrize(
    "guard",
    [
        with_tls_and_acl,
        *(pytest.param(each, marks=pytest.mark.heavy) for each in (with_password, with_socket_and_password)),
    ],
)
def test_all_works_behind_a_guarded_broker_and_no_secret_gets_out(local, guard):
    admin = guard(local)
    with SmtpServer("starttls", ("lab", f"{SECRET}-mail")) as server:
        local.env |= {**server.environ, "FLOWER_BASIC_AUTH": f"lab:{SECRET}-flower"}
        local.env |= {"MY_REDIS": PASSWORD, "MY_SMTP": server.login[1]}
        worker = local.spawn("celery", "-A", "workers", "worker", "-Q", "gpu", "-l", "debug", cwd=local.root)
        flower = Flower(local, FLOWER_BASIC_AUTH=local.env["FLOWER_BASIC_AUTH"], FLOWER_INSPECT_TIMEOUT="2000")
        local.wait_for(worker)
        local.write("job.py", NOSY)
        mail = {"to": "me@lab.org", **server.settings, "password": "${MY_SMTP}"}
        local.config(command="python job.py {x}", grid={"x": [1, 2]}, mail=mail, env={"TOKEN": "${MY_TOKEN}"})
        local.start_consumer()
        said = [local.labq("grid", "sweep.yaml", code=1, MY_TOKEN=f"{SECRET}-token"), local.labq("doctor", code=0)]
        assert states(local.results()) == ["succeeded", "failed"]
        seen = {"mail": server.wait_for_mail().text, "commands": "".join(each.stdout + each.stderr for each in said)}
    assert "LABQ_JOB_DIR" in seen["mail"]  # it quotes the job's environment

    def inspected():
        workers = json.loads(flower.ask("/api/workers?refresh=1")[1])
        return next((name for name, about in workers.items() if {"conf", "stats"} <= about.keys()), None)

    name = wait_until(inspected, "Flower to inspect the worker", 60)
    task = flower.wait_for("x-2", "FAILURE")
    for page in ("/workers", f"/worker/{name}", "/api/workers", "/broker", "/metrics", f"/task/{task['uuid']}"):
        status, seen[page] = flower.ask(page)
        assert status == 200, page
    assert "broker_url" in seen[f"/worker/{name}"]
    assert json.loads(flower.ask("/api/queues/length")[1]) == {"active_queues": [{"name": "gpu", "messages": 0}]}
    for process in local.processes():
        with suppress(psutil.Error):
            seen[process.pid] = " ".join(process.cmdline())
    for path in [*local.root.glob("*.log"), *local.root.glob("home/**/*"), *local.dir.glob("runs/**/*")]:
        seen[path] = path.read_text(errors="replace") if path.is_file() else ""
    assert [where for where, text in seen.items() if SECRET in text] == []
    # Redis 6.2 denies CLIENT as a whole, and redis-py does without.
    assert [denial for denial in admin.acl_log() if denial["object"] != "client"] == []


def test_a_wrong_password_or_an_unknown_authority_is_one_line(local):
    with_tls_and_acl(local)
    url = local.env["LABQ_BROKER"]
    for wrong, argv, cause in [
        (url.replace("redis@", "wrong@"), ("labq", "status"), "refused the login"),
        (url.replace("redis@", "wrong@"), ("celery", "-A", "workers", "worker"), "refused the login"),
        (url.partition("?")[0], ("labq", "workers"), "certificate verify failed"),
    ]:
        (line,) = local.run(*argv, code=3, LABQ_BROKER=wrong).stderr.splitlines()
        assert cause in line
        assert SECRET not in line


def test_the_local_cluster_is_private_even_in_a_folder_that_was_not(local):
    home = local.root / "a home with spaces" / socket.gethostname()  # its socket goes to /tmp
    home.mkdir(parents=True)
    home.chmod(0o755)
    local.env["LABQ_HOME"] = str(home.parent)
    flower = Flower(local)
    (server,) = [process for process in local.processes() if "redis-server" in process.name()]
    assert server.net_connections("inet") == []
    (place,) = {Path(each.laddr) for each in server.net_connections("unix") if each.laddr}
    for path in (home, home / "flower-login", place, place.parent):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path
    assert "The login is kept in" in flower.process.log.read_text()
    assert (home / "flower-login").read_text().strip().partition(":")[2] not in flower.process.log.read_text()
    flower.process.terminate()
    flower.process.wait(30)
    local.labq("down")
