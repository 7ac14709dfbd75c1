import re
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/paper"


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_the_example_trains_and_builds_a_paper_of_one_page(local):
    shutil.copytree(EXAMPLE, local.dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "generated"))
    local.labq("grid", "sweep.yaml", timeout=500)
    local.labq("paper", "paper.yaml")
    local.labq("paper", "paper.yaml", "--check")
    log = local.run("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex").stdout
    assert "Output written on paper.pdf (1 page" in log
    assert "Overfull" not in log
    macros = dict(re.findall(r"\\newcommand\{\\(\w+)\}\{(.*)\}", (local.dir / "generated/numbers.tex").read_text()))
    assert float(macros["gceMean"]) > float(macros["ceMean"]) > 85
    assert macros["gceMean"] in (local.dir / "generated/main.tex").read_text()
