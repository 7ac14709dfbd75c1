"""The reference's config.md and commands.md name every key, option and variable that there is, and no other."""

import re
from pathlib import Path

import click

from producers import cli
from producers.commands.json_schema import config_schema

ROOT = Path(__file__).resolve().parents[1]
PRIVATE = {"CONTEXT", "SOURCE", "FROZEN", "RUNNER", "NOTE", "RECIPE", "STACKS_AT", "WANDB"}
PRIVATE |= {"ON_DEMAND", "BATCH_JOB", "FLOWER_NOTE", "DEBUG", "HUB", "DRAFT"}


def page(name):
    [found] = ROOT.glob(f"docs/*/{name}")
    return found.read_text()


def keys_in(schema):
    if isinstance(schema, list):
        return {key for each in schema for key in keys_in(each)}
    if not isinstance(schema, dict):
        return set()
    return {*schema.get("properties", ()), *keys_in(list(schema.values()))}


def test_every_key_is_in_the_reference_and_no_other():
    keys, text = keys_in(config_schema()), page("config.md")
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", text + page("dept.md"), re.DOTALL))
    assert keys - set(re.findall(r"\w+", code)) == set()
    cells = " ".join(re.findall(r"^\| (`[\w.]+`(?:(?:,| or) `[\w.]+`)*) \|", text.partition("### ")[0], re.MULTILINE))
    listed = set(re.findall(r"\w+", cells)) - {"or"}
    assert "gpu_memory" in listed
    assert listed - keys == set()


def test_every_option_is_in_the_reference_and_no_other():
    commands = [cli.root, *(cli.root.get_command(click.Context(cli.root), verb) for verb in cli.VERBS)]
    commands += [each for group in commands[1:] for each in getattr(group, "commands", {}).values()]
    names = (name for command in commands for each in command.params for name in (*each.opts, *each.secondary_opts))
    options = {name for name in names if name.startswith("--")}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", page("commands.md"))) == options | {"--help"}


def test_every_variable_is_in_the_reference_and_no_other():
    def variables(text):
        return {name for name in re.findall(r"\bLABQ_([A-Z_]+)", text) if not name.startswith("SMTP_")}

    packages = ("labq", "broker", "workers", "producers", "results")
    source = "".join(path.read_text() for package in packages for path in ROOT.glob(f"{package}/**/*.py"))
    assert variables(page("commands.md")) == variables(source) - PRIVATE
