"""The examples, and the package as a user installs it."""

import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.jobs import Steered
from tests.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]


def copy_example(lab, name):
    shutil.copytree(ROOT / "examples" / name, lab.dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))


def test_the_demo_learns_and_gives_what_its_command_gives_by_hand(lab):
    copy_example(lab, "digits")
    lab.labq("grid", "sweep.yaml", "--set", "grid={lr: [1e-4, 1e-2], width: 128}", "--set", "seeds=1")
    best = lab.summary()[0]
    assert float(best["accuracy_mean"]) > 95
    by_hand = lab.run("python", "train.py", "--lr", best["lr"], "--width", best["width"], "--seed", "1")
    assert by_hand.stdout.endswith(f"accuracy: {best['accuracy_mean']}%\n")


def test_the_base_to_new_example_resumes_after_a_kill_without_repeating_a_job(local):
    copy_example(local, "base_to_new")
    run = local.submit("sweep.yaml", "--set", "grid.alpha=1.0", "--set", "seeds=1")
    wait_until(lambda: len(list(run.glob("jobs/*/result.json"))) >= 2, "two jobs to end", 120)
    done = [path.parent.name for path in run.glob("jobs/*/result.json")]
    while processes := local.processes():
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(local.root / "home")
    printed = local.labq("resume", run).stdout
    assert {row["attempts"] for row in local.results() if row["job"] in done} == {"1"}
    assert [row["dataset"] for row in local.summary()] == ["digits", "wine", "average"]
    base, new, harmonic = (float(local.summary()[-1][f"{name}_mean"]) for name in ("base", "new", "H"))
    assert harmonic == pytest.approx(2 * base * new / (base + new))
    assert "average" in printed


def test_a_wheel_runs_a_sweep_from_a_folder_with_a_space_and_modules_named_like_ours(local):
    checkout, venv = local.root / "checkout", local.root / "my env"
    checkout.mkdir()
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    for name in ("labq", "broker", "workers", "producers", "results"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    local.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", local.root, checkout)
    shutil.rmtree(checkout)
    local.run(sys.executable, "-m", "venv", "--without-pip", venv)
    (wheel,) = local.root.glob("*.whl")
    local.run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", "--no-index", wheel)
    # The dependencies come from this environment, and its editable labq does not: .pth files are not followed.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    local.dir = local.dir.rename(local.root / "my project")
    Steered(local, [1, 2])
    local.write("job.py", "import labq, results, workers\nprint('score:', results.MINE + workers.MINE, labq.__file__)")
    local.write("results.py", "MINE = 3")
    local.write("workers/__init__.py", "MINE = 4")
    for command in ([venv / "bin/labq", "grid"], [venv / "bin/python", "-m", "producers.grid"]):
        local.run(*command, "sweep.yaml")
        assert [row["score"] for row in local.results()] == ["7.0", "7.0"]
    assert str(packages) in (local.run_dir() / "jobs/x-1/log.txt").read_text()
