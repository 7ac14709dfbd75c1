"""Tuning, choosing and confirming, through a real Redis, worker and consumer."""

import json

import pytest
import yaml

import producers
from labq.errors import BadInput

# On wine a low rate is best, and on iris a high one. The best point of all fails on its second seed.
TRAIN = """
    import argparse
    parser = argparse.ArgumentParser()
    for name in ("method", "lr", "value", "dataset", "seed", "out"):
        parser.add_argument("--" + name, default="0")
    a = parser.parse_args()
    assert (a.value, a.seed) != ("9", "2")
    open(a.out + "/model.pt", "w").close()
    print("val: 1")
    print("val:", 50 + float(a.value) + float(a.lr) * (-100 if a.dataset == "wine" else 200))
"""
TUNE = """
    command: python train.py {args} --out {out}
    grid:
    - {method: erm, lr: [1e-3, 1e-2]}
    - {method: mix, lr: 1e-3, value: [2, 9]}
    datasets: [wine, iris]
    seeds: [1, 2]
    metrics: {val: "val: {}"}
    maximize: val
"""
OUTDONE = "An incomplete point is better so far: val 59.05"


def planned(lab, path):
    jobs = json.loads(lab.labq("grid", path, "--dry-run", "--json").stdout)
    return [" ".join(job["argv"][3:-2:2]) for job in jobs]


@pytest.mark.heavy
def test_each_methods_winner_is_named_and_confirmed_on_fresh_seeds(lab):
    lab.write("train.py", TRAIN), lab.write("sweep.yaml", TUNE)
    assert OUTDONE in lab.labq("grid", "sweep.yaml", code=1).stdout
    run = lab.run_dir()
    assert OUTDONE in (run / "report.html").read_text() and OUTDONE in (run / "best.yaml").read_text()
    assert yaml.safe_load((run / "best.yaml").read_text())["params"] == {"method": "mix", "lr": "1e-3", "value": 2}

    erm, mix = json.loads(lab.labq("best", 0, "--by", "method", "--json", "-o", "far/away/final.yaml").stdout)
    assert (erm["params"], erm["mean"], erm["outdone_by"]) == ({"method": "erm", "lr": 0.01}, 50.5, None)
    assert (mix["params"]["value"], mix["outdone_by"]["params"]["value"]) == (2, 9)
    assert [job["checkpoints"] for job in mix["jobs"]] == [[f"{job['out']}/model.pt"] for job in mix["jobs"]]
    places = [f"{seed} {dataset}" for dataset in ("wine", "iris") for seed in (3, 4, 5)]
    assert planned(lab, "far/away/final.yaml") == [f"{a} {b}" for a in ("erm 1e-2", "mix 1e-3 2") for b in places]

    each = ("best", 0, "--by", "method,dataset", "-o", "far/away/final.yaml", "--seeds")
    assert "--overwrite" in lab.labq(*each, "7,", code=2).stderr
    assert "Seed 2 was used in tuning" in lab.labq(*each, "7,2", code=2).stderr
    assert "An incomplete point is better so far" in lab.labq(*each, "7,", "--overwrite").stdout
    expected = ["erm 1e-3 7 wine", "erm 1e-2 7 iris", "mix 1e-3 2 7 wine", "mix 1e-3 2 7 iris"]
    assert planned(lab, "far/away/final.yaml") == expected

    script = "import producers as p; r = p.load(0); r.cancel(); print(r.wait().state, len(p.load('sweep').results()))"
    assert lab.run("python", "-c", script, LABQ_BROKER=f"redis+socket://{lab.dir}/none").stdout == "failed 16\n"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "keys",
    [
        {"zip": {"method": ["a", "a", "b"], "lr": [1, 2, 3]}, "params": {"value": 1}},
        {"grid": {"method": ["a", "b"], "lr": [2, 3]}, "exclude": [{"method": "a", "lr": 3}]},
        {"search": {"method": "random", "points": 4, "space": {"method": ["a", "b"], "lr": [2, 3]}}},
    ],
)
def test_the_confirming_config_runs_the_winners_through_all_stages(lab, keys):
    lab.write("train.py", TRAIN)
    command = "python train.py {args} --out {out}"
    test = {"command": command, "after": "train", "datasets": ["wine", "iris"], "metrics": {"val": "val: {}"}}
    stages = {"train": {"command": command, "datasets": ["big"]}, "test": test}
    lab.labq("grid", lab.config(**keys, stages=stages, seeds=[0], maximize="val"))
    options = ("--by", "method", "--by", "dataset", "--seeds", 1, "-o", "sub/final.yaml", "--json")
    winners = json.loads(lab.labq("best", 0, *options).stdout)
    lab.labq("grid", "sub/final.yaml")
    ran = {(row["method"], int(row["lr"]), row["dataset"], row["seed"]) for row in lab.results()}
    won = [(each["params"]["method"], each["params"]["lr"], each["by"]["dataset"]) for each in winners]
    assert len(won) == 4 and ran == {(m, lr, each, "1") for m, lr, dataset in won for each in (dataset, "big")}


def test_a_loaded_run_gives_its_series_as_rows(lab):
    lab.write("train.py", TRAIN)
    keys = {"grid": [{"value": [2]}, {"lr": [1]}], "seeds": [1], "metrics": {"val": "val: {}"}}
    lab.labq("grid", lab.config(command="python train.py {args} --out {out}", **keys))
    run = producers.load(lab.run_dir())
    rows = run.series("val")
    assert list(rows[0]) == ["job", "stage", "param.value", "lr", "dataset", "seed", "step", "value"]
    assert [(row["param.value"], row["seed"], row["value"]) for row in rows] == [
        (2, 1, 1),
        (2, 1, 52),
        (None, 1, 1),
        (None, 1, 250),
    ]
    assert rows[0]["step"] < rows[1]["step"]
    with pytest.raises(BadInput, match="Did you mean val"):
        run.series("vall")
