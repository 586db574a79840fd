import subprocess
import sys
from fractions import Fraction

import av
import pytest

from support.videos import (
    create_pattern_frames,
    encode_video,
    remux_video,
)

# Unlike `ru_maxrss`, `VmHWM` does not include the peak RSS of the parent process.
MEASUREMENT_SCRIPT = """
import re, sys
from vidray.frames.decode import FrameSettings, read_jpegs
clip = read_jpegs(sys.argv[1], FrameSettings())
assert "torch" not in sys.modules
print(len(clip.views["fps"]), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("frame_size", "fps", "duration_seconds"), [((32, 32), 10, 10_800), ((3840, 2160), 1, 40)]
)
def test_read_jpegs_has_bounded_peak_memory(tmp_path, frame_size, fps, duration_seconds):
    def repeat_packets(packets):
        for second in range(duration_seconds):
            for index, packet in enumerate(packets):
                packet_copy = av.Packet(bytes(packet))
                packet_copy.time_base, packet_copy.is_keyframe = (
                    Fraction(1, fps),
                    packet.is_keyframe,
                )
                packet_copy.pts = packet_copy.dts = second * fps + index
                packet_copy.duration = 1
                yield packet_copy

    options = {"preset": "ultrafast"}
    source_path = encode_video(
        tmp_path / "a.mp4", create_pattern_frames(1, fps, frame_size), fps=fps, options=options
    )
    path = remux_video(source_path, tmp_path / "b.mp4", repeat_packets)
    output = subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, path])
    frame_count, peak_kib = map(int, output.split())
    assert frame_count == duration_seconds
    assert peak_kib < 400 * 1024
