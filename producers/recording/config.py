"""The keys of a record config, and the config.yaml that a dataset keeps of them, in labq's spelling or CosyPose's."""

from __future__ import annotations

import os
from typing import Annotated, Any

import yaml
from pydantic import PlainValidator, model_validator

from labq.model.codec import Json
from labq.recording.layout import CONFIG_HEADER, FORMAT_VERSION, DatasetDir, format_of
from producers.config import Document, Node, fields, load, validate
from producers.config.fields import AnyValue, Flag, PathText, Seconds, Text, choice, nonzero, whole
from producers.config.messages import BadKey, Section
from producers.config.plain import NAMESPACE, read_plain
from producers.config.reader import read_text
from producers.config.schema import Common, FunctionPath, dotted_path
from results.recording.dataset import Dataset

_MAX_FRAMES_PER_CHUNK = 1_000_000


def _ratio(raw: Any) -> float:
    if not 0 <= (ratio := fields.to_float(raw)) <= 1:
        raise ValueError(f"expected a number from 0 to 1, such as 0.95, got {fields.describe(raw)}.")
    return ratio


class DatasetKeys(Section):
    """What a dataset holds."""

    scene_cls: Annotated[str, dotted_path("a class's dotted path, such as scenes.Shapes")] | None = None
    function: FunctionPath | None = None
    scene_kwargs: dict[str, AnyValue] = {}
    n_chunks: Annotated[int, whole(1)]
    n_frames_per_chunk: Annotated[int, whole(1, _MAX_FRAMES_PER_CHUNK)]
    start_seed: Annotated[int, whole(0)] = 0
    train_ratio: Annotated[float, PlainValidator(_ratio)] = 0.95
    format: Annotated[str, choice("files", "tar")] = "files"
    keep_depth: Flag = False
    n_processes_per_gpu: Annotated[int, whole(1)] | None = None

    @model_validator(mode="after")
    def _check_scene(self) -> DatasetKeys:
        if self.scene_cls and self.function:
            raise BadKey(["function"], "frames have one source. Keep `scene_cls` or `function`.")
        if not self.scene_cls and not self.function:
            raise ValueError("nothing makes the frames. Add `scene_cls` or `function`.")
        if "seed" in self.scene_kwargs:
            raise BadKey(["scene_kwargs", "seed"], "each chunk gets a seed of its own. Use `start_seed`.")
        return self

    def dataset(self, ds_dir: str) -> Dataset:
        return Dataset(ds_dir, self.start_seed, self.n_chunks, self.n_frames_per_chunk, self.train_ratio, self.format)

    def as_data(self) -> Json:
        data = {name: getattr(self, name) for name in DatasetKeys.model_fields}
        data["scene_kwargs"] = {name: value.data for name, value in self.scene_kwargs.items()}
        return data

    def scene(self) -> Json:
        """What a chunk's bytes depend on, its seed aside."""
        names = ("scene_cls", "function", "scene_kwargs", "n_frames_per_chunk", "format", "keep_depth")
        return {name: item for name, item in self.as_data().items() if name in names and item is not None}


class Record(DatasetKeys, Common):
    synonyms = {
        **{name: key for name, key in Common.synonyms.items() if key not in ("command", "grid")},
        **{"scene": "scene_cls", "params": "scene_kwargs", "seed": "start_seed", "n_frames": "n_frames_per_chunk"},
    }

    ds_dir: PathText
    retries: Annotated[int, whole(0)] = 3
    max_lost: Annotated[int, whole(0)] = 1000
    frame_timeout: Annotated[Seconds, nonzero("no frame can be made in no time. Give a duration such as 30m.")] = 1800.0
    check_scene: Flag = True
    # CosyPose's, which change nothing here.
    ds_name: Text | None = None
    distributed: Flag = False
    n_workers: Annotated[int, whole(0)] | None = None
    overwrite: Flag = False
    resume: Text | None = None


def dataset_config(dataset: DatasetDir) -> Node | None:
    """What a dataset says that it holds."""
    if not (path := dataset.find_config()):
        return None
    if format_of(path):
        return read_plain(read_text(path, str(path)), str(path)).only(DatasetKeys.model_fields)
    root = load(path).root  # CosyPose's, or a user's own
    return root.only([*DatasetKeys.model_fields, "distributed", "n_workers"])


def stored_keys(dataset: DatasetDir) -> DatasetKeys | None:
    root = dataset_config(dataset)
    return validate(Document(root.only(DatasetKeys.model_fields)), DatasetKeys) if root else None


def spell_config(keys: DatasetKeys, ds_dir: str) -> str:
    """A dataset's config.yaml. It names no path, user or host, unless it is for CosyPose."""
    data, tag = {name: item for name, item in keys.as_data().items() if item is not None}, ""
    if (keys.scene_cls or "").startswith("cosypose."):
        data, tag = {"ds_dir": ds_dir, "ds_name": os.path.basename(ds_dir), **data}, f"!!{NAMESPACE}\n"
    return f"{CONFIG_HEADER}{FORMAT_VERSION}\n{tag}{yaml.safe_dump(data, sort_keys=False, default_flow_style=None)}"
