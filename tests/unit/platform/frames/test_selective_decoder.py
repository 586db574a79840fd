"""Selective decoding gives the pixels of a full decode, and decodes few other frames."""

import av
import numpy as np
import pytest

from support.codecs import write_codec_case
from support.videos import decode_all_frames, remux_video
from vidray import read_frames
from vidray.frames import packets
from vidray.frames.codec import PacketDecoder

FPS = 10


@pytest.fixture
def decoded_frames(monkeypatch):
    """The frames that the codec has output, including those that were not requested."""
    frames, decode_range = [], PacketDecoder.decode_range

    def record_frames(*args):
        for frame in decode_range(*args):
            frames.append(frame)
            yield frame

    monkeypatch.setattr(PacketDecoder, "decode_range", record_frames)
    return frames


@pytest.mark.parametrize(
    ("file_name", "max_frame_count"), [("h264.mp4", 4), ("h264.avi", 12), ("vp9.webm", 4)]
)
def test_decoder_selects_keyframe_of_each_slot(
    tmp_path, decoded_frames, file_name, max_frame_count
):
    path = write_codec_case(tmp_path / file_name, 80, gop_size=20, b_frame_count=3)
    assert read_frames(path, count=4).seconds.tolist() == [0, 2, 4, 6]
    assert len(decoded_frames) <= max_frame_count


@pytest.mark.parametrize("file_name", ["h264.mp4", "hevc_open.mp4"])
def test_decoder_skips_non_reference_frames(tmp_path, decoded_frames, file_name):
    path = write_codec_case(tmp_path / file_name, 80, gop_size=250, b_frame_count=3)
    frames = read_frames(path, count=8, exact=True)
    assert len(decoded_frames) < 55
    np.testing.assert_array_equal(frames.pixels, decode_all_frames(path)[5::FPS])


def test_decoder_ignores_false_keyframe_flags(tmp_path):
    def set_keyframe_flags(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    original_path = write_codec_case(tmp_path / "mpeg4.mp4", 40, gop_size=40, b_frame_count=0)
    frames = read_frames(remux_video(original_path, tmp_path / "b.mp4", set_keyframe_flags))
    np.testing.assert_array_equal(frames.pixels, decode_all_frames(original_path)[::FPS])


@pytest.mark.parametrize("file_name", ["h264_open.ts", "mpeg2.ts"])
@pytest.mark.parametrize("dropped_packet_count", [3, 9, 10, 11])
def test_decoder_reads_file_that_starts_inside_gop(tmp_path, file_name, dropped_packet_count):
    original_path = write_codec_case(tmp_path / file_name, 60, gop_size=12, b_frame_count=2, fps=25)
    with av.open(original_path) as container:
        offset = [packet.pos for packet in container.demux(video=0)][dropped_packet_count]
    path = tmp_path / "partial.ts"
    path.write_bytes(original_path.read_bytes()[offset:])
    np.testing.assert_array_equal(read_frames(path, fps=25).pixels, decode_all_frames(path))


def test_decoder_rereads_packets_above_cache_limit(tmp_path, monkeypatch):
    path = write_codec_case(tmp_path / "h264_open.mkv", 60, gop_size=9, b_frame_count=3)
    monkeypatch.setattr(packets, "MAX_CACHED_BYTES", 1000)
    frames = read_frames(path, exact=True)
    np.testing.assert_array_equal(frames.pixels, decode_all_frames(path)[5::FPS])


@pytest.mark.parametrize("file_name", ["h264_open.mp4", "h264_open.mkv"])
def test_decoder_matches_full_decode_within_trim(tmp_path, file_name):
    path = write_codec_case(tmp_path / file_name, 200, gop_size=14, b_frame_count=3)
    frames = read_frames(path, fps=FPS, start=3, end=6)
    np.testing.assert_array_equal(frames.pixels, decode_all_frames(path)[30:60])
