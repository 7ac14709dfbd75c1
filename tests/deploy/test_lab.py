"""docs/howto/lab.md, followed as it is written, on three hosts that are network namespaces."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.jobs import Steered
from tests.namespaces import network
from tests.waiting import wait_until

PAGE = Path(__file__).resolve().parents[2] / "docs/howto/lab.md"
ASK_FLOWER = """
import base64, sys, urllib.request
login = {"Authorization": "Basic " + base64.b64encode(open(sys.argv[1], "rb").read().strip()).decode()}
print(urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:5555/api/tasks", headers=login)).read().decode())
"""


@pytest.mark.heavy
def test_the_how_to_gives_a_cluster_whose_sweep_shows_in_watch_flower_and_the_report(local):
    (shared := local.root / "lab").mkdir()
    (shared / "env").symlink_to(sys.prefix)  # step 1, which would need the internet
    with network(3) as (head, *hosts):
        text = re.sub(r"/lab\b", str(shared), PAGE.read_text()).replace("@head:", f"@{head.address}:")
        steps = re.findall(r"```sh\n# ((?:once|in|on)[^\n]*)\n(.*?)```", text, re.DOTALL)
        (_, settings), (_, prelude), *daemons, (_, trial) = steps
        # Installing Debian's package has started this one.
        system = local.spawn(*head.prefix, "redis-server", "--bind", "127.0.0.1", "--save", "", cwd=local.root)
        wait_until(lambda: "Ready to accept" in system.log.read_text(), "the system's Redis")
        local.run(*head.prefix, "bash", "-ec", settings)
        for where, command in daemons:
            for host in hosts if "each" in where else [head]:
                log = local.spawn(*host.prefix, "bash", "-ec", prelude + command, LABQ_SLOTS="1").log
                is_up = re.compile("Ready to accept|CPU slots|consuming|Connected to")
                wait_until(lambda log=log, is_up=is_up: is_up.search(log.read_text()), f"`{command.strip()}`", 90)
        shown = local.run(*hosts[0].prefix, "bash", "-ec", prelude + trial).stdout
        assert re.search(r"^\s*6\s+36", shown, re.MULTILINE)
        assert "x-6" in (shared / "projects/hello/runs/00000-hello/report.html").read_text()
        (login,) = local.root.glob("home/*/flower-login")

        def succeeded():
            tasks = json.loads(local.run(*head.prefix, "python", "-c", ASK_FLOWER, login).stdout).values()
            return sum(task["state"] == "SUCCESS" and "hello" in task["kwargs"] for task in tasks)

        wait_until(lambda: succeeded() == 6, "Flower to show six tasks")


@pytest.mark.parametrize(("mode", "is_shared"), [(0o2775, True), (0o775, False)])
def test_under_a_groups_folder_the_run_is_the_groups_to_write(lab, mode, is_shared):
    lab.dir.chmod(mode)
    lab.write("package/module.py", "").parent.chmod(0o755)
    Steered(lab, queue="nowhere")
    lab.run("sh", "-c", "umask 022; labq grid sweep.yaml --detach")
    run = lab.run_dir()
    paths = [run.parent, run, run / "jobs", run / "log.txt", run / "src", run / "src/package", run / ".labq/lock"]
    assert [bool(path.stat().st_mode & 0o020) for path in paths] == [is_shared] * len(paths)
