"""`read_frames` against a full decode, for each codec and container and random GOP structures."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.codecs import CODEC_CASES, write_codec_case
from support.videos import decode_all_frames
from vidray import read_frames


@pytest.mark.parametrize("file_name", CODEC_CASES)
@settings(max_examples=8)
@given(
    frame_count=st.integers(20, 70),
    gop_size=st.integers(5, 30),
    b_frame_count=st.integers(0, 3),
    seed=st.integers(0),
)
def test_read_frames_matches_full_decode(
    tmp_path_factory, file_name, frame_count, gop_size, b_frame_count, seed
):
    path = tmp_path_factory.mktemp("codecs") / file_name
    write_codec_case(path, frame_count, gop_size, b_frame_count, fps=25, size=(64, 64), seed=seed)
    expected_pixels = np.stack(decode_all_frames(path))
    assert len(expected_pixels) == frame_count

    rng = np.random.default_rng(seed)
    for is_exact in (False, True):
        for slot_count in (1, *rng.integers(2, 12, 3), frame_count):
            thread_count = rng.choice([1, 1, 2])
            frames = read_frames(path, count=slot_count, exact=is_exact, threads=thread_count)
            frame_indices, slot_indices = (
                np.round(frames.seconds * 25).astype(int),
                np.arange(slot_count),
            )
            np.testing.assert_array_equal(frames.pixels, expected_pixels[frame_indices])
            if is_exact:
                midpoint_indices = (2 * slot_indices + 1) * frame_count // (2 * slot_count)
                np.testing.assert_array_equal(frame_indices, midpoint_indices)
            else:
                np.testing.assert_array_equal(
                    frame_indices * slot_count // frame_count, slot_indices
                )
