"""People with a cluster each, who meet only at the cards."""

import json
import re
from contextlib import ExitStack, closing

import psutil
import pytest

from broker.meeting.locks import Folder, let_go
from broker.meeting.survey import look_at
from tests import accounts
from tests.jobs import Steered, states
from tests.lab import Lab
from tests.nvml.machine import Machine
from tests.ui import Ui
from tests.waiting import wait_until


@pytest.fixture
def person(tmp_path):
    with ExitStack() as stack:

        def person(name, **env):
            (tmp_path / name).mkdir()
            return stack.enter_context(closing(Lab(tmp_path / name, LABQ_USER=name, **env)))

        yield person


def on(machine):
    return {**machine.env, "CUDA_VISIBLE_DEVICES": None}


def test_a_colleague_is_shown_who_has_the_card_and_gets_it_next(person, tmp_path):
    machine = Machine(tmp_path / "nvml.json", cards=1)
    ada, bob = (person(name, **on(machine)) for name in ("ada", "bob"))
    hers, his = Steered(ada, [1, 2], hold=True), Steered(bob, [1], hold=True)
    ada.submit()
    hers.wait_started()
    assert re.search(r"ada (\(\S+\))? +0 .* 00000-sweep/x-1", bob.labq("workers").stdout)
    (host,) = json.loads(bob.labq("workers", "--people", "--json").stdout)
    assert host["people"][0]["holds"] == [{"index": 0, "uuid": machine.uuids[0], "job": "00000-sweep/x-1"}]
    assert not (bob.root / "home").exists()

    waiting = bob.spawn("labq", "grid", "sweep.yaml")
    reason = re.compile(r"for its turn at the GPUs on .*ada (\S+ )?has GPU 0, recent use \d")
    wait_until(lambda: reason.search(waiting.log.read_text()), "the run to say why it waits")
    assert reason.search(bob.status()["jobs"][0]["reason"])
    shown = wait_until(lambda: "has waited" in (text := bob.labq("watch", "--once").stdout) and text, "his place")
    assert "(is booked by ada" in shown and re.search(r"bob .* 00000-sweep/x-1 has waited .* for 1 GPU", shown)
    (worker,) = Ui(bob).ask("machines")["workers"]
    assert sorted((name.split()[0], gpus) for name, gpus, *_ in worker["turns"][1:]) == [("ada", "0"), ("bob", "")]
    hers.hold(2)
    hers.release()
    his.wait_started()
    assert hers.started() == ["1"]
    his.release()
    hers.wait_started(2)


@pytest.mark.heavy
def test_doctor_checks_the_meeting_place_and_its_remedy_works(person, tmp_path):
    ada = person("ada", **on(Machine(tmp_path / "nvml.json", cards=1)))

    def diagnosis(folder, mode):
        folder.mkdir()
        folder.chmod(mode)
        found = json.loads(ada.labq("doctor", "--json", code=None, LABQ_LOCKS=folder).stdout)
        return next(each for each in found if each["subject"].startswith("turns on"))

    closed = diagnosis(tmp_path / "closed", 0o755)
    assert closed["grade"] == "warn" and "may not write" in closed["text"] and "mode 1777" in closed["remedy"]
    assert diagnosis(tmp_path / "open", 0o1777)["grade"] == "ok"


@pytest.mark.heavy
@pytest.mark.parametrize("warm", [False, True])
def test_a_killed_workers_card_stays_booked_until_its_job_is_gone(bare, warm):
    machine = Machine(bare.root / "nvml.json", cards=1)
    worker = bare.start_worker(**on(machine))
    sweep = Steered(bare, [1, 2], warm=warm)
    sweep.hold(2)
    bare.submit()
    sweep.wait_started(2)
    runner = psutil.Process(sweep.pids()[1]).parent()
    runner.suspend()  # or it would end the job at once
    worker.kill()
    worker.wait()
    with closing(Folder(bare.root / "nvml.json.locks")) as folder:
        assert folder.holders(machine.uuids[0])
        runner.kill()
        wait_until(lambda: not folder.holders(machine.uuids[0]), "the card to come free", 10)


@pytest.mark.heavy
def test_two_peoples_groups_that_each_have_one_host_both_run(person, tmp_path):
    hosts = [Machine(tmp_path / f"nvml-{number}.json", cards=1) for number in range(2)]
    folders = [Folder(tmp_path / f"nvml-{number}.json.locks") for number in range(2)]
    people = [person(name, LABQ_ADVERTISE_ADDR="127.0.0.1") for name in ("ada", "bob")]
    for lab in people:
        lab.start_redis()
        lab.workers = [lab.start_worker(**on(host)) for host in hosts]
        Steered(lab, [1, 2], ddp={"ranks": 2, "nodes": 2})

    def booked(folder):
        return [it.name.split()[0] for it in look_at(folder.path).people if it.holds]

    # Ada gets host 1 while host 0 is taken. Bob then gets host 0, while her worker there stands still.
    ada, bob = people
    gate = folders[0].claim(hosts[0].uuids, 1)
    ada.submit()
    wait_until(lambda: booked(folders[1]) == ["ada"], "Ada to have one host")
    (hers := psutil.Process(ada.workers[0].pid)).suspend()
    wait_until(lambda: hers.status() == psutil.STATUS_STOPPED, "her worker to stop")  # its threads go on until then
    let_go(gate)
    bob.submit()
    wait_until(lambda: booked(folders[0]) == ["bob"], "Bob to have the other")
    hers.resume()
    for lab in people:
        assert states(lab.finished(timeout=45)) == ["succeeded"] * 2  # sooner than a group's patience ends
    for folder in folders:
        folder.close()


@pytest.mark.heavy
@pytest.mark.timeout(400)
@pytest.mark.parametrize("kill_every_s", [None, 2], ids=["unharmed", "killed"])
@pytest.mark.parametrize("umask", [0o002, 0o022, 0o077], ids="{:03o}".format)
def test_real_accounts_share_the_cards_equally_and_never_one_at_once(umask, kill_every_s):
    if not accounts.are_possible():
        pytest.skip("needs root, outside a container that forbids namespaces")
    from benchmarks import fairness  # late, as the harness takes over SIGTERM

    found = fairness.measure(
        20, job_s=1.5, umask=umask, kill_every_s=kill_every_s, least_jobs=0 if kill_every_s else 50
    )
    assert found.double_bookings == [] and found.jobs > 10
    assert found.newcomer_ends == 1
    assert found.kills if kill_every_s else found.worst_deviation <= 0.1, found
