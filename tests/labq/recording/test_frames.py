"""A frame to bytes and back."""

import pickle

import numpy
import pytest
import torch

from labq.data import decode_frame
from labq.recording.frames import encode_frame


def test_a_camera_is_stored_as_cosypose_does_and_the_frame_is_left_alone():
    camera = {
        "rgb": torch.full((8, 12, 4), 77),
        "mask": numpy.eye(8, 12, dtype="uint8"),
        "depth": numpy.ones(3),
        "K": 1,
    }
    frame = {"camera": camera}
    stored = pickle.loads(encode_frame(frame))["camera"]
    assert (list(stored), stored["rgb"][:2], stored["mask"][1:4]) == (["rgb", "mask", "K"], b"\xff\xd8", b"PNG")
    back = decode_frame(encode_frame(frame, keep_depth=True))["camera"]
    assert back["rgb"].shape == (8, 12, 3) and (back["rgb"] == 77).all()
    assert (back["mask"] == camera["mask"]).all() and back["depth"].tolist() == [1, 1, 1]
    assert decode_frame(encode_frame([1, {"camera": 2}])) == [1, {"camera": 2}]


@pytest.mark.parametrize(
    ("camera", "remedy"),
    [
        ({"rgb": numpy.full((4, 4, 3), 0.5)}, "integers from 0 to 255"),
        ({"rgb": numpy.zeros((3, 8, 8), "uint8")}, "height x width x 3"),
        ({"mask": numpy.full((4, 4), -1)}, "add 1"),
    ],
)
def test_an_image_that_would_be_stored_wrongly_is_refused(camera, remedy):
    with pytest.raises(ValueError, match=remedy):
        encode_frame({"camera": camera})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_equal_tensors_give_equal_bytes(dtype):
    first, second = (torch.eye(3).to(dtype) for _ in range(2))
    assert encode_frame(first) == encode_frame(second)
    back = decode_frame(encode_frame(first))
    assert back.dtype == dtype and torch.equal(back, first)


# The job
