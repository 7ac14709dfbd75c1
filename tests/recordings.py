"""A scene that tests can steer through files, and ways to look at and to make up datasets."""

import argparse
import pickle
import tarfile

import yaml

# A chunk notes its start in HOME/started. At its second frame it waits while HOME/hold-SEED exists, and takes
# HOME/segfault-SEED or HOME/hang-SEED as an order, once. HOME is in the environment, and so no part of the scene.
SCENES = """
    import os, random, signal, time

    def mark(name):
        return os.path.join(os.environ["SCENE_HOME"], name)

    def take(name):
        if os.path.exists(mark(name)):
            os.remove(mark(name))
            return True

    def frames(seed, n_frames, size=2000, pause=0):
        with open(mark("started"), "a") as log:
            print(seed, file=log)
        for n in range(n_frames):
            while n == 1 and os.path.exists(mark(f"hold-{seed}")):
                time.sleep(0.02)
            if n == 1 and take(f"segfault-{seed}"):
                os.kill(os.getpid(), signal.SIGSEGV)
            if n == 1 and take(f"hang-{seed}"):
                time.sleep(1000)
            if os.path.exists(mark(f"fail-{seed}")):
                raise RuntimeError("told to fail")
            time.sleep(pause)
            yield {"seed": seed, "n": n, "noise": random.randbytes(size), "tags": {"a", "b", "c", "d"}}

    class Scene:
        def __init__(self, seed, resolution):
            self.seed, self.resolution = seed, resolution
        def connect(self, load):
            with open(mark("started"), "a") as log:
                print(self.seed, file=log)
        def make_new_scene(self):
            import numpy
            width, height = self.resolution
            rgb = numpy.full((height, width, 3), 10 * self.seed, "uint8")
            mask = numpy.random.randint(0, 5, (height, width), "uint8")
            return {"camera": {"rgb": rgb, "mask": mask, "depth": mask * 0.5}, "seed": self.seed}
        def disconnect(self):
            pass
"""


class Recorder:
    """A project with SCENES and a config, `record.yaml`, that records into `data/ds`."""

    def __init__(self, lab, **keys):
        self.lab, self.dir = lab, lab.dir / "data/ds"
        lab.write("scenes.py", SCENES)
        self.keys = {"ds_dir": "data/ds", "function": "scenes.frames", "n_chunks": 4, "n_frames_per_chunk": 5}
        self.configure(train_ratio=0.75, env={"SCENE_HOME": str(lab.root)})
        self.configure(**keys)

    def configure(self, **keys):
        self.keys = {key: value for key, value in (self.keys | keys).items() if value is not None}
        self.lab.config("record.yaml", **self.keys)

    def record(self, *arguments, **options):
        return self.lab.labq("record", "record.yaml", *arguments, **options)

    def mark(self, name):
        (self.lab.root / name).touch()
        return self.lab.root / name

    def started(self):
        """The seeds that were started since the last call."""
        path = self.lab.root / "started"
        seeds = sorted(map(int, path.read_text().split())) if path.exists() else []
        path.unlink(missing_ok=True)
        return seeds

    def listed(self, name):
        path = self.dir / f"{name}_recorded.txt"
        return path.read_text().splitlines() if path.exists() else []

    def split(self, name):
        return pickle.loads((self.dir / f"{name}.pkl").read_bytes())


def keys_of(seeds, n_frames=5):
    return [f"{seed}-{n}" for seed in seeds for n in range(n_frames)]


def public_files(ds_dir):
    """Every file but labq's private ones, by relative path."""
    paths = (path.relative_to(ds_dir) for path in ds_dir.rglob("*") if path.is_file())
    return {str(path): (ds_dir / path).read_bytes() for path in paths if path.parts[0] != ".labq-dataset"}


def shard_members(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def write_cosypose_config(ds_dir, **changes):
    """With the calls that CosyPose makes."""
    keys = {
        "overwrite": False,
        "ds_name": ds_dir.name,
        "ds_dir": ds_dir,
        "resume": ds_dir,
        "n_frames_per_chunk": 5,
        "n_chunks": 4.0,
        "train_ratio": 0.75,
        "distributed": True,
        "n_workers": 6,
        "n_processes_per_gpu": 10,
        "scene_cls": "scenes.Scene",
        "scene_kwargs": {"resolution": (16, 8)},
    }
    (ds_dir / "dumps").mkdir(parents=True)
    (ds_dir / "config.yaml").write_text(yaml.dump(argparse.Namespace(**keys | changes)))
