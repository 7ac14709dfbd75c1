"""The job that records a chunk."""

import pickle
import random
import subprocess
import sys
import textwrap

import numpy
import torch

from tests.labq.recording.datasets import dataset_in
from tests.recordings import public_files


def run_job(tmp_path, scene, seed=7):
    (tmp_path / "scene.py").write_text(textwrap.dedent(scene))
    dataset_in(tmp_path / "ds").dir.write_owner(tmp_path)
    program = f"""
        import pathlib, types
        from labq.recording.job import record_chunk
        record_chunk(
            ds_dir="ds", seed={seed}, n_frames_per_chunk=2, format="files", keep_depth=False, frame_timeout_s=100,
            scene_kwargs={{}}, function="scene.frames", context=types.SimpleNamespace(run_dir=pathlib.Path.cwd()),
        )
    """
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], cwd=tmp_path, capture_output=True, text=True
    )


def test_generators_are_seeded_whenever_the_scene_imports_them(tmp_path):
    scene = """
        import random, sys
        import numpy
        numpy.random.rand(), random.random()
        def frames(seed, n_frames):
            yield "torch" in sys.modules
            import torch
            yield random.random(), numpy.random.rand(), torch.rand(1).item()
    """
    assert not run_job(tmp_path, scene).stderr
    had_torch, drawn = (pickle.loads((tmp_path / f"ds/dumps/7-{n}.pkl").read_bytes()) for n in range(2))
    expected = torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
    assert not had_torch and drawn == (random.Random(7).random(), numpy.random.RandomState(7).rand(), expected)


def test_a_function_that_yields_too_few_frames_leaves_none(tmp_path):
    assert "yielded 1 frames" in run_job(tmp_path, "def frames(seed, n_frames): yield 1").stderr
    assert not public_files(tmp_path / "ds")


# Reading
