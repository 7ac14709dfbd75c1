"""Which edits count as other code, for real jobs (see docs/explanation/source.md#the-same-code)."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from labq.model.outcome import UNSTARTED
from results.code import RunCode, differences
from results.rundir import RunDir

PYTHON = ["extra.py", "lib/tool.py", "plot.py"]
ALL_PYTHON = [*PYTHON, "tabnanny.py", "new_plot.py"]
BLIND = [*ALL_PYTHON, "figs/a.png"]  # which native.py names
# By name: what a job does, and the files that then count. Names are put together, so that no mention gives them away.
QUICK = {
    "plain": ("pass", []),
    "import": ("import extra", ["extra.py"]),
    "package": ("__import__('importlib').import_module('lib.tool')", ["lib/tool.py"]),
    "runpy": ("__import__('runpy').run_path(EXTRA)", ["extra.py"]),
    "exec": ("exec(open(EXTRA).read())", ["extra.py"]),
    "prompt": ("open('prompt' + '.' + 'md').read()", ["prompt.md"]),
    "own config": ("open('sweep' + '.' + 'yaml').read()", ["sweep.yaml"]),
    "listing": ("os.listdir('fig' + 's')", ["figs/a.png", "figs/new.png"]),
    "shadow": ("import tabnanny", ["tabnanny.py"]),
    "child": ("run([sys.executable, EXTRA])", ["extra.py"]),
    "isolated child": ("run([sys.executable, '-I', '-c', ''])", BLIND),
    "cat": ("run(['cat', 'prompt' + '.' + 'md'])", [*BLIND, "prompt.md"]),
    "harmless": ("run(['git', 'rev-parse', 'HEAD']); os.system('uname -a | head -1')", []),
    "killed": ("import extra; os.kill(os.getpid(), 9)", ["extra.py"]),
}
SLOW = {
    "no site": ("run([sys.executable, '-uS', '-c', ''])", BLIND),
    "bare environment": ("run([sys.executable, '-c', ''], env={})", BLIND),
    "shell": ("os.system('cat *' + '.' + 'py')", BLIND),
    "exec another": ("os.execvp('env', ['env'])", BLIND),
    "python in a shell": ("os.system('python ' + EXTRA)", ["extra.py"]),
    "fork": ("os.wait() if os.fork() else (__import__('extra'), os._exit(0))", ["extra.py"]),
    "spawn": ("__import__('multiprocessing').get_context('spawn').Pool(1).apply(exec, ['import extra'])", ["extra.py"]),
    "bytecode": ("import extra; assert os.path.exists(extra.__cached__)", ["extra.py"]),  # left by an earlier job
    "original": ("open(os.environ['LABQ_SOURCE'] + '/prompt' + '.' + 'md')", ["prompt.md"]),
    "native": ("import native", ["figs/a.png"]),
    "torch": ("import torch; list(torch.utils.data.DataLoader([1, 2], num_workers=1))", []),
}

TRAINER = """
    import labq, torch, lib.tool
    class Net(labq.Trainer):
        def make_datasets(self): return {"train": torch.utils.data.TensorDataset(torch.ones(4, 1))}
        def make_model(self): return torch.nn.Linear(1, 1)
        def make_optimizer(self, model): return torch.optim.SGD(model.parameters(), 0.1)
        def step(self, model, batch): return model(batch[0]).sum()
"""


def codes(path):
    run = RunDir(path)
    code = RunCode(run)
    return {job.name: code.of(run.job(job.name).stored_outcome()) for job in run.read_plan()[1]}


def write_project(lab, version):
    for name in (*PYTHON, "README.md", "notes.txt", "prompt.md", "figs/a.png", "paper/main.tex", "paper/main.log"):
        lab.write(name, f"# {version}")
    for name in ("labq-paper.json", "curves.csv", "main.tex"):
        lab.write(f"paper/generated/{name}", str(version))
    lab.write("drawn.pdf", str(version))
    lab.write("drawn.csv", f"metric,step,mean,std,low,high,n,n_planned\nval,1,{version},,,,1,1")
    lab.write("paper.yaml", f"output: paper/generated\nruns: [{version}]\ntables: {{}}")
    if version > 1:
        lab.write("tabnanny.py", ""), lab.write("new_plot.py", ""), lab.write("figs/new.png", "")
        lab.config("final.yaml", command="python job.py", seeds=[7])


@pytest.mark.parametrize(
    "cases, keys",
    [
        (QUICK, {}),
        pytest.param(QUICK | SLOW, {"warm": False}, marks=pytest.mark.heavy),
        pytest.param(QUICK | SLOW, {"workdir": "own"}, marks=pytest.mark.heavy),
    ],
)
def test_an_edit_counts_for_the_jobs_that_it_could_have_changed_and_no_others(lab, cases, keys):
    lines = ["import os, sys", "from subprocess import run", "EXTRA = 'extra' + '.' + 'py'"]
    lines += [f"if __name__ == '__main__' and sys.argv[1] == '{n}': {it}" for n, (it, _) in enumerate(cases.values())]
    lab.write("job.py", "\n".join(lines))
    lab.write("native.py", "import ctypes, sys; ctypes.CDLL(None).open(b'a.png', 0)")
    keys = {**keys, "env": {"PYTHONDONTWRITEBYTECODE": ""}}
    for version in (1, 2):
        write_project(lab, version)
        lab.config(command="python job.py {n}", grid={"n": list(range(len(cases)))}, grace=version, **keys)
        lab.labq("grid", "sweep.yaml", code=1)
    old, new = codes(lab.run_dir(0)), codes(lab.run_dir(1))
    waiting, expected = RunCode(RunDir(lab.run_dir(1))).of(UNSTARTED), {k: sorted(it[1]) for k, it in cases.items()}
    assert {case: differences([old[job], new[job]]) for case, job in zip(cases, old, strict=True)} == expected
    assert {case: differences([old[job], waiting]) for case, job in zip(cases, old, strict=True)} == expected
    assert differences(old.values()) == []
    assert sum(row["state"] != "succeeded" for row in lab.results()) == 1  # the killed one
    starts = {json.loads(path.read_text())["start"] for path in lab.run_dir().glob("jobs/*/result.json")}
    assert ("warm" in starts) == keys.get("warm", True)


@pytest.mark.parametrize(
    "keys, counted",
    [
        ({"command": "python job.py --prompt=prompt.md"}, ["extra.py", "prompt.md"]),
        pytest.param({"function": "job.main"}, ["extra.py"], marks=pytest.mark.heavy),
        pytest.param({"command": "python job.py", "ddp": 2}, ["extra.py", "lib/tool.py"], marks=pytest.mark.heavy),
        pytest.param({"trainer": "model.Net"}, ["lib/tool.py"], marks=pytest.mark.heavy),
        pytest.param({"command": "torchrun --nproc-per-node 1 job.py"}, ["extra.py"], marks=pytest.mark.heavy),
        pytest.param({"command": "bash run.sh"}, [*ALL_PYTHON, "prompt.md"], marks=pytest.mark.heavy),
    ],
)
def test_each_kind_of_job_is_followed_and_data_always_counts(lab, keys, counted):
    lab.write("job.py", "import os, extra\nif os.environ.get('RANK') == '1': import lib.tool\ndef main(): pass")
    lab.write("model.py", TRAINER)
    lab.write("run.sh", "# see README.md\ncat prompt.md; python job.py")
    for version in (1, 2):
        write_project(lab, version), lab.write("vocab.txt", str(version)), lab.write("data/x.png", str(version))
        lab.labq("grid", lab.config(**keys))
    both = [*codes(lab.run_dir(0)).values(), *codes(lab.run_dir(1)).values()]
    assert differences(both) == sorted([*counted, "data/x.png", "vocab.txt"])


@pytest.mark.parametrize(
    "saved, edited, mixed",
    [
        ("os.environ['LABQ_OUT'] + '/ckpt'", "extra.py", ["extra.py"]),
        pytest.param("'ckpt'", "extra.py", ["extra.py"], marks=pytest.mark.heavy),
        pytest.param("'ckpt'", "plot.py", [], marks=pytest.mark.heavy),
        pytest.param("os.devnull", "extra.py", [], marks=pytest.mark.heavy),
    ],
)
def test_going_on_from_a_checkpoint_under_other_code_is_a_mix(lab, saved, edited, mixed):
    write_project(lab, 1)
    script = f"""
        import os, extra
        if os.environ['LABQ_ATTEMPT'] == '1':
            open({saved}, 'w').close(), exit(1)
        open({saved}).close()
    """
    lab.write("job.py", script)
    lab.labq("grid", lab.config(command="python job.py"), code=1)
    lab.write(edited, "# mended")
    lab.labq("resume", "0", "--resnapshot")
    shutil.rmtree(next(lab.run_dir().glob("src-*")))  # the listing outlives it
    assert differences(codes(lab.run_dir()).values()) == mixed
    assert lab.summary()[0]["mixed_code"] == " ".join(mixed)


@pytest.mark.heavy
@pytest.mark.parametrize("edited, mixed", [("test.py", []), ("train.py", ["train.py"])])
def test_a_later_stage_mixes_code_only_if_the_earlier_ones_changed(lab, edited, mixed):
    lab.write("train.py", ""), lab.write("test.py", "import os; exit(os.environ['LABQ_ATTEMPT'] == '1')")
    stages = {"train": {"command": "python train.py"}, "test": {"command": "python test.py", "after": "train"}}
    lab.labq("grid", lab.config(stages=stages), code=1)
    lab.write(edited, "# mended")
    lab.labq("resume", "0", "--resnapshot")
    assert differences([list(codes(lab.run_dir()).values())[-1]]) == mixed


@pytest.mark.heavy
def test_runs_that_are_not_frozen_are_never_the_same_code(lab):
    for _ in range(2):
        lab.labq("grid", lab.config(command="true", snapshot=False))
    both = [*codes(lab.run_dir(0)).values(), *codes(lab.run_dir(1)).values()]
    assert differences(both) == [f"(the source of 0000{n}-sweep is not frozen)" for n in range(2)]


def test_a_released_runs_files_are_worked_out_from_its_copy_or_said_to_be_unknown(tmp_path):
    for folder in ("whole", "edited"):
        with tarfile.open(Path(__file__).parents[1] / "formats/samples/run-1.tar.gz") as sample:
            sample.extractall(tmp_path / folder, filter="fully_trusted")
    (tmp_path / "edited/runs/00000-sweep/src/job.py").write_text("# edited")

    def found(folder):
        return differences(
            code for run in (tmp_path / folder).glob("runs/*/") if run.is_dir() for code in codes(run).values()
        )

    assert "curve.py" in found("whole") and "job.py" not in found("whole")
    assert not any("not known" in entry for entry in found("whole"))
    assert any("00000-sweep are not known" in entry for entry in found("edited"))
