"""What every job of a chaos run executes. It keeps a log of its own, so that the checks need not believe labq.

python job.py NATURE, where NATURE is one of these words and a number:

    plain     works for a moment
    long      works for longer than two leases, in its first two attempts
    stubborn  leaves behind a detached grandchild that ignores SIGTERM
    flaky     fails once, and so needs the only retry that it has
    hopeless  always fails
    bulky     has a large output, where hosts share no disk
    probe     waits until every card of the cluster has such a job

Two ranks of a group hold a connection, and each fails if the other goes away, as torch's would. Where hosts share
no disk, each attempt also replaces the outputs of the one before with its own.
"""

import hashlib
import json
import os
import select
import signal
import socket
import sys
import time

BEAT_S = 0.1
MODEL = "model.bin"


def note(event, **more):
    env = os.environ
    line = {
        "event": event,
        "at": time.time(),
        "job": f"{env['CHAOS_RUN']}/{os.path.basename(env['LABQ_JOB_DIR'])}",
        "attempt": int(env["LABQ_ATTEMPT"]),
        "rank": int(env.get("RANK", 0)),
        **more,
    }
    with open(os.path.join(env["CHAOS_DIR"], "jobs.jsonl"), "a") as log:
        log.write(json.dumps(line) + "\n")


def begin():
    env = os.environ
    cards = [card for card in env["CUDA_VISIBLE_DEVICES"].split(",") if card]
    note("start", worker=env["CHAOS_WORKER"], runner=os.getppid(), cards=cards, size=int(env.get("WORLD_SIZE", 1)))


def beat():
    time.sleep(BEAT_S)
    note("beat")


def end(how):
    note("end", how=how)
    sys.exit({"well": None, "badly": "RuntimeError: its own fault", "alone": "ConnectionError: Broken pipe"}[how])


def leave_grandchild():
    if not os.fork():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork():
            os._exit(0)
        while True:
            beat()


def model(job, attempt):
    """Its first line says whose it is."""
    head = f"{job} {attempt}\n".encode()
    return head + hashlib.sha256(head).digest() * (250_000 if "bulky" in job else 1000)


def write_outputs(attempt):
    out = os.environ["LABQ_OUT"]
    for name in os.listdir(out):
        if name.startswith("by-"):
            os.unlink(f"{out}/{name}")
    open(f"{out}/by-{attempt}", "w").close()
    with open(f"{out}/{MODEL}", "wb") as file:
        file.write(model(os.path.basename(os.environ["LABQ_JOB_DIR"]), attempt))


def read_input(folder):
    with open(f"{folder}/{MODEL}", "rb") as file:
        job, attempt = file.readline().decode().split()
        file.seek(0)
        note("input", by=int(attempt) if file.read() == model(job, attempt) else 0)


def meet():
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        server = socket.create_server(address)
        while not select.select([server], [], [], 0)[0]:
            beat()
        return server.accept()[0]
    while (peer := socket.socket()).connect_ex(address):
        beat()
    return peer


def hear(peer):
    """Whether the other rank has done its work."""
    if not select.select([peer], [], [], 0)[0]:
        return False
    if not peer.recv(1, socket.MSG_PEEK):
        raise ConnectionError
    return True


def main(nature, number):
    home, attempt = os.environ["CHAOS_DIR"], int(os.environ["LABQ_ATTEMPT"])
    begin()
    has_outputs = "CHAOS_OUTPUTS" in os.environ and os.environ.get("RANK", "0") == "0"
    if has_outputs and sys.argv[3:]:
        read_input(sys.argv[3])
    if nature == "stubborn":
        leave_grandchild()
    if nature == "probe":
        os.makedirs(f"{home}/probes/{number}", exist_ok=True)
        while len(os.listdir(f"{home}/probes")) < int(os.environ["CHAOS_CARDS"]):
            beat()
    peer = meet() if os.environ.get("WORLD_SIZE") == "2" else None
    beats = 2 + number % 7 + (15 if attempt > 1 else 0)  # a successor is still there when a stale attempt reports
    for _ in range(int(os.environ["CHAOS_LONG_BEATS"]) if nature == "long" and attempt <= 2 else beats):
        if os.path.exists(f"{home}/calm"):
            break
        beat()
        if peer:
            hear(peer)
    if has_outputs:
        write_outputs(attempt)
    mark = os.path.join(os.environ["LABQ_OUT"], "failed")
    if nature == "hopeless" or (nature == "flaky" and os.environ.get("RANK") != "0" and not os.path.exists(mark)):
        open(mark, "w").close()
        end("badly")
    if peer:
        peer.sendall(b".")
        while not hear(peer):
            beat()
    print(f"number: {number}\nby: {attempt}")
    end("well")


def frames(seed, n_frames):
    is_job = "LABQ_ATTEMPT" in os.environ  # the producer tries it too
    if is_job:
        begin()
    for index in range(n_frames):
        if is_job:
            beat()
        if is_job and index == n_frames - 1:  # the recorder does not come back after the last frame
            note("end", how="well")
        yield {"seed": seed, "index": index}


if __name__ == "__main__":
    word, _, digits = sys.argv[1].partition("-")
    try:
        main(word, int(digits))
    except ConnectionError:
        end("alone")
