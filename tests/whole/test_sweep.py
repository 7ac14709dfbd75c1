"""From a config to its table, through a shared Redis, two workers and the consumer."""

import json
import signal
import sys

import pytest

from tests.jobs import Steered, states
from tests.lab import free_port, is_alive, read_csv
from tests.smtp import SmtpServer
from tests.waiting import wait_until


def test_a_sweep_ends_with_its_ranked_table_and_a_whole_run_directory(lab):
    lab.write("train.py", "import sys; print('accuracy:', float(sys.argv[1]) * 10 + int(sys.argv[2]), '%')")
    keys = {"grid": {"lr": [1, 3, 2]}, "seeds": [1, 2], "metrics": {"acc": "accuracy: {} %"}, "maximize": "acc"}
    done = lab.run("python", "-m", "producers.grid", lab.config(command="python train.py {lr} {seed}", **keys))
    assert [line.split()[:2] for line in done.stdout.splitlines()[1:]] == [[n, f"{n}1.50"] for n in "321"]
    assert [lab.summary()[0][column] for column in ("lr", "acc_mean", "n")] == ["3", "31.5", "2"]
    run = lab.run_dir()
    assert run.name == "00000-sweep"
    assert (run / "jobs/lr-3_seed-2/log.txt").read_text() == "accuracy: 32.0 %\n"
    assert json.loads((run / "jobs/lr-3_seed-2/result.json").read_text())["metrics"] == {"acc": 32}
    assert json.loads((run / "run.json").read_text())["source_digest"] == lab.results()[0]["source"]
    assert (run / "_finished.txt").read_text().startswith("succeeded")
    assert not list(run.parent.glob("*-error.txt"))


def test_both_workers_fill_their_slots_and_the_table_is_current_meanwhile(lab):
    sweep = Steered(lab, range(1, 7), hold=True)
    run = lab.submit()
    sweep.wait_started(4)
    counts = lab.status()["counts"]
    assert (counts["running"], counts["queued"]) == (4, 2)
    sweep.hold(6)
    sweep.release()
    wait_until(lambda: (run / "results.csv").exists() and states(lab.results()).count("succeeded") == 5, "five rows")
    assert not (run / "_finished.txt").exists()
    sweep.release(6)
    assert states(lab.finished()) == ["succeeded"] * 6
    assert sorted(sweep.started()) == list("123456")


def test_failures_stop_no_other_job_and_alike_causes_are_told_once(lab):
    sweep = Steered(lab, [1, 2, 3])
    sweep.fail(1)
    sweep.fail(3)
    done = lab.labq("grid", "sweep.yaml", code=1)
    assert states(lab.results()) == ["failed", "succeeded", "failed"]
    assert done.stderr.count("log: runs/00000-sweep/jobs/") == 1
    assert "2 failed: exit code 1: RuntimeError: told to fail" in done.stderr
    assert "RuntimeError: told to fail" in (lab.dir / "runs/00000-sweep-error.txt").read_text()


def test_causes_that_differ_only_in_a_jobs_own_folder_are_alike(lab):
    lab.write("job.py", "import sys; open(sys.argv[1] + '/model')")
    done = lab.labq("grid", lab.config(command="python job.py {out} {x}", grid={"x": [1, 2]}), code=1)
    assert "2 failed: exit code 1: FileNotFoundError: [Errno 2] No such file or directory: '{out}/model'" in done.stderr


def test_a_job_that_exits_0_without_its_metric_has_failed(lab):
    Steered(lab, metrics={"score": "scores: {}"})
    done = lab.labq("grid", "sweep.yaml", code=1)
    assert states(lab.results()) == ["failed"]
    assert "score: 1" in done.stderr


def test_a_retry_finds_what_the_earlier_attempt_left(lab):
    lab.write(
        "job.py", "import os, sys; left = os.listdir(sys.argv[1]); os.mkdir(sys.argv[1] + f'/{len(left)}'); assert left"
    )
    lab.labq("grid", lab.config(command="python job.py {out}", retries=1))
    assert [(row["state"], row["attempts"]) for row in lab.results()] == [("succeeded", "2")]


def test_a_job_past_its_timeout_fails_and_is_gone(lab):
    sweep = Steered(lab, hold=True, timeout="1s", grace="1s")
    assert "timeout" in lab.labq("grid", "sweep.yaml", code=1).stderr
    assert not any(map(is_alive, sweep.pids()))


def test_fail_fast_cancels_the_rest(lab):
    sweep = Steered(lab, range(1, 10))
    for name in range(2, 10):
        sweep.hold(name)
    sweep.fail(1)
    lab.labq("grid", "sweep.yaml", "--fail-fast", code=1)
    assert states(lab.results()) == ["failed"] + ["cancelled"] * 8


@pytest.mark.parametrize("how", ["ctrl-c", "abort.txt", "labq cancel"])
def test_a_run_can_be_cancelled(lab, how):
    sweep = Steered(lab, range(1, 12), hold=True)
    producer = lab.spawn("labq", "grid", "sweep.yaml")
    sweep.wait_started(4)
    if how == "ctrl-c":
        wait_until(lambda: "Run directory" in producer.log.read_text(), "the producer to begin waiting")
        producer.send_signal(signal.SIGINT)
    elif how == "abort.txt":
        (lab.run_dir() / "abort.txt").touch()
    else:
        lab.labq("cancel", "0")
    assert producer.wait(60) == (130 if how == "ctrl-c" else 1)
    assert states(lab.results()) == ["cancelled"] * 11
    assert len(sweep.pids()) == 4
    assert not any(map(is_alive, sweep.pids()))


def test_one_job_can_be_cancelled_and_exit_0_does_not_make_it_a_success(lab):
    script = """
        import labq, sys, time
        labq.should_stop()
        open(sys.argv[1], "w")
        while sys.argv[2] == "1" and not labq.should_stop():
            time.sleep(0.02)
    """
    lab.write("job.py", script)
    lab.submit(lab.config(command="python job.py {source}/began-{x} {x}", grid={"x": [1, 2]}))
    wait_until((lab.dir / "began-1").exists, "the job to start")
    lab.labq("cancel", "sweep", "x-1")
    assert states(lab.finished()) == ["cancelled", "succeeded"]


def test_a_killed_producer_leaves_the_run_going_and_the_mail_comes(lab):
    with SmtpServer() as server:
        sweep = Steered(lab, [7, 9], hold=True, mail={"to": "me@lab.test", **server.settings}, maximize="score")
        producer = lab.spawn("labq", "grid", "sweep.yaml")
        sweep.wait_started(2)
        producer.kill()
        sweep.release()
        mail = server.wait_for_mail()
        lab.finished()
        lab.wait_closed()
        assert len(server.mails) == 1
    assert "FINISHED" in mail.subject
    assert mail.attachments["summary.csv"] == (lab.run_dir() / "summary.csv").read_bytes()


def test_mail_is_tried_again_and_its_password_is_stored_nowhere(lab, standing):
    with SmtpServer(login=("me", "hunter2-hunter2")) as server:
        server.next_replies.append("451 try later")
        Steered(lab, mail={"to": "me@lab.test", **server.settings}).fail(1)
        done = lab.labq("grid", "sweep.yaml", code=1)
        mail = server.wait_for_mail()
        lab.wait_closed()
    assert "will be tried again" in done.stderr
    assert "FAILED" in mail.subject
    assert "told to fail" in mail.text
    files = [path for path in (lab.dir / "runs").rglob("*") if path.is_file() and not path.is_symlink()]
    assert not [path for path in [*files, *standing.root.glob("*.log")] if b"hunter2" in path.read_bytes()]


def test_queued_jobs_run_the_source_as_submitted_and_find_their_data(lab):
    sweep = Steered(lab, range(1, 7), hold=True)
    lab.write(".gitignore", "data/\n")
    lab.write("data/factor.txt", "10")
    lab.write("job.py", (lab.dir / "job.py").read_text() + "print('score:', int(open('data/factor.txt').read()))")
    lab.submit()
    lab.write("job.py", "raise SystemExit('edited')")
    sweep.release()
    assert [row["score"] for row in lab.finished()] == ["10.0"] * 6


def test_a_test_job_starts_after_its_own_train_job_and_a_failed_one_skips_only_its_own(lab):
    stages = {
        "train": {"command": "python job.py {source} train{x}"},
        "test": {"after": "train", "command": "python job.py {source} test{x} {train.out}"},
    }
    sweep = Steered(lab, [1, 2, 3], command=None, metrics=None, stages=stages)
    sweep.hold("train1")
    sweep.fail("train2")
    lab.submit()
    wait_until(lambda: "test3" in sweep.ended(), "the third point to finish")
    assert {job["job"]: job["reason"] for job in lab.status()["jobs"]}["test.x-1"] == "after train.x-1"
    sweep.release("train1")
    assert {row["job"]: row["state"] for row in lab.finished() if row["state"] != "succeeded"} == {
        "train.x-2": "failed",
        "test.x-2": "skipped",
    }


def test_a_job_gets_its_env_and_threads_and_not_the_broker(lab):
    lab.write("job.py", "import json, os; print(json.dumps(dict(os.environ)))")
    lab.labq("grid", lab.config(command="python job.py", env={"WHO": "${ME}"}, resources={"cpus": 1}), ME="Zoë")
    env = json.loads((lab.run_dir() / "jobs/main/log.txt").read_text())
    assert (env["WHO"], env["OMP_NUM_THREADS"], env["MKL_NUM_THREADS"], env["LABQ_ATTEMPT"]) == ("Zoë", "1", "1", "1")
    assert "LABQ_BROKER" not in env


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"queue": "nowhere"}, "no worker serves queue nowhere"), ({"resources": {"gpus": 2}}, "2 GPUs")],
)
def test_a_job_that_no_worker_can_run_says_why_it_waits(lab, keys, reason):
    Steered(lab, **keys)
    producer = lab.spawn("labq", "grid", "sweep.yaml")
    wait_until(lambda: reason in producer.log.read_text(), "the reason")
    assert reason in lab.status()["jobs"][0]["reason"]


def test_simultaneous_submits_get_a_number_each(lab):
    Steered(lab, output="out/<USERNAME>")
    producers = [lab.spawn("labq", "grid", "sweep.yaml") for _ in range(3)]
    assert [producer.wait(90) for producer in producers] == [0, 0, 0]
    listed = json.loads(lab.labq("status", "--json").stdout)
    mine = [(run["number"], run["state"]) for run in listed if run["dir"].startswith(str(lab.dir / "out/tester"))]
    assert mine == [(0, "succeeded"), (1, "succeeded"), (2, "succeeded")]
    assert read_csv(lab.dir / "out/tester/00002-sweep/results.csv")[0]["score"] == "1.0"


def test_a_dry_run_lists_the_commands_and_creates_nothing(local):
    Steered(local, [1])
    before = sorted(local.root.rglob("*"))
    done = local.labq("grid", "sweep.yaml", "--dry-run", "--json", "--set", "grid.x=[1e-3, off]")
    assert [(job["params"], job["argv"]) for job in json.loads(done.stdout)] == [
        ({"x": 0.001}, [sys.executable, "job.py", str(local.dir), "1e-3"]),
        ({"x": "off"}, [sys.executable, "job.py", str(local.dir), "off"]),
    ]
    assert local.labq("grid", "sweep.yaml", "--dry-run").stdout.startswith("1 job\n")
    assert sorted(local.root.rglob("*")) == before


def test_bad_input_exits_2_before_anything_is_created(local):
    Steered(local, retires=2)
    before = sorted(local.root.rglob("*"))
    said = local.labq("grid", "sweep.yaml", code=2).stderr
    assert "sweep.yaml, line 7" in said
    assert "retries" in said
    assert "no run 7" in local.labq("status", "7", code=2).stderr
    assert sorted(local.root.rglob("*")) == before


def test_an_unreachable_broker_exits_3_with_its_address_and_no_password(local):
    Steered(local)
    address = f"127.0.0.1:{free_port()}"
    said = local.labq("grid", "sweep.yaml", code=3, LABQ_BROKER=f"redis://:hunter2@{address}/0").stderr
    assert address in said
    assert "hunter2" not in said
    assert not (local.dir / "runs").exists()
