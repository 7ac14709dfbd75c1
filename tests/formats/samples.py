"""Small samples of what a release stores. `python -m tests.formats.samples` writes those that are missing.

A sample is a project's folder, named for its format's version. Once released it is never written again: later releases
must open it as it is. A tar file keeps its links, empty folders and times.
"""

import io
import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import labq
from broker import ledger
from labq.recording import layout
from labq.trainer import checkpoints
from results import rundir
from results.paper import folder
from tests.formats import small
from tests.jobs import Steered
from tests.lab import Lab
from tests.waiting import wait_until

FOLDER = Path(__file__).with_name("samples")
VERSIONS = {
    "run": rundir.FORMAT_VERSION,
    "dataset": layout.FORMAT_VERSION,
    "checkpoint": checkpoints.FORMAT_VERSION,
    "ledger": ledger.VERSION,
    "paper": folder.FORMAT_VERSION,
}
PROJECT, PYTHON = "/@project@", "/@python@"  # stand for the paths of the machine that wrote a sample

CURVE = """
    import sys
    for epoch in range(1, 4):
        print("loss:", float(sys.argv[1]) / epoch, flush=True)
"""
SCENE = """
    import numpy
    def frames(seed, n_frames):
        for n in range(n_frames):
            mask = numpy.full((4, 4), 10 * seed + n, "uint8")
            yield {"id": (seed, n), "camera": {"rgb": numpy.full((4, 4, 3), 128, "uint8"), "mask": mask}}
"""
TRAINER = """
    import torch, labq
    class Line(labq.Trainer):
        batch_size = 4
        def make_datasets(self):
            x = torch.linspace(-1, 1, 12)[:, None]
            return {"train": torch.utils.data.TensorDataset(x, 3 * x + 1)}
        def make_model(self):
            return torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        def make_optimizer(self, model):
            return torch.optim.Adam(model.parameters(), 0.1)
        def make_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        def step(self, model, batch):
            return (model(batch[0]) - batch[1]).square().mean()
"""


def released(kind):
    return sorted(FOLDER.glob(f"{kind}-*.tar.gz"))


def unpack(sample, project):
    """As if `project` were where it had been written."""
    with tarfile.open(sample) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python 3.11.2 has none
        for member in archive:
            archive.extract(member, project)
            if member.isfile() and b"/@" in (data := (path := project / member.name).read_bytes()):
                path.write_bytes(_swap(data, {PROJECT: str(project), PYTHON: sys.executable}))
                archive.utime(member, str(path))


def restore_ledger(redis, keys):
    for key, (kind, value) in keys.items():
        if kind == "string":
            redis.set(key, value)
        elif kind == "hash":
            redis.hset(key, mapping=value)
        elif kind == "zset":
            redis.zadd(key, dict(value))
        elif kind == "stream":
            for id, fields in value:
                redis.xadd(key, fields, id)
        else:
            {"list": redis.rpush, "set": redis.sadd}[kind](key, *value)


def write_run(lab):
    """A sweep of two stages with one job failed and one skipped, and a search with pruning."""
    job = Steered(lab)
    stage = {"command": "python job.py {source} {x} {seed}", "metrics": {"base": "score: {}"}}
    test = {"after": "train", "command": "python job.py {source} {x} {train.out}", "metrics": {"new": "score: {}"}}
    stages = {"train": stage, "test": test}
    harmonic = {"H": ["base", "new"]}
    job.configure([1, 2], command=None, metrics=None, stages=stages, seeds=[7], harmonic=harmonic, maximize="H")
    job.fail(2)
    lab.labq("grid", "sweep.yaml", code=1)
    lab.write("curve.py", CURVE)
    search = {"method": "tpe", "points": 3, "space": {"x": {"uniform": [1, 2]}}, "prune": {"min_step": 1}}
    keys = {"command": "python curve.py {x}", "metrics": {"loss": "loss: {}"}, "minimize": "loss", "search": search}
    lab.labq("grid", lab.config("search.yaml", **keys))
    for name, arguments in SAID.items():
        lab.write(f"said/{name}", lab.labq(*arguments).stdout)


# What programs read from labq. A later release may add keys, and must give these.
SAID = {
    "runs.json": ["status", "--json"],
    "jobs.json": ["status", "0", "--json"],
    "dry-run.json": ["resume", "0", "--dry-run", "--json"],
    "report.csv": ["report", "0", "--format", "csv"],
}


def write_dataset(lab):
    """A complete one in each format. The run of the first is gone."""
    lab.write("scene.py", SCENE)
    for format in ("files", "tar"):
        keys = {"function": "scene.frames", "n_chunks": 2, "n_frames_per_chunk": 2, "train_ratio": 0.75}
        lab.labq("record", lab.config(f"{format}.yaml", ds_dir=format, format=format, **keys))
    shutil.rmtree(lab.run_dir(0))


def write_checkpoint(lab):
    """After two epochs."""
    lab.write("line.py", TRAINER)
    lab.run("python", "-c", "import line; line.Line(epochs=2, out='out').fit()")


def write_paper(lab):
    """A table and a number, with their run."""
    lab.labq("grid", lab.config(command="echo score: {x}", grid={"x": [1, 2]}, metrics={"score": "score: {}"}))
    keys = {"runs": 0, "tables": {"main": {"rows": "x"}}, "numbers": {"first": {"where": {"x": 1}}}}
    lab.labq("paper", lab.config("paper.yaml", **keys))


def write_ledger(lab):
    """The keys of a Redis whose hosts all lost power, with jobs that succeeded, run, are queued and wait."""
    job = Steered(lab, range(1, 10), hold=False, maximize="score")
    job.hold(2), job.hold(3)
    run = lab.submit()
    job.wait_started(3)
    wait_until(lambda: list(run.glob("jobs/*/result.json")), "the first result")
    for process in lab.processes():
        if process.pid != lab.redis.pid:
            process.kill()
    redis = lab.ledger.redis
    readers = {
        "string": redis.get,
        "hash": redis.hgetall,
        "set": lambda key: sorted(redis.smembers(key)),
        "list": lambda key: redis.lrange(key, 0, -1),
        "zset": lambda key: redis.zrange(key, 0, -1, withscores=True),
        "stream": redis.xrange,
    }
    keys = {key: (kind := redis.type(key), readers[kind](key)) for key in sorted(redis.keys())}
    lab.write("redis.json", json.dumps(keys, indent=1))


def _swap(data, paths):
    for old, new in paths.items():
        data = data.replace(old.encode(), new.encode())
    return data


def _pack(project, sample):
    elsewhere = dict.fromkeys([str(project.parent), sys.prefix, sys.base_prefix, str(FOLDER.parents[2])], "/@gone@")
    with tarfile.open(sample, "w:gz") as archive:
        for path in sorted(project.rglob("*")):
            member = archive.gettarinfo(path, str(path.relative_to(project)))
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            if member.isfile():
                data = _swap(path.read_bytes(), {str(project): PROJECT, sys.executable: PYTHON, **elsewhere})
                for local in (project.parent.name, sys.prefix):
                    assert local.encode() not in data, f"{path} names {local}"
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
            elif not (member.issym() and member.linkname.startswith("/")):
                archive.addfile(member)


def main():
    FOLDER.mkdir(exist_ok=True)
    for kind, version in VERSIONS.items():
        if (sample := FOLDER / f"{kind}-{version}.tar.gz").exists():
            continue
        with tempfile.TemporaryDirectory() as root, closing(Lab(root, PYTHONDONTWRITEBYTECODE="1")) as lab:
            lab.start_redis(), lab.start_worker(), lab.start_consumer()
            globals()[f"write_{kind}"](lab)
            _pack(lab.dir, sample)
        print(f"wrote {sample}")
    if not (sample := FOLDER / f"small-{labq.__version__}.tar.gz").exists():
        with tempfile.TemporaryDirectory() as root, closing(Lab(root, PYTHONDONTWRITEBYTECODE="1")) as lab:
            small.write(lab)
            _pack(lab.dir, sample)
        print(f"wrote {sample}")


if __name__ == "__main__":
    main()
