"""Following the remedy that `labq doctor` names makes the fault go."""

import json
import os
import re
import shlex
import signal
import tempfile
from pathlib import Path

import pytest

from tests.environments import make_environment
from tests.smtp import SmtpServer
from tests.waiting import wait_until

pytestmark = pytest.mark.heavy


def remedies(lab, *arguments, **env):
    found = json.loads(lab.labq("doctor", "--json", *arguments, code=None, **env).stdout)
    return " ".join(each["remedy"] for each in found if each["grade"] != "ok")


def test_those_for_redis_the_daemons_the_python_and_mail(local):
    local.start_redis("--appendonly", "no", "--maxmemory-policy", "allkeys-lru")
    said = remedies(local)
    for setting in re.findall(r"Set `(.*?)`", said):
        local.ledger.redis.config_set(*setting.split())
    local.wait_for(local.spawn(*shlex.split(re.search("`(celery .*?)`", said)[1]), cwd=local.root))
    assert "Run `python -m results`" in said
    local.start_consumer()
    local.config(command="true", mail="a@lab.org", output="sweep.yaml/runs")
    said = remedies(local, "sweep.yaml")
    assert re.fullmatch(r"Set `output` to another folder\. Set `mail.host` .*", said)
    with SmtpServer("starttls", ("lab", "pw")) as server:
        mail = {"to": "a@lab.org", **server.settings}
        local.config(command="true", mail=mail | {"password": "wrong"}, python=make_environment(local.root / "env"))
        assert "SSL_CERT_FILE" in remedies(local, "sweep.yaml")
        assert remedies(local, "sweep.yaml", **server.trust) == "Check mail.password."
        local.config(command="true", mail=mail)
        assert not remedies(local, "sweep.yaml", **server.trust)


def test_those_for_a_redis_users_rights(local):
    local.start_redis()
    local.start_worker(), local.start_consumer()
    admin, url = local.ledger.redis, local.env["LABQ_BROKER"].replace("//", "//labq:PASSWORD@")
    assert "Check the user and password" in remedies(local, LABQ_BROKER=url)
    admin.execute_command("ACL", "SETUSER", "labq", "on", ">PASSWORD", "~labq:*", "+@all", "-info")
    said = remedies(local, LABQ_BROKER=url)
    assert "Allow +info" in said
    assert "as in docs/explanation/security.md" in said
    rules = re.search(
        "^user (labq .*)", (Path(__file__).parents[3] / "docs/explanation/security.md").read_text(), re.MULTILINE
    )[1]
    if admin.info()["redis_version"].startswith("6.0"):
        rules = re.sub(r" (resetchannels|&\S+)", "", rules)
    admin.acl_deluser("labq")
    admin.execute_command("ACL", "SETUSER", *rules.split())
    assert not remedies(local, LABQ_BROKER=url)


@pytest.fixture
def runs():
    """An output root that another user can reach, unlike pytest's folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield folder


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, for a mount namespace and another user")
def test_those_for_a_workers_host(local, runs):
    local.start_redis()
    local.start_consumer()
    mounts = f'mount -t tmpfs -o size=64M none /dev/shm && mount -t tmpfs none {runs} && exec "$@"'
    # A user who may read everything, since the interpreter may lie in root's home.
    caps = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    user = ["setpriv", "--reuid=950", "--regid=950", "--clear-groups", *caps]
    worker = local.spawn(
        "unshare", "-m", "sh", "-c", mounts, "sh", *user, "celery", "-A", "workers", "worker", "-Q", "gpu"
    )
    local.wait_for(worker)
    local.config(command="true", python="/usr/bin/python3", output=runs)
    said = remedies(local, "sweep.yaml")
    assert "Mount it at that path" in said
    local.run("nsenter", "-m", "-t", worker.pid, "sh", "-ec", f"{re.search('`(mount .*?)`', said)[1]}; umount {runs}")
    remedy = re.search("`(mkdir .*?)`", remedies(local, "sweep.yaml"))[1]
    said = local.run("sh", "-ec", f"{remedy}; umask 077; labq doctor sweep.yaml").stdout
    assert not re.search("^(warn|FAIL)", said, re.MULTILINE)


def test_that_for_a_worker_that_hangs(bare):
    bare.start_consumer()
    worker = bare.start_worker(LABQ_LEASE_S=15)
    worker.send_signal(signal.SIGSTOP)
    assert "Restart it if it hangs" in remedies(bare)
    worker.kill()
    bare.start_worker()
    wait_until(lambda: len(bare.ledger.hosts()) == 1, "the old worker's lease to end")
    assert not remedies(bare)
