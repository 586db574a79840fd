"""Measures the peak memory of ingesting one long video, made by repeating a short one.

python tests/benchmarks/ingest_memory.py VIDEO.mp4 --minutes 180
"""

import argparse
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import av
import psutil

from vidray_pipelines.ingest import ingest


def write_looped_video(source_path, output_path, duration_seconds):
    """Remux the packets of `source_path` repeatedly until the output lasts `duration_seconds`."""
    with (
        av.open(source_path) as input_container,
        av.open(str(output_path), "w") as output_container,
    ):
        input_stream = input_container.streams.video[0]
        output_stream = output_container.add_stream_from_template(input_stream)
        packets = [packet for packet in input_container.demux(input_stream) if packet.size]
        loop_ticks = sum(packet.duration for packet in packets)
        for loop_index in range(
            math.ceil(duration_seconds / (loop_ticks * input_stream.time_base))
        ):
            for packet in packets:
                packet_copy = av.Packet(bytes(packet))
                packet_copy.pts, packet_copy.dts = (
                    packet.pts + loop_index * loop_ticks,
                    packet.dts + loop_index * loop_ticks,
                )
                packet_copy.duration, packet_copy.is_keyframe = packet.duration, packet.is_keyframe
                packet_copy.time_base, packet_copy.stream = input_stream.time_base, output_stream
                output_container.mux(packet_copy)


def measure_peak_bytes(future):
    """Return the peak total RSS of this process and its children until `future` is done."""
    process, peak_bytes = psutil.Process(), 0
    while not future.done():
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(
                peak_bytes,
                sum(
                    member_process.memory_info().rss
                    for member_process in [process, *process.children()]
                ),
            )
        time.sleep(0.02)
    return peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("--minutes", type=float, default=180)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        video_path, store_directory = Path(directory, "long.mp4"), Path(directory, "store")
        write_looped_video(options.video, video_path, 60 * options.minutes)
        # Ingesting one file does not start Ray: this process ingests, and a subprocess decodes.
        future = pool.submit(ingest, video_path, store_directory)
        peak_bytes = measure_peak_bytes(future)
        assert future.result().clips == 1, future.result().rejected
        byte_counts = {
            "video": video_path.stat().st_size,
            "frames": sum(
                shard_path.stat().st_size for shard_path in store_directory.glob("shards/*")
            ),
            "peak of worker and decoder": peak_bytes,
        }
    print(
        ", ".join(f"{name} {byte_count / 1e6:,.0f} MB" for name, byte_count in byte_counts.items())
    )


if __name__ == "__main__":
    main()
