"""Flower, against real workers: over HTTP, and in Chromium."""

import json
import socket

import psutil
import pytest
from selenium.webdriver.common.by import By

from broker.app import make_app
from labq.model.outcome import Cause, CauseCode
from tests.browser import chromium
from tests.flower import Flower
from tests.jobs import Steered, states
from tests.lab import is_alive
from tests.nvml.machine import Machine
from tests.waiting import wait_until

CELERY = ("celery", "-A", "workers", "flower")


def with_cards(lab, cards):
    lab.env |= {**Machine(lab.root / "nvml.json", cards=cards).env, "CUDA_VISIBLE_DEVICES": None}


@pytest.mark.heavy
def test_each_attempt_shows_its_parameters_and_its_true_end(bare):
    with_cards(bare, 2)
    worker = bare.start_worker()
    sweep = Steered(bare)
    sweep.configure(["early"], "early.yaml")
    sweep.configure(["wide"], "wide.yaml", resources={"gpus": 2})
    sweep.configure([1, 2], params={"note": "it's <b>é"}, seeds=[7], command="python job.py {source} {x} {args}")
    sweep.hold("early")
    sweep.fail(2)
    early = bare.submit("early.yaml")
    sweep.wait_started()
    flower = Flower(bare)
    assert flower.ask("/tasks", logged_in=False)[0] == 401
    flower.wait_for("x-early", "STARTED", result="GPU")  # though Flower did not hear it start

    bare.submit()
    good = flower.wait_for("x-1_seed-7", "SUCCESS", result="'score': 1")
    assert "'run': 'tester-00001-sweep'" in good["kwargs"]
    assert "x=1, seed=7, note=it's <b>é" in good["kwargs"]
    assert "<b>é" not in flower.ask(f"/task/{good['uuid']}")[1]
    flower.wait_for("x-2_seed-7", "FAILURE", result="told to fail")
    query = "draw=1&start=0&length=9&order[0][column]=0&columns[0][data]=received&search[value]=tester-00001"
    assert sorted(row["args"] for row in json.loads(flower.ask(f"/tasks/datatable?{query}")[1])["data"]) == [
        "x=1",
        "x=2",
    ]
    assert list(json.loads(flower.ask("/api/tasks?search=tester-00001%20x%3D1")[1])) == [good["uuid"]]

    sweep.hold("poor")
    poor = bare.submit(sweep.configure(["poor"], "poor.yaml"))
    flower.wait_for("x-poor", "STARTED", result="running on")
    poor_id = json.loads((poor / "run.json").read_text())["id"]
    bare.ledger.prune_jobs(poor_id, ["x-poor"], Cause(CauseCode.PRUNED, "it was behind"))
    flower.wait_for("x-poor", "PRUNED")

    wide = bare.submit("wide.yaml")  # the worker takes it, and holds it until both cards are free
    flower.terminate(flower.wait_for("x-wide", "RECEIVED", result="waiting"))
    assert states(bare.finished(wide)) == ["cancelled"]

    worker.kill()
    bare.start_worker()
    lost = flower.wait_for("x-early", "FAILURE", result="worker was lost")
    flower.wait_for("x-wide", "REVOKED", result="terminated in Flower")
    again = flower.wait_for("x-early", "STARTED", attempt=2)
    assert "ended already" in flower.terminate(lost)[1]
    assert "Cancelled" in flower.terminate(again)[1]
    assert states(bare.finished(early)) == ["cancelled"]
    flower.wait_for("x-early", "REVOKED", attempt=2, result="terminated in Flower")


def test_plain_flower_is_read_only_on_loopback_and_keeps_the_local_cluster_up(local):
    flower = Flower(local, CELERY)
    sockets = psutil.Process(flower.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    assert flower.ask("/tasks")[0] == 200
    assert flower.ask("/api/task/revoke/1", b"")[0] == 401
    assert "Redis stays" in local.labq("down").stderr


def test_flower_refuses_a_port_in_use_and_a_network_without_a_login(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (line,) = lab.labq("flower", "--port", port, code=2).stderr.splitlines()
        assert f"Port {port} is in use" in line
        # The port is taken, so that not even a broken guard opens one.
        (line,) = lab.run(*CELERY, "--address=0.0.0.0", f"--port={port}", code=2).stderr.splitlines()
    assert "without a login" in line
    assert "Set FLOWER_BASIC_AUTH" in lab.labq("flower", "--basic_auth=a:b", code=2).stderr


def test_a_revoked_id_does_not_keep_its_job_from_running(bare):
    bare.start_worker(LABQ_SLOTS="1")
    sweep = Steered(bare, [1, 2], hold=True)
    bare.submit()
    sweep.wait_started()
    (message,) = bare.ledger.redis.lrange("gpu:3", 0, -1)
    with make_app(bare.env["LABQ_BROKER"]) as app:
        assert app.control.revoke(json.loads(message)["headers"]["id"], reply=True, limit=1, timeout=30)
    sweep.release()
    assert states(bare.finished()) == ["succeeded"] * 2


@pytest.mark.heavy
def test_terminate_in_a_browser_cancels_the_job_and_frees_its_card(local):
    with_cards(local, 1)
    flower = Flower(local)
    sweep = Steered(local, [1, 2])
    sweep.hold(1)
    local.submit()
    task = flower.wait_for("x-1", "STARTED")
    sweep.wait_started()
    with chromium() as browser:
        browser.get(flower.url.replace("//", f"//{flower.login}@"))
        browser.get(f"{flower.url}/task/{task['uuid']}")
        assert "x=1" in browser.find_element(By.TAG_NAME, "body").text
        browser.find_element(By.ID, "task-terminate").click()
        assert states(local.finished()) == ["cancelled", "succeeded"]
        assert not is_alive(sweep.pids()[0])
        assert sweep.cards()["1"] == sweep.cards()["2"] != ""
        flower.wait_for("x-1", "REVOKED", result="terminated in Flower")
        browser.get(f"{flower.url}/tasks")
        wait_until(lambda: "SUCCESS" in browser.find_element(By.ID, "tasks-table").text, "the table")
        browser.save_screenshot(str(local.root / "tasks.png"))
        table = browser.find_element(By.ID, "tasks-table").text
    assert all(text in table for text in ("tester-00000-sweep", "x=2", "'score': 2", "terminated in Flower"))
