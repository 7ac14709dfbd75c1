import sys
from dataclasses import replace
from pathlib import Path

import pytest

from labq.model.commands import render_argv
from labq.model.spec import Mail, Policy, Resources
from producers.planning.kinds import plan_config
from producers.planning.single import plan_command, plan_function
from tests.producers.helpers import RUN, arguments, keywords, places, plan, refusal

pytestmark = pytest.mark.usefixtures("project")


def test_a_config_needs_only_a_command(project):
    submission = plan("command: python train.py")
    made = submission.plan
    assert (made.name, made.source, made.python, made.frozen) == ("cfg", str(project), sys.executable, True)
    assert (submission.output, made.policy, len(submission.jobs)) == (project / "runs", Policy(), 1)


def test_the_common_keys_reach_the_plan(project, monkeypatch):
    monkeypatch.setenv("WORD", "hunter2")
    (project.parent / "util.py").touch()
    submission = plan("""
        command: python train.py
        name: digits
        snapshot: {ignore: "*.ckpt", extra: {../util.py: lib/util.py}}
        env: {A: "${WORD}/x", B: 007, C: "${LABQ_NOT_SET:-d}", D: "$${WORD}"}
        resources: {gpus: 1, per_gpu: 2, gpu_memory: 6GB, gpu_ids: "0, 1", cpus: 2}
        queue: big
        priority: High
        timeout: 1h30m
        grace: 5
        retries: 2
        max_lost: 9
        mail: {to: "a@lab.org; b@lab.org", host: smtp.lab.org, port: 587, username: me, password: "${WORD}"}
    """)
    assert submission.plan.name == "digits"
    assert submission.plan.policy == Policy("big", "high", 5400, 5, 2, 9)
    assert submission.plan.stages["main"].resources == Resources(1, 2, 6 * 10**9, ["0", "1"], 2)
    assert submission.env == {"A": "hunter2/x", "B": "007", "C": "d", "D": "${WORD}"}
    assert submission.mail == Mail(["a@lab.org", "b@lab.org"], "smtp.lab.org", 587, "me", "hunter2")
    assert submission.snapshot.ignore == ["*.ckpt"]
    assert submission.snapshot.extra == {project.parent / "util.py": "lib/util.py"}
    assert "hunter2" not in submission.config_text + repr(submission)
    assert submission.snapshot.secret_files == []


@pytest.mark.parametrize(("spelt", "seconds"), [("90", 90), ("1.5h", 5400), ("2 days", 172800), ("1-01:00:30", 90030)])
def test_durations_are_read_as_people_write_them(spelt, seconds):
    assert plan(f"{RUN}timeout: {spelt}").plan.policy.timeout_s == seconds


def test_output_expands_the_user_the_home_and_variables(monkeypatch):
    for name, value in {"LABQ_USER": "ada", "HOME": "/home/a", "SUB": "s"}.items():
        monkeypatch.setenv(name, value)
    assert plan(RUN + "output: ~/${SUB}/<USERNAME>").output == Path("/home/a/s/ada")


def test_source_is_relative_to_the_config_and_output_to_the_current_directory(project, monkeypatch):
    plan(RUN + "source: .\noutput: out")
    monkeypatch.chdir(project.parent)
    submission = plan_config("project/cfg.yaml")
    assert (submission.plan.source, submission.output) == (str(project), project.parent / "out")


def test_written_secrets_stay_out_of_the_run_directory(project):
    submission = plan(RUN + "env: {HF_TOKEN: hunter2}\nmail: {to: a@b.c, host: h, username: me, password: hunter2}")
    assert submission.mail.password == submission.env["HF_TOKEN"] == "hunter2"
    assert "hunter2" not in submission.config_text
    assert submission.snapshot.secret_files == [project / "cfg.yaml"]


def test_the_stored_config_plans_the_same_run_from_anywhere_after_the_project_is_gone(project, monkeypatch):
    (project / "base.yaml").write_text("lr: 1\n")
    (project / "util.py").touch()
    config = """
        snapshot: {extra: [util.py]}
        template: base.yaml
        x-values: &values [1e-3, "1e-3", off, [1, a b], {k: null}]
        grid: {lr: *values}
        seeds: [1]
        stages:
          train: {command: "python train.py {config} {seed}", metrics: {a: "a: {}"}}
          test: {after: train, function: train.fit}
    """
    first = plan(config, "seeds=[007, 8]", "params.note=a: b")
    elsewhere = project.rename(project.with_name("elsewhere"))
    monkeypatch.chdir(elsewhere)
    again = plan(first.config_text, check_files=False)
    assert (again.plan, again.jobs, again.output, again.snapshot) == (
        first.plan,
        first.jobs,
        first.output,
        first.snapshot,
    )
    assert again.config_text == first.config_text


def test_a_stored_config_may_be_larger_than_a_written_one():
    first = plan_config({"function": "train.fit", "params": {"text": "x" * 4_100_000}})
    assert plan(first.config_text, check_files=False).jobs == first.jobs


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("command: python trian.py", "Did you mean `train.py`?"),
        ("command: python -u -m trian", "Did you mean `train`?"),
        ("command: pyhton train.py", "Did you mean `python`?"),
        ("command: train.py", "Put its interpreter"),
        ("command: ./train.py", "not executable"),
        ("command: python train.py --data ../data.csv", "{source}/"),
        ("function: train.fitt", "Did you mean `fit`?"),
        ("function: fit", "dotted path"),
        ("source: nowhere\n" + RUN, "not a folder"),
        ("python: /no/python\n" + RUN, "there is no /no/python"),
        ("output: train.py\n" + RUN, "is a file"),
    ],
)
def test_what_a_job_would_not_find_is_refused_with_the_remedy(project, config, words):
    (project.parent / "data.csv").touch()
    message = refusal(config)
    assert message.startswith("cfg.yaml, line 1: ") and words in message


def test_a_script_beside_the_config_but_outside_source_names_the_remedy(project):
    (project / "other").mkdir()
    assert "Add `source: .`" in refusal(RUN + "source: other")


def test_without_a_snapshot_a_job_may_reach_outside_source(project):
    (project.parent / "data.csv").touch()
    assert not plan("command: python train.py ../data.csv\nsnapshot: false").plan.frozen


def test_planning_imports_no_user_code_and_creates_nothing(project):
    (project / "pkg").mkdir()
    (project / "pkg/__init__.py").write_text("open('imported', 'w')")
    (project / "pkg/mod.py").write_text("def fit(): pass")
    assert plan("function: pkg/mod.py:fit").plan.stages["main"].function == "pkg.mod.fit"
    assert {path.name for path in project.rglob("*")} == {"cfg.yaml", "train.py", "pkg", "__init__.py", "mod.py"}


def test_a_bare_command_keeps_its_braces_except_for_out_and_source():
    submission = plan_command(["python", "train.py", "{x}", "{{y}}", "|", "{out}/a", "{source}"], settings={})
    assert (submission.plan.name, arguments(submission)) == ("train", [["{x}", "{{y}}", "|", "/main/a", "/source"]])


def test_a_bare_function_takes_arguments_of_any_name():
    kwargs = {"seed": 1, "out": "x", "config": {"a": [None]}}
    assert keywords(plan_function("train.fit", kwargs, settings={})) == [kwargs]


@pytest.mark.parametrize("holder", ["shared: &a {lr: 1}", "checkpoint: &a /models/base.pt", "workdirs: &a [x]"])
def test_a_later_key_that_only_holds_an_anchor_is_still_ignored(holder):
    planned = plan(f"{holder}\n{RUN}params: {{p: *a}}").plan
    assert (planned.shared, planned.own_workdir, planned.stages["main"].checkpoint) == ([], False, None)


def test_a_later_key_counts_though_it_holds_an_anchor_and_a_parameter_may_have_its_name():
    keys = "checkpoint: {file: &f last.pt, args: '--from {checkpoint}'}\nparams: {checkpoint: *f, shared: 1}"
    submission = plan(f"command: python train.py {{checkpoint}} {{shared}}\n{keys}")
    [job] = submission.jobs
    resumed = render_argv(submission.plan.work(job), replace(places(job), checkpoint="/newest"))
    assert (arguments(submission), resumed[2:]) == ([["last.pt", "1"]], ["last.pt", "1", "--from", "/newest"])


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        (RUN + "workdir: own\nsnapshot: false", "Remove this, or `snapshot: false`"),
        (RUN + "shared: ../data", "inside the project"),
        ("command: python train.py {checkpoint}", "It belongs in `checkpoint.args`"),
        ("command: bash -c 'python train.py | cat'\ncheckpoint: {file: a, args: --resume}", '"$@"'),
        ("function: os.getcwd\ncheckpoint: {file: a, args: --resume}", "only a `command` takes arguments"),
    ],
)
def test_a_working_directory_or_checkpoint_that_cannot_work_is_refused(keys, remedy):
    assert remedy in refusal(keys)


def test_looking_for_a_function_repeats_none_of_pythons_warnings_about_its_file(project, recwarn):
    (project / "train.py").write_text('PATTERN = "\\d"\ndef fit():\n    return {}\n')
    plan_function("train.fit", {}, settings={})
    assert not [each for each in recwarn if "invalid escape" in str(each.message)]
