"""init, schema, help and completion."""

import ast
import re
import textwrap
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from labq.reading.patterns import Pattern
from producers import cli
from producers.commands.json_schema import config_schema
from producers.config.starter.from_script import draft_script
from tests.jobs import states

ROOT = Path(__file__).resolve().parents[3]


def starter(tree, script):
    draft = draft_script(tree, script)
    return draft.text(), draft.advice()


SCRIPT = """
    import argparse
    open("it ran", "w")
    parser = argparse.ArgumentParser()
    parser.add_argument("data", choices=["mnist", "cifar"])
    parser.add_argument("-l", "--learning-rate", type=float, default=1e-3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--config", default="a: b")
    parser.add_argument("--tag", default="007")
    parser.add_argument("--threads", default=len("computed"))
    parser.add_argument("--shuffle", type=bool, default=False)
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--output_dir", required=True)
    args = parser.parse_args()
    assert (args.config, args.tag, args.shuffle, args.batch_size) == ("a: b", "007", False, 32)
    print("loss: %.3f" % 2)
    print(f"done. val_acc={args.learning_rate:.4f} in {args.output_dir}")
"""


def test_init_reads_a_script_without_running_it_and_its_config_runs(lab):
    lab.write("my train.py", SCRIPT)
    lab.labq("init", "my train.py")
    assert not (lab.dir / "it ran").exists()
    assert "# The script also takes --threads --shuffle --amp" in (lab.dir / "sweep.yaml").read_text()
    assert "File exists" in lab.labq("init", "my train.py", code=2).stderr
    lab.labq("grid", "sweep.yaml", "--set", "seeds=[1]")
    assert states(lab.results()) == ["succeeded"] * 3
    assert [row["val_acc_mean"] for row in lab.summary()] == ["0.003", "0.001", "0.0003"]


@pytest.mark.parametrize(
    ("source", "metrics", "goal"),
    [
        ('print("test loss:", x)', {"test_loss": "test loss: {}"}, "minimize"),
        ('log.info("Accuracy = %.2f", x)', {"accuracy": "Accuracy = {}"}, "maximize"),
        ('print("f1 {:.2f} loss {}".format(x, y))', {"f1": "f1 {}"}, "maximize"),
        ('print("accuracy:")', None, None),
        ('print(f"Error: {error}")', None, None),
        ('print(f"{split} acc: {acc}")', None, None),
    ],
)
def test_init_finds_the_printed_metric(source, metrics, goal):
    config = yaml.safe_load(starter(ast.parse(source), "train.py")[0])
    assert config.get("metrics") == metrics
    assert next((key for key in ("maximize", "minimize") if key in config), None) == goal


@pytest.mark.parametrize(
    ("source", "goal", "expected"),
    [
        ('print(f"val acc: {v}"); print(f"test acc: {t}")', "maximize: val_acc", {"val_acc": 1, "test_acc": 2}),
        ('print(f"Test F1 {t}, dev loss {v}")', "minimize: dev_loss", {"dev_loss": 1, "test_f1": 2}),
        ('print("eval_wer=%f test_wer=%f" % (v, t))', "minimize: eval_wer", {"eval_wer": 1, "test_wer": 2}),
        ('print(f"train acc {t} valid error rate {v}")', "minimize: valid_error_rate", {"valid_error_rate": 1}),
        ('print("acc:", v); print("test acc:", t)', "maximize: acc", {"acc": 1, "test_acc": 2}),
        (
            'print(f"val loss {t} acc {v}"); print(f"test loss {v} acc {t}")',
            "maximize: val_acc",
            {"val_acc": 1, "test_acc": 2},
        ),
        (
            'print("loss:", v); print("Test set: Accuracy: {}/{} ({}%)".format(7, 9, t))',
            "maximize: test_set_accuracy",
            {"test_set_accuracy": 2},
        ),
    ],
)
def test_init_ranks_by_validation_and_keeps_the_test_score(source, goal, expected, capsys):
    draft = draft_script(ast.parse(source), "train.py")
    exec(source, {"v": 1, "t": 2})
    output = capsys.readouterr().out
    assert {each.metric.name: Pattern.of(each.metric).numbers_in(output)[-1] for each in draft.metrics} == expected
    assert goal in draft.text().splitlines()
    assert ("ranks by a test score" in draft.advice()[-1]) == ("test" in goal)


HUGGING_FACE = """
@dataclass
class Own:
    model: str = field(metadata={"help": "which"})
    data: str
    length: int = field(default=16)
    cache: str = None
class Other:
    unrelated: int
HfArgumentParser((Own, TrainingArguments))
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "@hydra.main(config_path='conf')\ndef main(cfg): seed(cfg.seed)",
            {"command": "python t.py {args} hydra.run.dir={out}", "args_style": "hydra", "seeds": [1, 2, 3]},
        ),
        ("LightningCLI(Net)", {"command": "python t.py fit --seed_everything {seed} --trainer.default_root_dir {out}"}),
        (
            "LightningCLI(run=False)",
            {"command": "python t.py --seed_everything {seed} --trainer.default_root_dir {out}"},
        ),
        ("p.add_argument('--default_root_dir')", {"command": "python t.py --default_root_dir {out}"}),
        (
            "self.log('val/acc', a, prog_bar=True); self.log('loss', b, prog_bar=True); self.log('f1', c)",
            {"metrics": {"val_acc": {"regex": r"\bval/acc[:=]\s*(\S+)"}}, "maximize": "val_acc"},
        ),
        (
            HUGGING_FACE,
            {
                "command": "python t.py {args} --output_dir {out}",
                "params": {
                    "model": "FILL_IN",
                    "data": "FILL_IN",
                    "do_train": True,
                    "do_eval": True,
                    "eval_strategy": "epoch",
                },
                "minimize": "eval_loss",
            },
        ),
    ],
    ids=["hydra", "cli", "cli without verbs", "lightning's folder", "lightning's bar", "hugging face"],
)
def test_init_calls_a_frameworks_script_as_the_framework_wants(source, expected):
    config = yaml.safe_load(starter(ast.parse(source), "t.py")[0])
    assert {key: config.get(key) for key in expected} == expected


def test_init_says_what_is_left_to_fill_in():
    assert "`params.data`" in starter(ast.parse("p.add_argument('--data', required=True)"), "t.py")[1][0]
    assert "labq init -- python t.py" in starter(ast.parse(""), "t.py")[1][0]


@pytest.fixture(scope="module")
def validator():
    schema = config_schema()
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_the_examples_and_the_configs_in_the_docs(validator):
    paths = [path for path in ROOT.glob("examples/**/*.yaml") if "runs" not in path.parts]
    texts = [path.read_text() for path in paths if path.name != "paper.yaml"]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        blocks = re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        texts += [
            block
            for block in blocks
            if re.search(r"^(command|function|trainer|stages|search|slurm|method|mode|ds_dir):", block, re.M)
        ]
    texts.append(starter(ast.parse(textwrap.dedent(SCRIPT)), "train.py")[0])
    texts.append("{command: [a, 1], ddp: 2, mail: a@b.c, snapshot: false, metrics: [a], timeout: 9, seeds: 1, env:}")
    texts.append("{ddp: {ranks: all}, resources: {gpu_ids: [0], per_gpu: auto}, track: {wandb: true}, warm: false}")
    assert len(texts) > 10
    assert [(text, error.message) for text in texts for error in validator.iter_errors(yaml.safe_load(text))] == []


@pytest.mark.parametrize(
    "text",
    [
        "comand: python a.py",
        "resources: {gpu: 1}",
        "resources: {gpus: many}",
        "retries: -1",
        "priority: urgent",
        "ddp: {rank: 2}",
        "grid: [1, 2]",
        "metrics: {loss: {regexp: x}}",
        "metrics: {loss: {keep: least}}",
        "stages: {test: {aftr: train}}",
        "mail: {host: example.org}",
        "{ds_dir: d, function: a.b, n_chunks: 1, n_frames_per_chunk: 1, train_ration: 1}",
        "{ds_dir: d, function: a.b, n_chunks: 1}",
    ],
)
def test_the_schema_rejects_typos(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


@pytest.mark.parametrize("verb", ["", *cli.VERBS])
def test_help_has_an_example_fits_80_columns_and_is_in_the_reference(verb):
    shown = CliRunner().invoke(cli.root, [*verb.split(), "--help"], prog_name="labq").output
    assert re.search(rf"^ +(.*\()?labq {verb}", shown, re.MULTILINE)
    assert max(map(len, shown.splitlines())) <= 80
    reference = (ROOT / "docs/reference/commands.md").read_text()
    assert f"labq {verb}" in reference
    if verb != "slurm":  # which has a page of its own
        assert not [flag for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown, re.M) if flag not in reference]


def test_bash_completes_verbs_runs_and_jobs(lab):
    lab.submit(lab.config(command="echo {x}", grid={"x": [10, 11, 2]}, queue="nobody"))
    script = """
        eval "$(labq completion bash)"
        try() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _labq_completion labq; echo "${COMPREPLY[*]}"
        }
        try labq wa; try labq logs 0; try labq logs sweep x-1
    """
    assert lab.run("bash", "-c", script).stdout.splitlines() == ["watch", "00000-sweep", "x-10 x-11"]


def test_help_begins_with_the_five_verbs_of_the_first_day_and_lists_every_verb_once():
    shown = CliRunner().invoke(cli.root, ["--help"], prog_name="labq").output
    verbs = re.findall(r"^  ([a-z]+)  ", shown, re.MULTILINE)
    assert verbs[:5] == ["init", "grid", "watch", "logs", "report"]
    assert sorted(verbs) == sorted(cli.VERBS)
