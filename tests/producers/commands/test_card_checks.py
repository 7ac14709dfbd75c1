"""What `labq doctor` and a submit say about cards that jobs would not compute on. torch is a stand-in here."""

import socket
import sys
from dataclasses import replace

import pytest

from broker.hosts import Card, Host
from labq.errors import BadInput
from labq.model.spec import Plan, Resources, Stage
from producers.commands.card_checks import examine_cards
from producers.submitting.placement import fit_to_local

HERE = Host("id", socket.gethostname(), ["gpu"], 1, 1, [Card(0, "GPU-a", "A", 1)], cuda="12.4")
TORCH = """
import os, types
__version__, version = "2.9", types.SimpleNamespace(cuda={cuda!r})
cuda = types.SimpleNamespace(is_available=lambda: {works} and os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-a")
"""


@pytest.mark.parametrize(
    ("torch", "host", "grade", "text"),
    [
        (TORCH.format(cuda="12.8", works=True), HERE, "ok", "finds the cards"),
        (TORCH.format(cuda="13.0", works=False), HERE, "FAIL", "the driver supports only 12.4"),
        (TORCH.format(cuda="12.1", works=False), HERE, "FAIL", "finds no card"),
        (TORCH.format(cuda=None, works=False), HERE, "warn", "built without CUDA"),
        (TORCH.format(cuda="13.0", works=False), replace(HERE, name="far"), "FAIL", "supports only 12.4"),
        (TORCH.format(cuda="12.8", works=False), replace(HERE, name="far"), "ok", "not tried there"),
        ("raise ImportError('libcudnn.so.9')", HERE, "warn", "cannot import it: ImportError: libcudnn.so.9"),
    ],
    ids=["sound", "old driver", "no card", "cpu build", "old driver afar", "sound afar", "broken"],
)
def test_the_jobs_own_torch_is_asked(tmp_path, torch, host, grade, text):
    (tmp_path / "torch.py").write_text(torch)
    [found] = examine_cards([host], sys.executable, {"PYTHONPATH": str(tmp_path)})
    assert (found.grade, bool(found.remedy)) == (grade, grade != "ok")
    assert text in found.text


def test_amd_cards_are_said_to_be_unmanaged_unless_the_job_wants_none():
    host = replace(HERE, cards=[], amd_cards=2)

    def notes(gpus):
        said = []
        fit_to_local(Plan("p", "/src", "python", {"main": Stage(resources=Resources(gpus))}), [host], said.append)
        return said

    assert "labq does not manage" in next(examine_cards([host], sys.executable, {})).text
    assert "labq does not manage" in notes(None)[0]
    assert notes(0) == []
    with pytest.raises(BadInput, match="only AMD cards"):
        notes(1)
