"""Detecting corruption in an upload's frames file."""

import numpy as np
import pytest
import safetensors.numpy

from vidray.frames.decode import read_jpegs
from vidray.schema import FrameSettings
from vidray_serving.errors import CorruptFramesError
from vidray_serving.library.frames_file import FramesFile, serialize_frames


@pytest.fixture(scope="module")
def frames_content(video_paths):
    decoded_clip = read_jpegs(video_paths[0], FrameSettings(count=2, short_side=16))
    return serialize_frames(decoded_clip, np.eye(len(decoded_clip.views["fps"]), dtype=np.float16))


def read_frames_file(path):
    frames_file = FramesFile(path)
    frames_per_view = [frames_file.frames("clip", view) for view in ("count", "fps")]
    return frames_per_view, frames_file.read_vectors("clip").vectors.tolist()


def test_frames_file_detects_every_changed_byte(frames_content, tmp_path):
    path = tmp_path / "a.frames"
    path.write_bytes(frames_content)
    expected_values = read_frames_file(path)
    header_end_offset = 8 + int.from_bytes(frames_content[:8], "little")
    rng = np.random.default_rng(0)
    for offset in (
        *range(header_end_offset + 400),
        *range(header_end_offset, len(frames_content), 13),
    ):
        content = bytearray(frames_content)
        content[offset] ^= 1 << rng.integers(8)
        path.write_bytes(content)
        try:
            assert read_frames_file(path) == expected_values
            assert offset < header_end_offset
        except CorruptFramesError:
            assert not path.exists()


@pytest.mark.parametrize("tensor_name", ["vectors", "offsets", "fps", "seconds", "jpegs"])
def test_frames_file_without_checksums_validates_values(frames_content, tmp_path, tensor_name):
    path, tensors = tmp_path / "a.frames", safetensors.numpy.load(frames_content)
    path.write_bytes(frames_content)
    expected_values = read_frames_file(path)
    del tensors["jpeg_checksums"], tensors["duration"]
    safetensors.numpy.save_file(tensors, path)
    assert read_frames_file(path) == expected_values
    tensors[tensor_name][1] = 200
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(CorruptFramesError):
        read_frames_file(path)
