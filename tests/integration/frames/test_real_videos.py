"""Decoding of real videos and of the collected edge cases."""

import json

import numpy as np
import pytest

from support.decoding import assert_decodes_patterns, build_timelines
from support.videos import decode_all_frames
from vidray import read_frames
from vidray.errors import DecodeError


def test_read_frames_matches_full_decode_of_real_videos(real_data_directory):
    video_paths = [
        real_data_directory / "unshrunk" / file_name
        for file_name in ("8670554760.mp4", "v_GGSY1Qvo990.mp4")
    ]
    video_paths += sorted(
        (real_data_directory / "msvd/videos").iterdir(), key=lambda path: path.stat().st_size
    )[:3]
    for path in video_paths:
        expected_pixels = decode_all_frames(path)
        midpoint_indices = [(2 * slot + 1) * len(expected_pixels) // 14 for slot in range(7)]
        pixels = read_frames(path, count=7, exact=True).pixels
        np.testing.assert_array_equal(
            pixels, [expected_pixels[index] for index in midpoint_indices]
        )


def test_mp4_index_matches_demuxing_of_real_videos(real_data_directory):
    for path in [
        *real_data_directory.glob("unshrunk/*.mp4"),
        *sorted(real_data_directory.glob("msrvtt/*/*.mp4"))[:20],
    ]:
        np.testing.assert_equal(*build_timelines(path))


def test_read_frames_handles_collected_edge_cases(real_data_directory):
    edge_cases = json.loads((real_data_directory / "awkward/expected.json").read_text())["cases"]
    assert len(edge_cases) == 22
    for file_name, edge_case in edge_cases.items():
        if edge_case.get("refused"):
            with pytest.raises(DecodeError):
                read_frames(real_data_directory / "awkward" / file_name)
        else:
            assert_decodes_patterns(
                real_data_directory / "awkward" / file_name, edge_case["seconds"]
            )
