"""The examples, and the package as a user installs it."""

import shutil
import sys
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tests.jobs import Steered
from tests.smtp import SmtpServer
from tests.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]


def copy_example(lab, name):
    shutil.copytree(ROOT / "examples" / name, lab.dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))


@pytest.mark.heavy
def test_the_demo_learns_and_gives_what_its_command_gives_by_hand(lab):
    copy_example(lab, "digits")
    lab.labq("grid", "sweep.yaml", "--set", "grid={lr: [1e-4, 1e-2], width: 128}", "--set", "seeds=1")
    best = lab.summary()[0]
    assert float(best["accuracy_mean"]) > 95
    by_hand = lab.run("python", "train.py", "--lr", best["lr"], "--width", best["width"], "--seed", "1")
    assert by_hand.stdout.endswith(f"accuracy: {best['accuracy_mean']}%\n")


@pytest.mark.heavy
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


def build_wheel(lab):
    checkout = lab.root / "checkout"
    checkout.mkdir()
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    for name in ("labq", "broker", "workers", "producers", "results"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    lab.run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", lab.root, checkout)
    shutil.rmtree(checkout)
    (wheel,) = lab.root.glob("*.whl")
    return wheel


def requirements(distribution):
    """What pip installs for it when no extra is asked for."""
    asked = map(Requirement, distribution.requires or ())
    return [each for each in asked if not each.marker or each.marker.evaluate({"extra": ""})]


def declared_by(wheel):
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    return requirements(metadata.PathDistribution(info))


def link_dependencies(wheel, packages):
    """Bring what the wheel declares over from this environment, and nothing that merely happens to be here."""
    wanted, seen = declared_by(wheel), set()
    while wanted:
        distribution = metadata.distribution(wanted.pop().name)
        if distribution.name not in seen:
            seen.add(distribution.name)
            wanted += requirements(distribution)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                with suppress(FileExistsError):  # a namespace that several share
                    (packages / top).symlink_to(distribution.locate_file(top))


@pytest.mark.heavy
def test_a_wheel_runs_a_sweep_from_a_folder_with_a_space_and_modules_named_like_ours(local):
    wheel, venv = build_wheel(local), local.root / "my env"
    local.run(sys.executable, "-m", "venv", "--without-pip", venv)
    local.run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", "--no-index", wheel)
    (packages,) = venv.glob("lib/*/site-packages")
    link_dependencies(wheel, packages)

    local.dir = local.dir.rename(local.root / "my project")
    Steered(local, [1, 2])
    local.write("job.py", "import labq, results, workers\nprint('score:', results.MINE + workers.MINE, labq.__file__)")
    local.write("results.py", "MINE = 3")
    local.write("workers/__init__.py", "MINE = 4")
    for command in ([venv / "bin/labq", "grid"], [venv / "bin/python", "-m", "producers.grid"]):
        local.run(*command, "sweep.yaml")
        assert [row["score"] for row in local.results()] == ["7.0", "7.0"]
    assert str(packages) in (local.run_dir() / "jobs/x-1/log.txt").read_text()


IMPORT_ALL = """
    import importlib, pkgutil
    for name in ("broker", "workers", "producers", "results"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
            if not module.name.endswith("__main__") and ".runner." not in module.name:
                importlib.import_module(module.name)
"""
# Tornado stands in for torch as a preloaded library that imports asyncio.
SCORE = """
    import pickle, sys, tornado.ioloop
    frame = pickle.load(open(f"data/dumps/{sys.argv[1]}-0.pkl", "rb"))
    print("score:", 12 / (frame["seed"] - 1))
"""


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_a_new_environment_of_the_oldest_and_the_newest_python_does_a_weeks_work(local, version):
    wheel, venv = build_wheel(local), local.root / "env"
    local.run(f"python{version}", "-m", "venv", venv)
    local.env["PATH"] = f"{venv / 'bin'}:{local.env['PATH']}"
    local.run("pip", "install", wheel, timeout=600)
    assert not list(venv.glob("lib/*/site-packages/torch")), "it takes gigabytes, and only jobs import it"
    local.run("python", local.write("everything.py", IMPORT_ALL))

    local.write("scenes.py", "def frames(seed, n_frames): return [{'seed': seed}] * n_frames")
    local.labq(
        "record", local.config("data.yaml", ds_dir="data", function="scenes.frames", n_chunks=3, n_frames_per_chunk=2)
    )
    local.write("job.py", SCORE)
    work = {
        "command": "python job.py {x}",
        "metrics": {"score": "score: {}"},
        "env": {"LABQ_PRELOAD": "tornado.ioloop"},
    }
    assert "Did you mean `grid`?" in local.labq("grid", local.config(**work, gird={"x": [1]}), code=2).stderr
    assert "ZeroDivisionError" in local.labq("grid", local.config(**work, grid={"x": [0, 1]}), code=1).stderr
    local.write("job.py", SCORE.replace("- 1", "+ 1"))
    local.labq("resume", "sweep", "--resnapshot")
    local.labq("resume", "sweep", "--set", "grid.x=[0, 1, 2]")
    assert [row["score"] for row in local.results()] == ["-12.0", "6.0", "4.0"]
    assert "preloaded tornado" in (local.run_dir() / "jobs/x-2/result.json").read_text()
    assert r"\begin{tabular}" in local.labq("report", "sweep", "--format", "latex").stdout

    with SmtpServer() as server:
        mail = {"to": "me@lab.org", **server.settings}
        local.labq("train", local.config("best.yaml", **work, params={"x": 1}, ddp=2, mail=mail))
        assert "FINISHED" in server.wait_for_mail().subject
