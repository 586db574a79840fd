"""Packet lists from the MP4 index, compared with FFmpeg's demuxing of every packet."""

import io
import struct

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.decoding import build_timelines
from support.videos import create_texture_frames, decode_all_frames, encode_video, remux_video
from vidray import VidrayError, read_frames

GOP_OPTIONS = {"x264-params": "keyint=10:bframes=2:b-adapt=0:scenecut=0"}


@settings(max_examples=25)
@given(
    frame_durations=st.lists(st.integers(1, 4), min_size=12, max_size=40),
    movflags=st.sampled_from(["", "faststart", "negative_cts_offsets"]),
    audio_seconds=st.sampled_from([0, 2]),
)
def test_index_timeline_matches_demuxed_timeline(
    tmp_path_factory, frame_durations, movflags, audio_seconds
):
    path = encode_video(
        tmp_path_factory.mktemp("index") / "a.mp4",
        create_texture_frames(len(frame_durations)),
        ticks=np.cumsum(frame_durations).tolist(),
        options=GOP_OPTIONS,
        container_options={"movflags": movflags} if movflags else None,
        audio_seconds=audio_seconds,
    )
    np.testing.assert_equal(*build_timelines(path))


@pytest.mark.parametrize("options", [GOP_OPTIONS, {"x264-params": "keyint=10:bframes=0"}])
def test_decoder_omits_frames_discarded_by_edit_list(tmp_path, options):
    def shift_timestamps(packets):
        for packet in packets:
            packet.pts, packet.dts = (
                tick - 4 * packet.duration for tick in (packet.pts, packet.dts)
            )
        return packets

    original_path = encode_video(tmp_path / "a.mp4", create_texture_frames(40), options=options)
    edited_path = remux_video(original_path, tmp_path / "b.mp4", shift_timestamps)
    np.testing.assert_array_equal(
        read_frames(edited_path, fps=10).pixels, decode_all_frames(original_path)[4:]
    )


def test_decoder_applies_edit_list_that_reorders_segments(tmp_path):
    original_path = encode_video(
        tmp_path / "a.mp4", create_texture_frames(40), options={"g": "10", "bf": "0"}
    )
    content = bytearray(original_path.read_bytes())
    with av.open(original_path) as container:
        half_duration = container.streams.video[0].duration // 2
    offset = content.rindex(b"elst") + 8
    content[offset : offset + 16] = struct.pack(
        ">7I", 2, 2000, half_duration, 1 << 16, 2000, 0, 1 << 16
    )
    for box_type in (b"moov", b"trak", b"edts", b"elst"):
        offset = content.rindex(box_type) - 4
        struct.pack_into(">I", content, offset, int.from_bytes(content[offset : offset + 4]) + 12)
    expected_pixels = np.roll(decode_all_frames(original_path), 20, axis=0)
    np.testing.assert_array_equal(read_frames(io.BytesIO(content), fps=10).pixels, expected_pixels)


@pytest.mark.parametrize("dropped_packet_count", [0, 3])
def test_decoder_ignores_false_keyframes_in_index(tmp_path, dropped_packet_count):
    def set_false_keyframe_flags(packets):
        for packet in packets[dropped_packet_count::4]:
            packet.is_keyframe = True
        return packets[dropped_packet_count:]

    original_path = encode_video(
        tmp_path / "a.mp4", create_texture_frames(40), options={"g": "10", "bf": "0"}
    )
    path = remux_video(original_path, tmp_path / "b.mp4", set_false_keyframe_flags)
    frames, expected_pixels = read_frames(path, count=6), np.array(decode_all_frames(path))
    indices = (frames.seconds * 10).round().astype(int)
    np.testing.assert_array_equal(frames.pixels, expected_pixels[indices])


def test_decoder_demuxes_fragmented_mp4(tmp_path):
    muxer_options = {"movflags": "frag_keyframe"}
    path = encode_video(
        tmp_path / "a.mp4",
        create_texture_frames(40),
        options=GOP_OPTIONS,
        container_options=muxer_options,
    )
    assert build_timelines(path)[0] is None
    np.testing.assert_array_equal(read_frames(path, fps=10).pixels, decode_all_frames(path))


def test_decoder_reads_only_required_packets(tmp_path):
    class CountingReader(io.BytesIO):
        bytes_read = 0

        def read(self, size=-1):
            content = super().read(size)
            self.bytes_read += len(content)
            return content

    noise_frames = np.random.default_rng(0).integers(256, size=(600, 64, 64, 3), dtype=np.uint8)
    path = encode_video(
        tmp_path / "a.mp4", noise_frames, options=GOP_OPTIONS | {"crf": "5", "preset": "veryfast"}
    )
    file = CountingReader(path.read_bytes())
    np.testing.assert_array_equal(read_frames(file, count=3).pixels, decode_all_frames(path)[::200])
    assert file.bytes_read < path.stat().st_size / 10


def test_decoder_raises_only_vidray_error_on_corrupt_index(tmp_path):
    content = encode_video(
        tmp_path / "a.mp4", create_texture_frames(30), options=GOP_OPTIONS
    ).read_bytes()
    rng, outcomes = np.random.default_rng(0), set()
    for offset in rng.integers(content.index(b"stts") - 4, content.index(b"udta"), 300):
        corrupt_content = content[:offset] + rng.bytes(1) + content[offset + 1 :]
        try:
            outcomes.add(len(read_frames(io.BytesIO(corrupt_content), count=4).pixels))
        except VidrayError:
            outcomes.add("rejected")
    assert outcomes == {4, "rejected"}
