"""Behaves as DePT's train.py does towards its runner, and replays the scores in scores.json."""

import argparse
import json
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("root", "seed", "trainer", "dataset-config-file", "config-file", "output-dir", "model-dir", "load-epoch"):
    parser.add_argument(f"--{flag}")
parser.add_argument("--eval-only", action="store_true")
parser.add_argument("opts", nargs=argparse.REMAINDER)
args = parser.parse_args()
opts = dict(zip(args.opts[::2], args.opts[1::2], strict=True))
data, out, dataset = Path(args.root), Path(args.output_dir), Path(args.dataset_config_file).stem
classes = opts["DATASET.SUBSAMPLE_CLASSES"]


def record(event):
    with open(data / "events", "a") as file:
        file.write(f"{event} {dataset} {args.seed} {classes} {opts.get('OPTIM.LR', '-')}\n")


record("again" if out.exists() else "start")
while (data / "hold").exists():
    time.sleep(0.02)
out.mkdir(parents=True, exist_ok=True)
log = out / (f"log.txt-{time.time_ns()}" if (out / "log.txt").exists() else "log.txt")
if (data / f"break-{dataset}").exists():
    log.write_text("* accuracy: 1.0%\n")
    (out / "exceptions.txt").write_text("RuntimeError: the loss is NaN\n")
    sys.exit(1)
if args.eval_only:
    assert Path(args.model_dir, "model.pth").exists()
else:
    (out / "model.pth").touch()
score = json.loads((data / "scores.json").read_text())[dataset][classes][args.seed]
lines = f"* accuracy: 5.0%\n=> result\n* accuracy: {score}%\n* error: {100 - score}%\n"
if "PRINT_ONLY" in opts:
    print(lines)
else:
    log.write_text(lines)
record("end")
