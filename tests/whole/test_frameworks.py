"""Ordinary scripts of the common kinds, under the very configs that docs/howto/frameworks.md shows."""

import json
import re
from pathlib import Path

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

PAGE = Path(__file__).resolve().parents[2] / "docs/howto/frameworks.md"
CONFIGS = dict(
    zip(
        ["argparse", "hydra", "lightning", "cli", "hugging face"],
        re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL),
        strict=True,
    )
)

ARGPARSE = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--out")
    args = parser.parse_args()
    print(f"accuracy: {100 * args.lr + args.amp + args.seed}%")
"""
HYDRA = """
    import logging, os
    import hydra

    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def main(cfg):
        scale = float(open(hydra.utils.to_absolute_path("data/scale.txt")).read())
        logging.getLogger(__name__).info(f"val_loss: {scale * cfg.optim.lr + cfg.optim.floor + cfg.seed:.4f}")
        with open("model.txt", "x") as file:
            file.write(f"{cfg.optim.floor} {cfg.optim.lr}")

    if __name__ == "__main__":
        main()
"""
MODULE = """
    import lightning, torch

    class Net(lightning.LightningModule):
        def __init__(self, lr: float = 1e-2):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(4, 2)
        def accuracy(self, batch):
            return (self.layer(batch[0]).argmax(1) == batch[1]).float().mean()
        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        def validation_step(self, batch):
            self.log("val_acc", self.accuracy(batch), prog_bar=True)
        def test_step(self, batch):
            self.log("test_acc", self.accuracy(batch))
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.lr)
        def train_dataloader(self):
            x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
            return torch.utils.data.DataLoader(list(zip(x, (x[:, 0] > 0).long())), batch_size=8)
        val_dataloader = test_dataloader = train_dataloader
"""
LIGHTNING = """
    import argparse, lightning
    from net import Net
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    lightning.seed_everything(args.seed)
    trainer = lightning.Trainer(max_epochs=3)
    trainer.fit(Net(args.lr))
    trainer.test(ckpt_path="best")
"""
HUGGING_FACE = """
    import os
    from dataclasses import dataclass
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser
    from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
    from transformers.trainer_utils import get_last_checkpoint

    @dataclass
    class ModelArguments:
        model_name_or_path: str

    class Fault(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **more):
            print("beginning at step", state.global_step)
            assert state.global_step < 2 or "FAULTY" not in os.environ

    own, args = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(own.model_name_or_path)
    model = AutoModelForSequenceClassification.from_pretrained(own.model_name_or_path, num_labels=2)
    texts = ["a fine film", "a dull film", "I loved it", "I hated it", "great acting", "awful acting"]
    data = [{**tokenizer(text), "label": n % 2} for n, text in enumerate(texts)]
    trainer = Trainer(
        model, args, train_dataset=data, eval_dataset=data, processing_class=tokenizer, callbacks=[Fault],
        compute_metrics=lambda given: {"accuracy": (given.predictions.argmax(-1) == given.label_ids).mean()},
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
    trainer.save_state()
    trainer.save_metrics("eval", trainer.evaluate())
"""


def sweep(lab, kind, *arguments, code=0):
    lab.write("sweep.yaml", CONFIGS[kind])
    return lab.labq("grid", "sweep.yaml", "--set", "seeds=1", *arguments, code=code, timeout=600)


def outs(lab):
    return [lab.run_dir() / "jobs" / row["job"] / "out" for row in lab.results()]


def test_an_argparse_script_gets_its_flags_and_switches(lab):
    lab.write("train.py", ARGPARSE)
    sweep(lab, "argparse")
    assert [row["accuracy"] for row in lab.results()] == ["3.0", "12.0"]


def test_hydra_jobs_get_groups_keys_and_a_folder_each_and_a_mistyped_key_is_named(lab):
    lab.write("train.py", HYDRA)
    lab.write("data/scale.txt", "100")
    lab.write("conf/config.yaml", "defaults: [{optim: sgd}, _self_]\nseed: 0\nhydra: {job: {chdir: true}}")
    lab.write("conf/optim/sgd.yaml", "{lr: 1, floor: 100}")
    lab.write("conf/optim/adam.yaml", "{lr: 1, floor: 200}")
    sweep(lab, "hydra")
    assert [row["val_loss"] for row in lab.results()] == ["102.0", "111.0", "202.0", "211.0"]
    assert [(out / "model.txt").read_text() for out in outs(lab)] == ["100 0.01", "100 0.1", "200 0.01", "200 0.1"]
    said = sweep(lab, "hydra", "--set", "grid={optim.lrr: 1}", code=1).stderr
    assert "1 failed: exit code 1: Could not override 'optim.lrr'." in said


def test_lightning_jobs_keep_their_checkpoints_apart_and_give_what_they_print(lab):
    lab.write("net.py", MODULE)
    lab.write("train.py", LIGHTNING)
    sweep(lab, "lightning")
    slow, fast = lab.results()
    assert float(slow["test_acc"]) < 0.9 < float(fast["test_acc"])
    assert float(fast["val_acc"]) == pytest.approx(float(fast["test_acc"]), abs=1e-3)
    assert [len(list(out.glob("lightning_logs/version_0/checkpoints/*"))) for out in outs(lab)] == [1, 1]


def test_a_lightning_cli_gets_its_dotted_arguments(lab):
    lab.write("net.py", MODULE)
    lab.write("cli.py", "from lightning.pytorch.cli import LightningCLI\nfrom net import Net\nLightningCLI(Net)")
    sweep(lab, "cli", "--set", "grid={model.lr: 1e-1}")
    assert float(lab.results()[0]["val_acc"]) > 0.9
    assert "lr: 0.1" in (outs(lab)[0] / "lightning_logs/version_0/config.yaml").read_text()


def test_a_hugging_face_trainer_goes_on_warm_from_the_checkpoint_of_its_cold_attempt(lab):
    lab.write("train.py", HUGGING_FACE)
    one = ["--set", "grid.learning_rate=1e-4"]
    assert "AssertionError" in sweep(lab, "hugging face", *one, "--set", "env.FAULTY=1", code=1).stderr
    sweep(lab, "hugging face", *one, "--resume")
    (row,), (out,) = lab.results(), outs(lab)
    assert re.findall(r"beginning at step (\d)", (out.parent / "log.txt").read_text()) == ["2"]
    assert json.loads((out.parent / "result.json").read_text())["start"] == "warm"
    saved = json.loads((out / "eval_results.json").read_text())
    assert float(row["accuracy"]) == saved["eval_accuracy"]
    assert float(row["best_loss"]) == pytest.approx(saved["eval_loss"])
    assert float(row["last_loss"]) == pytest.approx(saved["eval_loss"], abs=1e-3)
