"""The routes and guards of a real `labq ui`, over finished runs and with no broker."""

import json
import math
import os
import shlex
from contextlib import closing

import numpy as np
import psutil
import pytest

from labq.model.outcome import Outcome
from labq.model.states import State
from results.outputs import record, write_finished, write_tables
from tests.lab import Lab, read_csv
from tests.results.page.pages import log, ran, view_of
from tests.results.sweeps import Sweep
from tests.ui import Ui, key

STEPS = 3000


def loss(seed, step):
    return 50.0 if (seed, step) == (1, 1234) else seed + math.sin(step / 100)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with closing(Lab(tmp_path_factory.mktemp("ui"), LABQ_USER="ada")) as lab:
        sweep = Sweep(maximize="acc")
        for n, (method, lr) in enumerate([("a", 1), ("a", 2), ("b", 1), ("b", 2)]):
            for dataset in ("pets", "cars"):
                scores = [ran(0, 1, acc=90 - n / 3 - seed / 7 - len(sweep.jobs) / 9) for seed in (1, 2, 3)]
                sweep.add({"method": method, "lr": lr}, scores, dataset)
        sweep.outcomes["job23"] = Outcome(State.FAILED, 1, cause="out of <b>memory</b>")
        for user in ("bob", "ada"):
            view = view_of(lab.dir / "runs", sweep, user=user, id=user)
            view.run.write_plan(view.plan, view.jobs)
            for job in view.jobs:
                view.run.job(job.name).begin_attempt(1).log.write_text(f"\x1b[31mof {job.name}\n")
            record(view, view.outcomes)
            write_tables(view)
            write_finished(view)
        for seed in (1, 2, 3):
            log(view, f"job{seed - 1}", [(step, {"loss": loss(seed, step)}) for step in range(STEPS)])
        ui = Ui(lab)
        ui.lab, ui.run, ui.key = lab, view.run, key(view.run.path)
        yield ui
        assert "Traceback" not in ui.process.log.read_text()
        assert not lab.running("redis-server")


def test_it_listens_on_loopback_and_its_token_is_on_no_command_line_and_in_no_cookie(served):
    process, page = psutil.Process(served.process.pid), served.request("/")
    assert [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"]
    assert served.token not in " ".join([*process.cmdline(), *process.environ().values(), page.data.decode()])
    assert not page.getheader("Set-Cookie") and b"00001-digits" not in page.data
    policy = page.getheader("Content-Security-Policy")
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert f"ssh -L {served.port}:127.0.0.1:{served.port} " in served.process.log.read_text()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),  # through ssh -L, on another port
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Host": "rebound.invalid", "Origin": "http://rebound.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_question_needs_the_token_our_host_and_our_origin(served, headers, status):
    reply = served.request("/api/runs", {}, **headers)
    assert (reply.status, b"00001-digits" in reply.data) == (status, status == 200)


def test_bad_questions_get_a_reason(served):
    assert "not known here" in served.ask("head", 400, run=str(served.run.path))["error"]
    assert "has no job" in served.ask("log", 400, run=served.key, job="../..")["error"]
    assert "smooth" in served.ask("curves", 400, runs=[served.key], smooth=0)["error"]
    assert "Did you mean method" in served.ask("paper", 400, runs=[served.key], rows=["metod"])["error"]
    assert [served.request(*each).status for each in (["/api/runs", "{"], ["/api/x", {}], ["/run.json"])] == [
        400,
        400,
        404,
    ]


def test_the_list_has_my_runs_and_searches_as_the_terminal_does(served):
    (mine,) = served.ask("runs", words="method=b")["runs"]
    assert (mine["key"], mine["verdict"]) == (served.key, "failed")
    assert float(mine["best"][1]) == pytest.approx(float(read_csv(served.run.summary_csv)[2]["acc_mean"]), abs=1e-3)
    assert served.ask("runs", words="method=c")["runs"] == []
    assert [run["user"] for run in served.ask("runs", everyones=True)["runs"]] == ["ada", "bob"]


def test_the_tables_numbers_equal_the_csv_files(served):
    table = served.ask("table", run=served.key)
    means = [
        (table["params"][0][2][params[0]][1], table["datasets"][dataset][1], figures[0][0], figures[0][2], n)
        for _, _, _, params, _, rows in table["points"]
        for dataset, figures, n, _ in rows
    ]
    assert means == [
        (
            row["method"],
            row["dataset"],
            float(row["acc_mean"]),
            row["acc_std"] and f"± {float(row['acc_std']):.2f}",
            int(row["n"]),
        )
        for row in read_csv(served.run.summary_csv)
    ]
    jobs = {job[0]: (job[2], table["seeds"][job[5]][1], job[6][0] and job[6][0][0]) for job in table["jobs"]}
    rows = read_csv(served.run.results_csv)
    assert jobs == {row["job"]: (row["state"], row["seed"], float(row["acc"]) if row["acc"] else None) for row in rows}


def test_an_answer_that_the_page_has_is_not_sent_again(served):
    version = served.request("/api/table", {"run": served.key}).getheader("X-Version")
    assert served.request("/api/table", {"run": served.key}, **{"X-Version": version}).status == 204


def test_curves_are_means_over_seeds_that_keep_a_spike_and_are_whole_under_zoom(served):
    def lines(**options):
        return served.ask("curves", runs=[served.key], picks=[[served.key, "job0", True]], **options)["lines"]

    (mean,) = lines()
    seeds = np.array([[loss(seed, step) for step in mean["x"]] for seed in (1, 2, 3)])
    assert 1234 in mean["x"] and len(mean["x"]) < STEPS / 2 and mean["n"] == 3
    assert mean["y"] == pytest.approx(seeds.mean(0)) and mean["spread"] == pytest.approx(seeds.std(0, ddof=1))
    assert [round(max(line["y"])) for line in lines(seeds=True)] == [50, 3, 4]
    near = lines(seeds=True, smooth=3, zoom={"loss": [1200, 1300]})[0]
    assert near["x"] == list(range(1200, 1301))
    assert near["y"][34] == pytest.approx(np.mean([loss(1, step) for step in (1233, 1234, 1235)]))


def test_the_papers_latex_is_what_its_command_prints(served):
    shape = served.ask("choices", runs=[served.key])
    assert (shape["rows"], shape["select"]) == (["method"], "acc")
    made = served.ask("paper", runs=[served.key], rows=["method"], select="acc", digits=0, against="method=a")
    assert served.lab.run(*shlex.split(made["command"])).stdout == made["latex"]


def test_a_job_lists_its_attempts_with_their_causes(served):
    (attempt,) = served.ask("job", run=served.key, job="job23")["attempts"]
    assert (attempt["number"], attempt["state"], attempt["cause"]) == (1, "failed", "out of <b>memory</b>")


def test_only_regular_files_inside_the_run_are_served_and_never_as_a_page(served):
    folder, secret = served.run.job("job5"), served.lab.write("secret.txt", "secret")
    (folder.out / "page.html").write_text("<script>1</script>")
    (folder.out / "link").symlink_to(secret)
    (folder.out / "folder").symlink_to(secret.parent)
    os.mkfifo(folder.out / "pipe")
    whose = {"run": served.key, "job": "job5"}
    assert [file[0] for file in served.ask("files", **whose)["files"]] == ["out/page.html", "result.json"]
    reply = served.request("/api/file", whose | {"path": "out/page.html"})
    assert (reply.data, reply.getheader("Content-Type")) == (b"<script>1</script>", "application/octet-stream")
    assert reply.getheader("X-Content-Type-Options") == "nosniff" and "sandbox" in reply.getheader(
        "Content-Security-Policy"
    )
    for path in ("out/link", "out/folder/secret.txt", "out/pipe", "out", "../../../../secret.txt", str(secret), "\0"):
        assert served.ask("file", 400, **whose, path=path)["error"]
    assert served.ask("log", **whose)["text"] == "of job5"
    folder.attempt(1).log.unlink()
    folder.attempt(1).log.symlink_to(secret)
    assert served.ask("log", **whose)["text"] == ""


def test_an_action_asks_first_where_work_would_be_lost_or_the_run_is_a_colleagues(served):
    asked = served.ask("act", run=served.key, verb="rerun", jobs=["job1"])
    assert "starts 1 job afresh" in asked["ask"][0] and asked["command"].endswith("--rerun=job1")
    assert served.ask("act", run=key(served.lab.run_dir(0)), verb="pause")["ask"] == ["This is bob's run."]
    assert served.run.finished.exists() and json.loads(served.run.job("job1").result.read_text())["metrics"]


def test_with_no_cluster_the_machines_say_so(served):
    assert served.ask("machines")["workers"] == []
