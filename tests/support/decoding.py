"""Checks that the decoder's unit and integration tests share."""

from support.videos import assert_test_patterns, decode_jpegs
from vidray import read_frames
from vidray.frames.container import open_container, select_video_stream
from vidray.frames.decode import read_jpegs
from vidray.frames.packets import demux_packets, list_packets
from vidray.frames.sample_table import list_indexed_packets
from vidray.frames.sampling import Trim
from vidray.schema import FrameSettings


def assert_decodes_patterns(source, seconds=range(4), tolerance=8):
    """Assert that `read_frames` and `read_jpegs` return the test patterns of `seconds`."""
    assert_test_patterns(read_frames(source).pixels, seconds, tolerance)
    assert_test_patterns(read_frames(source, exact=True, short_side=36).pixels, seconds, tolerance)
    decoded_clip = read_jpegs(source, FrameSettings())
    images = decode_jpegs(decoded_clip.get_view("fps").jpegs)
    assert_test_patterns(images, seconds, tolerance)
    assert images[0].shape == (decoded_clip.height, decoded_clip.width, 3)


def build_timelines(path):
    """Return the timelines of `path` from the MP4 index (None if unused) and from demuxing."""
    with path.open("rb") as file, open_container(file) as container:
        stream = select_video_stream(container)
        packet_lists = (
            list_indexed_packets(file, stream),
            list_packets(stream, demux_packets(stream), Trim()),
        )
    return [
        packets and vars(packets.build_timeline(packets.compute_display_order()))
        for packets in packet_lists
    ]
