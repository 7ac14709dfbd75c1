"""`labq record` beside a bare process pool, a job's memory, and the consumer at scale."""

import inspect
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy
import psutil

from broker.ledger import Ledger
from broker.records import Ticket
from labq.model.attempt import AttemptResult, Verdict
from labq.model.outcome import Outcome
from labq.model.spec import MAIN_STAGE
from labq.model.states import State
from labq.recording.frames import decode_frame, encode_frame
from results.recording.dataset import Dataset
from results.rundir import RunDir

CORES = min(4, os.cpu_count())
CHUNK_S, FRAMES, ROUNDS, TURNS = 5, 50, 5, 5
MANY_CHUNKS, KEYS_PER_CHUNK, PARTS = 10_000, 100, 5


def render(seed, n_frames, work):
    """A fixed amount of computing for each frame, and a 640 x 480 picture that JPEG has to work on."""
    dice = numpy.random.default_rng(seed)
    for _ in range(n_frames):
        sum(number * number for number in range(work))
        rgb = dice.integers(0, 256, (60, 80, 3), "uint8").repeat(8, 0).repeat(8, 1)
        yield {"camera": {"rgb": rgb, "mask": rgb[..., 0] // 64}}


def peak_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0]) / 1e3


def ballast(seed, n_frames):
    for _ in range(n_frames):
        yield {"bytes": os.urandom(200_000), "peak_mb": peak_mb("self")}


def bare_chunk(folder, seed, work):
    for number, frame in enumerate(render(seed, FRAMES, work)):
        Path(folder, f"{seed}-{number}.pkl").write_bytes(encode_frame(frame))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


class Cluster:
    """A Redis, a worker and a consumer of its own, and a project."""

    def __init__(self, root, stack):
        self.root, self.project, self._stack = root, root / "project", stack
        self.project.mkdir()
        sources = map(inspect.getsource, (render, peak_mb, ballast))
        (self.project / "scenes.py").write_text("\n".join(["import os, numpy", *sources]))
        url = f"redis+socket://{root}/redis.sock"
        self._env = os.environ | {"LABQ_BROKER": url, "LABQ_HOME": str(root), "LABQ_SLOTS": str(CORES)}
        self._env["CUDA_VISIBLE_DEVICES"] = ""
        self._start("redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", "")
        wait_until((root / "redis.sock").exists)
        self.ledger = Ledger(url)
        self.consumer = psutil.Process(self._start(sys.executable, "-m", "results").pid)
        self._start(sys.executable, "-m", "celery", "-A", "workers", "worker", "-Q", "gpu")
        wait_until(lambda: self.ledger.hosts() and self.ledger.consumers())

    def _start(self, *argv):
        child = subprocess.Popen(
            argv, cwd=self.root, env=self._env, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        self._stack.callback(child.wait)
        self._stack.callback(child.kill)
        return child

    def record(self, name, *flags, **keys):
        (self.project / f"{name}.yaml").write_text(json.dumps({"ds_dir": str(self.root / name), **keys}))
        argv = [sys.executable, "-m", "producers.record", f"{name}.yaml", *flags]
        done = subprocess.run(argv, cwd=self.project, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


def throughput(cluster):
    def frame_s(work):
        began = time.process_time()
        list(map(encode_frame, render(0, 5, work)))
        return (time.process_time() - began) / 5

    frame_s(0)  # imports
    fixed = frame_s(0)
    work = int(1e6 * (CHUNK_S / FRAMES - fixed) / (frame_s(10**6) - fixed))
    n_chunks = CORES * ROUNDS
    pool_s, whole_s, busy_s = [], [], []
    for turn in range(TURNS):  # alternately, since a machine's speed drifts
        pool_s.append(time_pool(cluster.root / f"bare{turn}", n_chunks, work))
        whole_s.append(time_record(cluster, f"speed{turn}", n_chunks, work))
        busy_s.append(last_runs_span(cluster))
    assert (cluster.root / "bare0/1-7.pkl").read_bytes() == (cluster.root / "speed0/dumps/1-7.pkl").read_bytes()
    print(f"{n_chunks} chunks of {median(pool_s) / ROUNDS:.1f} s on {CORES} cores, the median of {TURNS} turns")
    print(f"  multiprocessing.Pool             {n_chunks * FRAMES / median(pool_s):5.1f} frames/s")
    for what, seconds in (("labq record, the whole command", whole_s), ("from its first chunk to its last", busy_s)):
        shares = [theirs / ours for theirs, ours in zip(pool_s, seconds, strict=True)]
        print(f"  {what:32} {median(shares):.0%} of the pool ({min(shares):.0%} to {max(shares):.0%})")


def time_pool(folder, n_chunks, work):
    folder.mkdir()
    began = time.monotonic()
    with multiprocessing.Pool(CORES) as pool:
        pool.starmap(bare_chunk, [(folder, seed, work) for seed in range(n_chunks)], chunksize=1)
    return time.monotonic() - began


def time_record(cluster, name, n_chunks, work):
    began = time.monotonic()
    cluster.record(
        name, function="scenes.render", scene_kwargs={"work": work}, n_chunks=n_chunks, n_frames_per_chunk=FRAMES
    )
    return time.monotonic() - began


def last_runs_span(cluster):
    run = RunDir.under(cluster.project / "runs")[-1]
    chunks = [run.job(job.name).stored_outcome() for job in run.read_plan()[1]]
    return max(chunk.started + chunk.seconds for chunk in chunks) - min(chunk.started for chunk in chunks)


def job_memory(cluster):
    for count in (20, 2000):
        cluster.record(f"long{count}", function="scenes.ballast", n_chunks=1, n_frames_per_chunk=count)
        last = decode_frame((cluster.root / f"long{count}/dumps/0-{count - 1}.pkl").read_bytes())
        print(f"a chunk of {count:,} frames of 200 kB: the job peaks at {last['peak_mb']:.0f} MB")


def consumer_at_scale(cluster):
    """This process stands in for the workers, and every shard is a link to one. The consumer and Redis are real."""
    sizes = {"n_chunks": MANY_CHUNKS, "n_frames_per_chunk": KEYS_PER_CHUNK}
    run = RunDir(
        Path(cluster.record("many", "--detach", function="scenes.ballast", format="tar", queue="none", **sizes))
    )
    (plan, jobs), run_id, ledger = run.read_plan(), run.read_info().id, cluster.ledger
    dataset, generation = Dataset.of(plan), ledger.progress(run_id).generation
    first = dataset.chunk(0)
    with first.staging() as folder:
        first.commit(folder, first.write(folder, [encode_frame(None)] * KEYS_PER_CHUNK))
    first.settle()
    receipt = next((dataset.dir.chunks / "0").iterdir())
    print(f"{MANY_CHUNKS:,} chunks and {MANY_CHUNKS * KEYS_PER_CHUNK:,} keys: the consumer's CPU time for each chunk")
    step, spent = MANY_CHUNKS // PARTS, 0.0
    for start in range(0, MANY_CHUNKS, step):
        before, part = sum(cluster.consumer.cpu_times()[:2]), jobs[start : min(start + step, MANY_CHUNKS - 1)]
        for job in part:
            finish(ledger, run_id, generation, job, dataset, receipt)
        count = start + len(part)
        wait_until(lambda count=count: len(dataset.dir.seeds_list.read_bytes().split()) >= count)
        spent = sum(cluster.consumer.cpu_times()[:2])
        print(f"  chunks {start:>5,} to {start + step:>6,}: {(spent - before) / len(part) * 1e3:.2f} ms")
    finish(ledger, run_id, generation, jobs[-1], dataset, receipt)
    wait_until(run.finished.exists)
    assert len(dataset.dir.read_keys("all")) == MANY_CHUNKS * KEYS_PER_CHUNK
    closing_s = sum(cluster.consumer.cpu_times()[:2]) - spent
    print(
        f"  the last check and the key pickles: {closing_s:.1f} s. Peak memory: {peak_mb(cluster.consumer.pid):.0f} MB"
    )


def finish(ledger, run_id, generation, job, dataset, receipt):
    if seed := job.seed.data:
        os.link(dataset.dir.shard(0), dataset.dir.shard(seed))
        (folder := dataset.dir.chunks / str(seed)).mkdir()
        os.link(receipt, folder / receipt.name)
    ticket = Ticket(run_id, job.name, MAIN_STAGE, 1)
    assert ledger.claim(ticket, "benchmark", generation, Outcome(State.RUNNING, 1))
    outcome = Outcome(State.SUCCEEDED, 1, {"frames": KEYS_PER_CHUNK})
    ledger.finish(ticket, generation, AttemptResult(Verdict.SUCCEEDED, outcome))


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        cluster = Cluster(Path(folder), stack)
        throughput(cluster)
        job_memory(cluster)
        consumer_at_scale(cluster)


if __name__ == "__main__":
    main()
