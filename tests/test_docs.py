"""The docs' links lead somewhere, their configs are accepted, and their commands and tests exist."""

import re
import shlex
from pathlib import Path

import click
import pytest
import yaml

from producers import cli
from producers.paper.config import read_paper
from producers.planning.kinds import plan_config

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
WORK = {"command", "function", "trainer", "stages", "program", "mode"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")} == listed


@each_page
def test_configs_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, text in FENCE.findall(page.read_text()):
        if language != "yaml":
            continue
        if text.startswith("# paper.yaml"):
            Path("paper.yaml").write_text(text)
            assert read_paper("paper.yaml")[1].runs, text
            continue
        keys = yaml.safe_load(text)
        for name in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(name, "x")
        if template := keys.get("template"):
            Path(template).parent.mkdir(exist_ok=True)
            Path(template).write_text("{}")
        is_part = not WORK & keys.keys() and "ds_dir" not in keys
        Path("config.yaml").write_text(text + "function: model.fit\n" * is_part)
        assert plan_config("config.yaml", check_files=False).plan.stages, text


@each_page
def test_commands_have_the_verbs_and_options_that_are_shown(page):
    blocks = [text for language, text in FENCE.findall(page.read_text()) if language in ("", "sh", "console")]
    lines = [line.removeprefix("$ ") for block in blocks for line in block.splitlines()]
    for line in [*lines, *re.findall(r"`([^`\n]+)`", prose(page))]:
        if not re.match(r"labq [a-z]+\b", line):
            continue
        verb, *words = shlex.split(line, comments=True)[1:]
        command = cli.root.get_command(click.Context(cli.root), verb)
        if isinstance(command, click.Group) and words:
            command = command.commands.get(words[0])
        assert command, line
        known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
        own = words[: words.index("--")] if "--" in words else words
        options = {word.strip("[]").partition("=")[0] for word in own if re.match(r"\[?--?[a-z]", word)}
        assert options <= known or verb == "flower", line  # which passes the rest on


def test_the_tests_that_docs_cite_exist():
    cited = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", page.read_text())}
    defined = {name for path in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert cited
    assert cited - defined == set()


def assert_is_part(shown, whole):
    if isinstance(shown, dict):
        for key in shown:
            assert_is_part(shown[key], whole[key])
    else:
        assert shown == whole


def test_the_readme_shows_the_examples_own_configs():
    readme = (ROOT / "README.md").read_text()
    sweep, paper = (yaml.safe_load(text) for language, text in FENCE.findall(readme) if language == "yaml")
    assert_is_part(sweep, yaml.safe_load((ROOT / "examples/paper/sweep.yaml").read_text()))
    assert_is_part(paper, yaml.safe_load((ROOT / "examples/paper/paper.yaml").read_text()))


def test_the_core_is_as_short_as_the_architecture_says():
    core = (ROOT / "docs/architecture.md").read_text().partition("## The core")[2].partition("\n## ")[0]
    said = int(re.search(r"about ([\d,]+) lines", core)[1].replace(",", ""))
    lines = sum(len((ROOT / path).read_text().splitlines()) for path in re.findall(r"\]\(\.\./([^)]+)\)", core))
    assert lines == pytest.approx(said, rel=0.1)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/**/*.md")), ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_begins_with_what_to_type(page):
    assert len(page.read_text().partition("\n```")[0].split()) <= 60
