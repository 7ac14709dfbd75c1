import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current directory, with a train.py in it."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "train.py").write_text("def fit(**params):\n    return {}\n")
    monkeypatch.chdir(folder)
    return folder
