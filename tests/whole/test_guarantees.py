"""The promises of docs/explanation/guarantees.md, each against real processes and real signals."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from broker.ledger import Ledger
from tests.jobs import STEERED, Steered, states
from tests.lab import is_alive
from tests.namespaces import require
from tests.nvml.machine import Machine
from tests.waiting import wait_until


def attempts(rows):
    return [(row["state"], int(row["attempts"])) for row in rows]


def let_a_lease_pass(lab, leases=1.5):
    """Here the passing of time is itself the fault."""
    time.sleep(float(lab.env["LABQ_LEASE_S"]) * leases)


def test_a_producer_killed_while_submitting_leaves_a_run_that_ends_and_resumes(bare):
    bare.start_worker()
    bare.start_consumer()
    sweep = Steered(bare, [1, 2, 3, 4])
    dying = """
        import os, producers, broker.ledger as ledger
        put = ledger.Ledger.put_jobs
        ledger.Ledger.put_jobs = lambda self, run, jobs: (put(self, run, list(jobs)[:2]), os.kill(os.getpid(), 9))
        producers.submit("sweep.yaml")
    """
    bare.run("python", bare.write("dying.py", dying), code=-9)
    assert states(bare.finished()) == ["succeeded"] * 2 + ["cancelled"] * 2
    bare.labq("resume", "0")
    assert sorted(sweep.started()) == list("1234")


def test_a_killed_workers_jobs_die_with_it_and_start_elsewhere_at_no_cost_in_retries(bare):
    doomed = bare.start_worker()
    sweep = Steered(bare, [1, 2], hold=True)
    bare.submit()
    sweep.wait_started(2)
    bare.start_worker()
    doomed.kill()
    sweep.wait_started(4)
    wait_until(lambda: not any(map(is_alive, sweep.pids()[:2])), "the first attempts to die")
    sweep.release()
    assert attempts(bare.finished()) == [("succeeded", 2)] * 2
    assert sorted(sweep.ended()) == ["1", "2"]


def test_a_killed_consumer_is_replaced_and_the_run_is_summed_up(bare):
    bare.start_worker()
    consumer = bare.start_consumer()
    sweep = Steered(bare, [1, 2], hold=True)
    bare.submit()
    sweep.wait_started(2)
    consumer.kill()
    sweep.release()
    bare.start_consumer()
    assert states(bare.finished()) == ["succeeded"] * 2


def test_the_local_cluster_restarts_whatever_is_killed_with_nobody_watching(local):
    sweep = Steered(local, [1, 2, 3], hold=True)
    local.submit(LABQ_LEASE_S="3")
    sweep.wait_started(2)
    (server,) = local.running("redis-server")
    place = next(each.laddr for each in server.net_connections("unix") if each.laddr)
    with Ledger(f"redis+socket://{place}").redis as redis:
        redis.config_set("appendfsync", "no")  # has it write now what a busy disk made it put off
    for process in [server, *local.running("-A workers"), *local.running("-m results")]:
        process.kill()
    sweep.wait_started(4)
    sweep.release()
    assert states(local.finished()) == ["succeeded"] * 3


@pytest.mark.parametrize("fault", ["connections dropped", "restarted", "frozen"])
def test_no_trouble_of_redis_starts_a_healthy_job_twice(bare, fault):
    for worker in [bare.start_worker(wait=False, LABQ_SLOTS="1") for _ in range(2)]:
        bare.wait_for(worker)
    sweep = Steered(bare, [1, 2, 3])
    sweep.hold(1)
    sweep.hold(2)
    bare.submit()
    sweep.wait_started(2)
    if fault == "connections dropped":
        bare.ledger.redis.client_kill_filter(_type="normal")
    else:
        bare.redis.send_signal(signal.SIGKILL if fault == "restarted" else signal.SIGSTOP)
    sweep.release(2)  # this one ends while Redis is away, and the other outlives the fault
    let_a_lease_pass(bare)
    if fault == "restarted":
        bare.start_redis()
    bare.redis.send_signal(signal.SIGCONT)
    wait_until(lambda: "3" in sweep.ended(), "work to go on", 60)
    sweep.release(1)
    assert attempts(bare.finished()) == [("succeeded", 1)] * 3


def test_wrong_clocks_reap_nothing(bare):
    for hours in (-5, 5):
        shifted = f"import time; real = time.time; time.time = lambda: real() + {hours * 3600}"
        bare.start_worker(PYTHONPATH=bare.write(f"clock{hours}/sitecustomize.py", shifted).parent, LABQ_SLOTS="1")
    sweep = Steered(bare, [1, 2], hold=True)
    bare.submit()
    sweep.wait_started(2)
    let_a_lease_pass(bare)
    sweep.release()
    assert attempts(bare.finished()) == [("succeeded", 1)] * 2


def test_the_result_of_a_worker_that_was_frozen_past_its_lease_does_not_count(bare):
    frozen = bare.start_worker()
    sweep = Steered(bare, [1, 2], hold=True)
    bare.write("job.py", STEERED + "    print('score:', os.environ['LABQ_ATTEMPT'])")
    bare.submit()
    sweep.wait_started(2)
    frozen.send_signal(signal.SIGSTOP)
    sweep.hold(2)
    sweep.release()
    wait_until(lambda: sweep.ended() == ["1"], "the first attempt to end unheard")
    sweep.hold()
    bare.start_worker()
    sweep.wait_started(4)
    wait_until(lambda: not any(map(is_alive, sweep.pids()[:2])), "the runner to see its successor")
    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: frozen.log.read_text().count("stale") == 2, "the worker to find out")
    sweep.release()
    sweep.release(2)
    assert [row["score"] for row in bare.finished()] == ["2.0", "2.0"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_that_kills_its_runner_is_given_up(lab, number):
    lab.write("job.py", f"import os, time; os.kill(os.getppid(), {number.value}); time.sleep(600)")
    assert "max_lost" in lab.labq("grid", lab.config(command="python job.py", max_lost=1), code=1).stderr
    assert attempts(lab.results()) == [("failed", 2)]


@pytest.mark.usefixtures("long_lease")
def test_a_host_that_fails_every_job_is_left_out_and_its_jobs_move(bare):
    broken = bare.start_worker(BROKEN="1")
    bare.start_worker(LABQ_SLOTS="1")
    stages = {"a": "python job.py {source} {x}", "b": {"after": "a", "command": "true {a.out}"}}
    sweep = Steered(bare, range(1, 13), hold=True, command=None, metrics=None, stages=stages)
    check = """
    import os, sys, time
    while os.environ.get("BROKEN") and not os.path.exists(sys.argv[1] + "/started"):  # the other host has a job too
        time.sleep(0.02)
    assert not os.environ.get("BROKEN"), "no /data here"
    """
    bare.write("job.py", check + STEERED)
    producer = bare.spawn("labq", "grid", "sweep.yaml")
    sweep.wait_started()
    wait_until(lambda: bare.status()["counts"]["failed"] >= 3, "the broken host to fail some")
    sweep.release()
    assert producer.wait(90) == 0
    assert states(bare.results()) == ["succeeded"] * 24
    assert "gets no more of this run" in producer.log.read_text()
    assert "no /data here" in broken.log.read_text()


@pytest.mark.usefixtures("long_lease")
def test_bad_points_in_a_row_do_not_cost_a_healthy_host_its_work(bare):
    workers = [bare.start_worker(LABQ_SLOTS="1") for _ in range(2)]
    sweep = Steered(bare, range(1, 13))
    sweep.hold(1)
    for name in range(2, 7):
        sweep.fail(name)
    bare.submit()
    wait_until(lambda: bare.status()["counts"]["failed"] >= 3, "three failures on one worker")
    sweep.release(1)
    rows = bare.finished()
    assert states(rows) == ["succeeded"] + ["failed"] * 5 + ["succeeded"] * 6
    assert sum(int(row["attempts"]) for row in rows) <= 13
    assert not any("gets no more" in worker.log.read_text() for worker in workers)


def test_a_run_whose_first_jobs_all_fail_alike_stops_early_and_resumes(lab):
    sweep = Steered(lab, range(1, 61))
    # The later jobs take their time, so that a consumer that looks late still finds some to cancel.
    lab.write("job.py", "import sys, time; time.sleep(4 * (int(sys.argv[2]) > 30)); import torhc")
    said = lab.labq("grid", "sweep.yaml", code=1).stderr
    assert "its first jobs all failed in the same way (exit code 1: ModuleNotFoundError" in said
    assert states(lab.results()).count("cancelled") > 10
    Steered(lab, range(1, 61))
    lab.labq("resume", "0", "--resnapshot")
    assert len(sweep.ended()) == 60


@pytest.mark.usefixtures("long_lease")
def test_a_shutdown_that_signals_the_worker_and_its_jobs_at_once_costs_nothing(bare):
    worker = bare.start_worker()
    sweep = Steered(bare, [1, 2], hold=True, max_lost=0)
    bare.submit()
    sweep.wait_started(2)
    for process in [*reversed(psutil.Process(worker.pid).children(recursive=True)), worker]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert worker.wait(60) == 0
    sweep.release()
    bare.start_worker()
    assert attempts(bare.finished()) == [("succeeded", 2)] * 2


def test_a_cancel_sticks_across_restarts_of_redis_and_the_worker(bare):
    worker = bare.start_worker(LABQ_SLOTS="1")
    sweep = Steered(bare, range(1, 9), hold=True)
    bare.submit()
    sweep.wait_started()
    jobs = bare.status()["jobs"]
    assert [jobs[index]["state"] for index in (0, 1, 7)] == ["running", "queued", "waiting"]
    worker.send_signal(signal.SIGSTOP)
    for job in ("x-1", "x-2", "x-8"):
        bare.labq("cancel", "0", job)
    for process in (worker, bare.redis):
        process.kill()
        process.wait()
    wait_until(lambda: not is_alive(sweep.pids()[0]), "the job to die with its worker")
    sweep.release()
    bare.start_redis()
    bare.start_worker()
    assert states(bare.finished()) == ["cancelled"] * 2 + ["succeeded"] * 5 + ["cancelled"]
    assert sorted(sweep.started()) == list("134567")


@pytest.mark.usefixtures("long_lease")
def test_nothing_leaks(bare):
    worker, consumer = psutil.Process(bare.start_worker().pid), psutil.Process(bare.start_consumer().pid)
    stray = 'trap "" TERM; echo $$ >> $0/strays; echo up; exec sleep 600'
    bare.write("job.sh", f"(setsid sh -c '{stray}' $1 &) | read up; exit $(($2 % 2))")
    bare.config(command="sh job.sh {source} {x}", grid={"x": list(range(8))}, grace="0.1s")

    def settle():
        bare.labq("grid", "sweep.yaml", code=1)
        wait_until(lambda: not bare.ledger.open_runs(), "the run to close")
        return [(each.num_fds(), each.num_threads()) for each in (worker, consumer)]

    before = settle()
    settle()
    assert len(bare.lines("strays")) == 16
    assert not any(is_alive(int(pid)) for pid in bare.lines("strays"))
    wait_until(lambda: not bare.ledger.hosts()[0].bookings and not worker.children(), "the worker to be empty", 90)
    for process, (fds, threads) in zip((worker, consumer), before, strict=True):  # pools may have grown by a little
        assert process.num_fds() <= fds + 4
        assert process.num_threads() <= threads + 2
    redis = bare.ledger.redis
    lasting = {key for key in redis.scan_iter() if redis.ttl(key) < 0 and not key.startswith("_kombu")}
    lasting.discard("labq:absence")  # only after a pause of all daemons
    assert lasting == {f"labq:{name}" for name in ("version", "daemons", "hosts", "consumers", "clock", "events")}


def test_a_redis_that_evicts_or_does_not_persist_gets_a_warning(bare):
    Steered(bare)
    assert "Redis" not in bare.labq("grid", "sweep.yaml", "--detach").stderr
    bare.ledger.redis.config_set("maxmemory-policy", "allkeys-lru")
    bare.ledger.redis.config_set("appendonly", "no")
    said = bare.labq("grid", "sweep.yaml", "--detach").stderr
    assert "noeviction" in said
    assert "appendonly yes" in said


def test_garbage_in_redis_and_a_deleted_run_stop_no_daemon(bare):
    daemons = [bare.start_worker(), bare.start_consumer()]
    sweep = Steered(bare, [1, 2, 3], hold=True)
    deleted = bare.submit()
    sweep.wait_started(2)
    wait_until((deleted / "summary.csv").exists, "the consumer to hold the run")
    deleted.rename(bare.root / "trash")  # in one step, since the consumer keeps writing there
    redis = bare.ledger.redis
    redis.lpush("gpu", "not json", b"\xff", "[1]", "{}", '{"body": "x", "properties": {"delivery_tag": "1"}}')
    redis.xadd("labq:events", {"what": "ever"})
    redis.xadd("labq:events", {"run": "unknown"})
    redis.hset("labq:run:damaged", mapping={"settings": "{", "about": "{"})
    redis.sadd("labq:runs", "damaged")
    wait_until(lambda: not any(map(is_alive, sweep.pids())), "the deleted run's jobs to stop")
    wait_until(lambda: not bare.ledger.open_runs(), "the deleted run to close")
    sweep.release()
    bare.labq("grid", "sweep.yaml")
    assert [daemon.poll() for daemon in daemons] == [None, None]
    wait_until(lambda: not bare.ledger.open_runs(), "every run to close")


def test_a_run_whose_tables_cannot_be_written_fails_clearly_and_resumes_once_mended(lab):
    sweep = Steered(lab, [1, 2], hold=True)
    producer = lab.spawn("labq", "grid", "sweep.yaml")
    sweep.wait_started(2)
    wait_until((lab.run_dir() / "summary.csv").exists, "the first tables")
    (lab.dir / "runs/00000-sweep-error.txt").mkdir()
    sweep.release()
    assert producer.wait(60) == 1
    assert "its files could not be written" in producer.log.read_text()
    (lab.dir / "runs/00000-sweep-error.txt").rmdir()
    lab.labq("resume", "0")
    assert attempts(lab.results()) == [("succeeded", 1)] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_full_or_read_only_disk_fails_its_own_run_alone_and_resumes_once_mended(bare, fault):
    require("-m")
    (disk := bare.root / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    try:
        bare.start_worker(LABQ_SLOTS="1")
        sweep = Steered(bare, [1, 2, 3], hold=True, output=str(disk / "runs"))
        producer = bare.spawn("labq", "grid", "sweep.yaml")
        sweep.wait_started()
        if fault == "full":
            subprocess.run(f"cat /dev/zero > '{disk}/filler'", shell=True, capture_output=True)
        else:  # a bind mount can become read-only under open files
            subprocess.run(["mount", "-o", "bind,ro", disk, disk], check=True)
        sweep.release()
        assert producer.wait(90) == 1
        assert ("No space left" if fault == "full" else "Read-only") in producer.log.read_text()
        bare.labq("grid", "sweep.yaml", "--set", "output=runs")
        subprocess.run(["rm", disk / "filler"] if fault == "full" else ["umount", "-l", disk], check=True)
        bare.labq("resume", disk / "runs/00000-sweep")
        assert states(bare.results(disk / "runs/00000-sweep")) == ["succeeded"] * 3
        assert not list(disk.rglob("*.partial"))
    finally:
        while os.path.ismount(disk):
            subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL, which the kernel sends when the host is out of memory"),
        ("bytearray(1 << 60)", "out of host memory"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')", "out of GPU memory"),
    ],
)
def test_a_failure_says_whose_fault_it_was(lab, script, cause):
    assert cause in lab.labq("run", "python", lab.write("job.py", script).name, code=1).stderr


@pytest.mark.usefixtures("long_lease")
def test_a_lost_card_is_withdrawn_and_its_job_moves_to_another(bare):
    machine = Machine(bare.root / "nvml.json", cards=2)
    bare.start_worker(**machine.env, CUDA_VISIBLE_DEVICES=None)
    sweep = Steered(bare, [1, 2, 3], hold=True)
    bare.submit()
    sweep.wait_started(2)
    victim = sweep.pids()[list(sweep.cards().values()).index(machine.uuids[0])]
    machine.set_card(0, fault="GPU_IS_LOST")
    os.kill(victim, signal.SIGABRT)
    sweep.release()
    assert [(row["state"], row["gpus"]) for row in bare.finished()] == [("succeeded", "1")] * 3


@pytest.mark.usefixtures("long_lease")
def test_a_small_run_starts_within_a_round_and_an_urgent_one_goes_first(bare):
    bare.start_worker(LABQ_SLOTS="1")
    sweep = Steered(bare, range(1, 5001), hold=True)
    bare.submit()
    sweep.wait_started()
    for names, priority in ((["low"], "low"), (["s1", "s2", "s3", "s4", "s5"], "normal"), (["high"], "high")):
        bare.submit(sweep.configure(names, priority=priority))
    sweep.release()
    bare.finished(bare.run_dir(2))
    order = sweep.started()
    assert order[:4] == ["1", "high", "2", "s1"]
    assert order.index("s5") < 15
    assert "low" not in order


@pytest.mark.usefixtures("long_lease")
@pytest.mark.heavy
def test_a_job_for_all_cards_is_not_starved_by_single_ones(bare):
    bare.start_worker(**Machine(bare.root / "nvml.json", cards=4).env, CUDA_VISIBLE_DEVICES=None)
    singles = bare.submit(bare.config(command="sleep 0.1{x}", grid={"x": list(range(3000))}))
    wait_until(lambda: bare.status(singles)["counts"]["succeeded"], "the singles to get going")
    bare.labq("run", "--gpus", "4", "true")
    assert bare.results()[0]["gpus"] == "0 1 2 3"
    assert bare.status(singles)["counts"]["waiting"]
