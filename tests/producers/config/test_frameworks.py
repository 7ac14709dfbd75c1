"""A command that does not suit its script's framework gets a note before any job runs."""

import pytest

from tests.producers.helpers import plan

HYDRA = "@hydra.main(version_base=None)\ndef main(cfg): ..."
CLI = "if __name__ == '__main__':\n    cli = MyLightningCLI(Net)"


@pytest.mark.parametrize(
    ("script", "config", "advice"),
    [
        (HYDRA, "command: python train.py {args}\nseeds: 1", ["`args_style: hydra`"]),
        (HYDRA, "command: python train.py seed={seed}\nseeds: [1, 2]", ["hydra.run.dir={out}"]),
        (HYDRA, "command: python train.py {args} hydra.run.dir={out}\nargs_style: hydra\nseeds: [1, 2]", []),
        (CLI, "command: python train.py fit {args}\nseeds: [1, 2]", ["--trainer.default_root_dir {out}"]),
        ("# @hydra.main()\n# LightningCLI(Net)", "command: python train.py {args}\nseeds: [1, 2]", []),
    ],
)
def test_a_note_names_what_the_framework_needs(project, script, config, advice):
    (project / "train.py").write_text(script)
    notes = plan(config).notes
    assert len(notes) == len(advice)
    assert all(words in note for words, note in zip(advice, notes, strict=True))
