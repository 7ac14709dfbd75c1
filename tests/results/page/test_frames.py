import os
import pickle
import sys
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from labq.recording.frames import encode_frame
from tests.results.page.pages import page_of, pickled, recording


def frame(kind="uint8"):
    rgb, mask = np.full((400, 800, 3), (200, 30, 30), "uint8"), np.zeros((400, 800), kind)
    mask[:, 300:], mask[:, 600:] = 1, 2
    return encode_frame({"camera": {"K": np.eye(3), "rgb": rgb, "mask": mask}})


@pytest.mark.parametrize(("format", "kind"), [("files", "uint8"), ("tar", "uint16")])
def test_a_recording_shows_its_counts_and_small_frames_with_coloured_masks(tmp_path, format, kind):
    page = page_of(recording(tmp_path, [pickle.dumps("no picture"), frame(kind)], format))
    assert page.tiles()[0] == "Frames 4 3 train, 1 val" and page.tiles()[1].startswith("Chunks 2/2 complete")
    assert list(page.frames()) == ["0-0", "0-1", "1-0", "1-1"]
    rgb, mask, _, _ = (Image.open(BytesIO(data)).convert("RGB") for data in page.pictures())
    assert rgb.size == mask.size == (360, 180) and rgb.getpixel((9, 9)) == pytest.approx((200, 30, 30), abs=4)
    assert sorted(min(colour) >= 60 for _, colour in mask.getcolors()) == [False, True, True]


def test_an_unfinished_recording_shows_only_whole_chunks(tmp_path):
    page = page_of(recording(tmp_path, [pickle.dumps(1)], n_chunks=3, n_whole=1))
    assert page.tiles()[1].startswith("Chunks 1/3 incomplete") and len(page.frames()) == 1


def test_a_frame_runs_no_code_and_a_damaged_one_shows_no_picture(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    frames = [pickled(rgb=Trap()), pickled(rgb=b"\xff\xd8\xff<script>"), frame()[:900]]
    page = page_of(recording(tmp_path, frames))
    assert list(page.frames().values()) == [[]] * 6 and not (tmp_path / "sprung").exists()
    pickle.loads(frames[0])
    assert (tmp_path / "sprung").exists()


def test_without_pillow_small_pictures_are_shown_as_they_are(tmp_path, monkeypatch):
    view = recording(tmp_path, [stored := frame()], n_chunks=1, n_whole=1)
    monkeypatch.setitem(sys.modules, "PIL", None)
    camera = pickle.loads(stored)["camera"]
    assert page_of(view).pictures() == [camera["rgb"], camera["mask"]]
