"""A JSON Schema for editors, made from the models that check a config. It knows keys and shapes, not every rule."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BeforeValidator, PlainValidator
from pydantic.fields import FieldInfo

from labq.model.codec import Json
from producers.config.fields import Described
from producers.config.messages import Section
from producers.config.schema import Common, Grid
from producers.planning.dept.schema import Dept
from producers.recording.config import Record

_SCALAR = {"type": ["string", "number", "boolean"]}
_SWITCH = {"type": ["string", "boolean"], "pattern": "^([Tt]rue|[Ff]alse|[Yy]es|[Nn]o|[Oo]n|[Oo]ff)$"}

_HELP = {
    "name": "The run's name. Default: the file's stem.",
    "note": "What the run is for. `labq runs` shows and searches it.",
    "tags": "Words to find the run by in `labq runs`.",
    "output": "The root of run directories. Default: runs.",
    "source": "The project to freeze, relative to this file. Default: the current directory.",
    "workdir": "own gives each job a working directory of its own. Default: shared.",
    "shared": "Paths in the project that jobs use together, such as a download's folder.",
    "checkpoint": "The file that an interrupted job goes on from, and the arguments that make it do so.",
    "command": "What a job runs. {name} stands for a parameter, {out} for the job's folder, {args} for all parameters.",
    "function": "A dotted path. It is called with the parameters, and returns the metrics.",
    "grid": "Lists of values, run in every combination. A list of such grids is their union.",
    "zip": "Lists of equal length, run in pairs and crossed with the grid.",
    "params": "Fixed parameters.",
    "seeds": "Each point runs once for each, as {seed}.",
    "datasets": "Each point runs once for each, as {dataset}.",
    "metrics": 'The numbers to collect, as in accuracy: "accuracy: {}%". Each has a source (text, regex, file '
    "with key, or tensorboard) with its step, and is reduced by keep and last, or taken at another's step.",
    "maximize": "The metric that ranks the points, highest first.",
    "minimize": "The metric that ranks the points, lowest first.",
    "stages": "Several commands for each point, in place of `command`.",
    "search": "Draw points from a space, in place of a grid, and stop poor ones early.",
    "slurm": "Hold workers as Slurm jobs for the life of the run.",
    "resources": "What a job books. Default: one GPU, if there is any.",
    "ddp": "Run each job as a group of ranks.",
    "timeout": "A job's time limit, such as 90s, 15m or 2h.",
    "max_parallel": "The most jobs of this run that run at once. `labq limit` changes it on a live run.",
    "quiet_timeout": "End an attempt that has printed nothing and used no processor or card for this long.",
    "hosts": "The hosts by SSH that may run its jobs, and `local` for this one. Default: all.",
    "host_timeout": "How long a host by SSH may be silent before its running jobs move. Default: 30m.",
    "leave": "Patterns of outputs that stay on a host by SSH until `labq fetch`.",
    "grace": "The time between SIGTERM and SIGKILL. Default: 30s.",
    "retries": "Further attempts after a job's own failure.",
    "reuse": "Take the results of earlier runs for jobs whose code, data and settings are unchanged.",
    "mail": "Whom to tell at the end.",
    "ds_dir": "Where the recorded dataset goes.",
}


def config_schema() -> Json:
    dept = _section(Dept)
    dept["properties"] = _section(Common)["properties"] | dept["properties"]
    wandb = {"properties": _section(Common)["properties"] | {"name": {}}}  # its other keys are W&B's to define
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "labq config",
        "type": "object",
        "if": {"anyOf": [{"required": [key]} for key in ("ds_dir", "scene_cls", "n_chunks")]},
        "then": _section(Record),
        "else": {
            "if": {"anyOf": [{"required": ["mode", "train"]}, {"required": ["grid_search"]}]},
            "then": dept,
            "else": {"if": {"required": ["method", "parameters"]}, "then": wandb, "else": _section(Grid)},
        },
    }


def _section(model: type[Section]) -> Json:
    model.model_rebuild()
    known = {field.alias or name: field for name, field in model.model_fields.items()}
    schema: Json = {
        "type": "object",
        "properties": {key: _field(model, key, field) for key, field in known.items()},
        "additionalProperties": False,
    }
    if required := [key for key, field in known.items() if field.is_required()]:
        schema["required"] = required
    if model.short_key or model.spelt_out.__func__ is not Section.spelt_out.__func__:  # type: ignore[attr-defined]
        schema["type"] = ["object", "array", *_SCALAR["type"]]  # it has a short form
    return schema


def _field(model: type[Section], key: str, field: FieldInfo) -> Json:
    schema = _schema(field.annotation, field.metadata)
    if key == "wandb":  # `TrackKeys` also takes true and false
        schema = {"anyOf": [schema, _SWITCH]}
    elif key == "extra":  # `SnapshotKeys` also takes a path, or a list of them
        schema = {}
    schema = _or_nothing(schema)
    return {"description": _HELP[key], **schema} if key in _HELP and issubclass(model, Common) else schema


def _or_nothing(schema: Json) -> Json:
    """A key without a value counts as not written."""
    if kinds := schema.get("type"):
        return {**schema, "type": [kinds, "null"] if isinstance(kinds, str) else [*kinds, "null"]}
    nulls = {"enum": None, "anyOf": {"type": "null"}}
    return schema | {key: [*schema[key], null] for key, null in nulls.items() if key in schema}


def _schema(kind: Any, notes: Sequence[Any] = ()) -> Json:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _schema(arguments[0], [*arguments[1:], *notes])
    if described := [note for note in notes if isinstance(note, Described)]:
        return described[0].schema
    if origin in (Union, types.UnionType):
        options = [_schema(each, notes) for each in arguments if each is not type(None)]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if not origin and isinstance(kind, type) and issubclass(kind, Section):  # to Python 3.10, list[str] is a type
        return _section(kind)
    if origin is list:
        if any(isinstance(note, PlainValidator) for note in notes):
            return {"type": ["array", *_SCALAR["type"]]}
        item = _schema(arguments[0])  # one item stands for a list of one
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if origin is dict:
        mapping = {"type": "object", "additionalProperties": _or_nothing(_schema(arguments[1]))}
        has_short_form = any(isinstance(note, BeforeValidator) for note in notes)
        return {**mapping, "type": ["object", "array", "string"]} if has_short_form else mapping
    if kind is bool:
        return _SWITCH
    return _SCALAR if kind in (str, int, float) else {}
