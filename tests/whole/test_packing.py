"""`per_gpu: auto` with real workers: on the NVML stand-in, and on a real card where there is one."""

import json
import shutil
from statistics import fmean

import pytest

from labq.errors import BadInput
from producers.planning.kinds import plan_config
from tests.jobs import states
from tests.nvml.machine import Machine
from tests.waiting import wait_until

# python job.py HOME NAME GIB: job 0 runs at once; the others hold their memory for as long as HOME/hold exists.
LOADING = """
    import os, sys, time, load
    home, name, gib = sys.argv[1], sys.argv[2], float(sys.argv[3])
    def wait_while(file):
        while name != "0" and os.path.exists(os.path.join(home, file)):
            time.sleep(0.05)
    load.take(min(gib, 4), busy=10)
    with open(os.path.join(home, "started"), "a") as log:
        print(name, file=log)
    load.wait_until_sampled(5 if name == "0" else 1)
    wait_while("calm")
    load.take(gib, busy=10)
    wait_while("hold")
"""
TRAINING = """
    import os, sys, time, torch
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(int(float(sys.argv[1]) * total), dtype=torch.uint8, device="cuda")
    weights, began = torch.randn(64, 64, device="cuda"), time.monotonic()
    while time.monotonic() - began < 8:
        (weights @ weights).sum().item()
        time.sleep(0.005)
"""
AUTO = {"per_gpu": "auto"}
needs_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a real GPU")


@pytest.fixture
def card(bare):
    """A worker with one card of 16 GiB."""
    bare.env |= {**Machine(bare.root / "nvml.json", cards=1).env, "CUDA_VISIBLE_DEVICES": None}
    bare.write("job.py", LOADING)
    bare.start_worker()
    return bare


def sweep(lab, sizes, **keys):
    pairs = {"x": list(range(len(sizes))), "gib": sizes}
    return lab.config(command="python job.py {source} {x} {gib}", zip=pairs, warm=False, **keys)


def uses(run):
    return {path.parent.name: json.loads(path.read_text())["gpu_use"] for path in run.glob("jobs/*/result.json")}


def crowds(run):
    return {job: use["jobs"] for job, use in uses(run).items()}


def test_jobs_are_packed_after_the_first_and_one_that_outgrows_its_share_runs_again_alone_for_free(card):
    card.write("hold", ""), card.write("calm", "")
    producer = card.spawn("labq", "grid", sweep(card, [4, 12, 4, 4, 4, 4, 4, 17], resources=AUTO))
    wait_until(lambda: len(card.lines("started")) == 4, "three jobs to share the card", 60)
    assert card.status()["counts"]["running"] == 3
    (card.dir / "calm").unlink()
    wait_until(lambda: list(card.run_dir().glob("jobs/*/attempts/1/result.json"))[1:], "the large job to fail")
    (card.dir / "hold").unlink()
    rows, crowd = card.finished(), crowds(card.run_dir())
    assert states(rows) == ["succeeded"] * 7 + ["failed"]  # the last fits on no card, and so is not tried for ever
    assert [row["attempts"] for row in rows[:2]] == ["1", "2"]
    assert [crowd[row["job"]] for row in rows[:4]] == [1, 1, 3, 3]
    assert all(crowd[row["job"]] <= 2 for row in rows[4:])
    assert producer.wait(60) == 1
    assert "1 failed: out of GPU memory\n" in producer.log.read_text()
    assert "Up to 3 shared a card." in producer.log.read_text()


def test_the_summary_suggests_packing_to_a_run_that_used_little_of_its_card(card):
    said = card.labq("grid", sweep(card, [2, 1])).stderr
    shares = [use["busy"] for use in uses(card.run_dir()).values() if "busy" in use]
    # A sample is several NVML calls, so one at a job's start or end may find its memory on an idle card.
    assert 0 < max(shares) <= 0.1
    assert f"up to 2.0 of a card's 16 GiB, and one alone kept it busy {fmean(shares):.0%} of the time" in said
    assert "`resources: {per_gpu: auto}` would put up to 6 on a card." in said


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"resources": {"per_gpu": "many"}}, "a whole number of at least 1 or `auto`"),
        ({"resources": {"per_gpu": -1}}, "a whole number of at least 1 or `auto`"),
        ({"resources": AUTO, "ddp": {"ranks": 2, "nodes": 2}}, "span several"),
    ],
)
def test_packing_that_cannot_be_done_is_refused(tmp_path, monkeypatch, keys, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=complaint):
        plan_config({"command": "true", **keys})


@pytest.mark.gpu
@needs_gpu
def test_on_a_real_card_small_jobs_share_and_two_large_ones_get_it_in_turn(local):
    local.write("train.py", TRAINING)
    shares = [0.001] * 4 + [0.6, 0.601]
    keys = {"command": "python train.py {share} {x}", "zip": {"share": shares, "x": list(range(6))}}
    run = local.submit(local.config(**keys, resources=AUTO), CUDA_VISIBLE_DEVICES="0")
    assert states(local.finished(run, timeout=170)) == ["succeeded"] * 6
    assert max(crowds(run).values()) > 1


@pytest.mark.gpu
@needs_gpu
def test_on_a_real_card_the_summary_suggests_packing(local):
    local.write("train.py", TRAINING)
    config = local.config(command="python train.py {share}", grid={"share": [0.001, 0.002]})
    assert "per_gpu: auto" in local.labq("grid", config, CUDA_VISIBLE_DEVICES="0").stderr
