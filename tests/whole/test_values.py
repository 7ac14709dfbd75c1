"""Values reach real jobs as they were typed: through `env`, in warm starts, and in an ASCII locale."""

import json
import subprocess

import pytest

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "ascii"}


def starts(lab):
    return [json.loads(path.read_text())["start"] for path in lab.run_dir().glob("jobs/*/result.json")]


def test_each_job_has_its_own_variables_in_a_warm_start_and_a_resume_may_not_change_them(lab):
    library = lab.write("../site-packages/heavy.py", "import os; X = os.environ['X']").resolve()
    job = """
        import os, heavy
        assert os.environ["DIR"] == os.environ["LABQ_OUT"]
        print("x:", heavy.X, "hash:", hash("a") % 1000, "parent:", open(f"/proc/{os.getppid()}/stat").read().split()[3])
    """
    lab.write("job.py", job)
    env = {"X": "{x}", "DIR": "{out}", "PYTHONHASHSEED": "{seed}"}
    env |= {"PYTHONPATH": str(library.parent), "LABQ_PRELOAD": "heavy"}
    metrics = {"got": "x: {}", "hash": "hash: {}", "parent": "parent: {}"}
    lab.labq(
        "grid", lab.config(command="python job.py", env=env, grid={"x": [*range(8)]}, seeds=[1, 2], metrics=metrics)
    )
    rows = lab.results()
    assert all(float(row["got"]) == float(row["x"]) for row in rows)
    assert len({(row["seed"], row["hash"]) for row in rows}) == len({row["hash"] for row in rows}) == 2
    assert starts(lab).count("warm") >= 8
    assert len({row["parent"] for row in rows}) <= 6  # each of two workers has one for each seed, and a cold one
    listed = lab.labq("grid", "sweep.yaml", "--dry-run").stdout.splitlines()
    assert listed[-1].startswith("X=7 PYTHONHASHSEED=2 ")
    assert "env.X:" in lab.labq("resume", lab.run_dir(), "--set", "env.X=1{x}", code=2).stderr


@pytest.mark.heavy
def test_an_ascii_locale_changes_no_value_and_gives_no_traceback(local):
    local.dir = local.dir.rename(local.root / "expérience")
    local.env |= ASCII
    job = """
        import labq, os, sys
        (labq.context().out / "seen").write_text(ascii([sys.argv[1], os.environ["WORD"]]))
        labq.log(score=1)
    """
    local.write("entraîne.py", job)
    words = ["é", "猫", "naïve", "ü"]
    keys = {"grid": {"w": words}, "env": {"WORD": "{w}"}, "metrics": {"précision": {"key": "score"}}}
    local.labq("grid", local.config("données.yaml", command="python entraîne.py {w}", **keys))
    seen = {path.read_text() for path in local.run_dir().glob("jobs/*/out/seen")}
    for word in words:
        subprocess.run(["python", "entraîne.py", word], cwd=local.dir, env=local.env | {"WORD": word}, check=True)
        assert (local.dir / "seen").read_text() in seen
    assert "warm" in starts(local)
    assert [row["w"] for row in local.results()] == words
    for command in (["status", "0"], ["report", "0"], ["grid", "données.yaml", "--dry-run"], ["down"]):
        local.labq(*command)
    assert not any("Traceback" in log.read_text() for log in local.root.glob("home/*/*.log"))
