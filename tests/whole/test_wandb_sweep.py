"""A W&B sweep file, and a script that uses the real package, offline."""

import json
import shlex

import pytest

from tests.jobs import states

QUIET = {"WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}

SCRIPT = """
    import json, sys, wandb
    run = wandb.init(config={"optim": {"lr": 99}, "unswept": 1})
    print("config", json.dumps(dict(wandb.config)))
    assert run.offline and json.load(open(sys.argv[1]))["optim"] == wandb.config.optim
    for epoch in (1, 2):
        wandb.log({"val": {"acc": wandb.config.optim["lr"] * epoch}, "note": "no number"})
    run.summary["total"] = 7
"""


@pytest.mark.heavy
def test_a_script_gets_its_point_in_wandb_config_and_its_log_gives_the_metric(lab):
    lab.write("train.py", SCRIPT)
    lab.config(
        program="train.py",
        method="grid",
        command=["${env}", "${interpreter}", "${program}", "${args_json_file}"],
        metric={"name": "val.acc", "goal": "maximize"},
        parameters={"optim": {"parameters": {"lr": {"values": [0.1, 0.2]}}}, "seed": {"value": 3}},
        env=QUIET,
    )
    printed = lab.labq("grid", "sweep.yaml").stdout
    rows = lab.results()
    assert states(rows) == ["succeeded"] * 2
    assert [(row["optim.lr"], row["val.acc"], row["total"]) for row in rows] == [
        ("0.1", "0.2", "7.0"),
        ("0.2", "0.4", "7.0"),
    ]
    job = lab.run_dir() / "jobs" / rows[1]["job"]
    (line,) = (line for line in (job / "log.txt").read_text().splitlines() if line.startswith("config"))
    assert json.loads(line.removeprefix("config")) == {"optim": {"lr": 0.2}, "seed": 3, "unswept": 1}
    assert list(job.glob("out/wandb/offline-run-*"))
    (command,) = (shlex.split(line) for line in printed.splitlines() if "train.py" in line)
    assert command[1] == f"WANDB_SWEEP_PARAM_PATH={job}/config.yaml"
    (again,) = json.loads(lab.labq("grid", lab.run_dir() / "best.yaml", "--dry-run", "--json").stdout)
    assert again["params"] == {"optim.lr": 0.2, "seed": 3}
    lab.labq("best", lab.run_dir(), "-o", "final.yaml", "--seeds", 2)
    final = json.loads(lab.labq("grid", "final.yaml", "--dry-run", "--json").stdout)
    assert [(job["params"]["optim.lr"], job["params"]["seed"]) for job in final] == [(0.2, 4), (0.2, 5)]
    assert "cannot list 2" in lab.labq("best", lab.run_dir(), "--by", "optim.lr", "-o", "two.yaml", code=2).stderr
