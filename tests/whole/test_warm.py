"""Warm start through real workers."""

import json
from importlib.metadata import version

import pytest

from tests.lab import is_alive
from tests.waiting import wait_until

RANKS = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model(torch.ones(2) * dist.get_rank()).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    print("grad:", model.module.weight.grad.sum().item())
    dist.destroy_process_group()
"""


def records(lab):
    found = [json.loads(path.read_text()) for path in lab.run_dir().glob("jobs/*/result.json")]
    return sorted(found, key=lambda record: record["started"])


def test_a_sweep_turns_warm_says_so_and_takes_its_parents_along(lab):
    lab.write("job.py", "import numpy, os; print('parent:', open(f'/proc/{os.getppid()}/stat').read().split()[3])")
    lab.config(command="python job.py {x}", grid={"x": list(range(12))}, metrics={"parent": "parent: {}"})
    lab.labq("grid", "sweep.yaml")
    first, *_, last = records(lab)
    assert (first["start"], first["start_why"]) == ("cold", "no job has shown yet what it imports")
    assert (last["start"], last["start_why"]) == ("warm", "preloaded numpy")
    parents = {int(record["metrics"]["parent"]) for record in records(lab)}
    wait_until(lambda: not any(map(is_alive, parents)), "the parents to leave")
    lab.labq("grid", "sweep.yaml", "--set", "warm=false")
    assert {(record["start"], record["start_why"]) for record in records(lab)} == {("cold", "`warm` is false")}


def test_the_second_jobs_parent_is_started_while_the_first_job_runs(lab):
    lab.write("held.py", "import os, sys, threadpoolctl, time\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.02)")
    lab.config(command="python held.py {source}/go {x}", grid={"x": [1, 2]}, max_parallel=1)
    lab.submit()
    wait_until(lambda: set(lab.running("main.py")) & set(lab.running("held.py")), "a parent")
    lab.write("go", "")
    lab.finished()
    assert [record["start"] for record in records(lab)] == ["cold", "warm"]


def test_the_jobs_of_a_wandb_sweep_share_their_parents(lab):
    lab.write("job.py", "import os; print(open(f'/proc/{os.getppid()}/stat').read().split()[3])")
    lab.labq("grid", lab.config(program="job.py", method="grid", parameters={"x": {"values": list(range(10))}}))
    warm = [
        job for job in lab.run_dir().glob("jobs/*") if json.loads((job / "result.json").read_text())["start"] == "warm"
    ]
    workers = len(lab.ledger.hosts())
    assert len({(job / "log.txt").read_text() for job in warm}) <= workers < len(warm)


@pytest.mark.heavy
def test_ranks_forked_from_one_parent_train_together(local):
    local.write("job.py", RANKS)
    local.config(command="python job.py {x}", ddp=2, grid={"x": [1, 2]}, metrics={"grad": "grad: {}"})
    local.labq("train", "sweep.yaml")
    assert [(record["start"], record["metrics"]) for record in records(local)] == [
        ("cold", {"grad": 1.0}),
        ("warm", {"grad": 1.0}),
    ]
    lazy = "torch" if version("torch").startswith("2.0.") else "torch._dynamo"
    assert lazy in records(local)[1]["start_why"].partition(";")[0]


def test_a_group_that_must_start_cold_runs_again_at_no_cost(local):
    library = local.write("../site-packages/heavy.py", "import os; MODE = os.environ['MODE']").resolve()
    local.write("job.py", "import os, sys; os.environ['MODE'] = sys.argv[1]; import heavy; print('mode:', heavy.MODE)")
    env = {"PYTHONPATH": str(library.parent), "LABQ_PRELOAD": "heavy"}
    keys = {"ddp": 2, "grid": {"x": [1, 2]}, "metrics": {"mode": "mode: {}"}, "env": env, "max_lost": 0}
    local.labq("train", local.config(command="python job.py {x}", **keys))
    seen = [(record["start"], record["attempts"], record["metrics"]["mode"]) for record in records(local)]
    assert seen == [("cold", 1, 1), ("cold", 2, 2)]
