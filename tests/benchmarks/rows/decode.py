"""Times `read_frames` against torchcodec, a plain PyAV loop and decord.

Every reader returns RGB at the video's own size from the same slots, with the same number of
threads. The peers receive the slots' midpoint timestamps, and each peer's fastest setting is
reported per file. Where pixels are not square, only vidray stretches them.
"""

import math
import sys
import time
from functools import partial
from importlib.util import find_spec
from statistics import fmean, geometric_mean
from unittest.mock import patch

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from timing import Result, build_speedup_result, format_duration, time_interleaved

from vidray import VidrayError, read_frames
from vidray.frames.codec import PacketDecoder

SAMPLINGS = {"32 frames": {"count": 32}, "1 fps": {"fps": 1.0}}
TARGET_SPEEDUPS = {"default": 2.2, "exact": 1.6}
REAL_SOURCES = ("unshrunk", "msvd/videos", "msrvtt/videos")
BAND_COUNT = 16
MAX_MEAN_PIXEL_DIFFERENCE = 3
"""The tolerance for rounding differences between RGB converters, in 8-bit levels."""


def read_with_pyav(path, timestamps, thread_count):
    """Decode sequentially up to the last of `timestamps`, converting only the requested frames."""
    rgb_frames, reformatter, start_seconds = [], VideoReformatter(), None
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count, stream.thread_type = thread_count, "AUTO"
        for frame in container.decode(stream):
            start_seconds = frame.time if start_seconds is None else start_seconds
            while frame.time - start_seconds >= timestamps[len(rgb_frames)] - 1e-6:
                rgb_frames.append(
                    reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                )
                if len(rgb_frames) == len(timestamps):
                    return np.stack(rgb_frames)
    raise RuntimeError("it ran out of frames")


def read_with_torchcodec(path, timestamps, thread_count, seek_mode):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(
        path, seek_mode=seek_mode, num_ffmpeg_threads=thread_count, dimension_order="NHWC"
    )
    start_seconds = decoder.metadata.begin_stream_seconds or 0
    return decoder.get_frames_played_at(
        [start_seconds + time_seconds + 1e-6 for time_seconds in timestamps]
    ).data


def read_with_decord(path, timestamps, thread_count):
    from decord import VideoReader

    reader = VideoReader(path, num_threads=thread_count)
    frame_indices = np.round(np.array(timestamps) * reader.get_avg_fps()).astype(int)
    return reader.get_batch(np.minimum(frame_indices, len(reader) - 1).tolist()).asnumpy()


def find_installed_peers(thread_count):
    """Return each installed peer's reader functions, with signature (path, timestamps, threads)."""
    readers_by_peer = {"PyAV loop": [read_with_pyav]}
    if find_spec("torchcodec"):
        import torch

        torch.set_num_threads(thread_count)
        seek_modes = ("exact", "approximate")
        readers_by_peer["torchcodec"] = [
            partial(read_with_torchcodec, seek_mode=seek_mode) for seek_mode in seek_modes
        ]
    if find_spec("decord"):
        readers_by_peer["decord"] = [read_with_decord]
    return readers_by_peer


def try_reader(reader, path, *arguments):
    try:
        return reader(path, *arguments)
    except Exception as error:
        print(f"A peer cannot read {path}: {error}", file=sys.stderr)


def compute_thumbnails(pixels):
    """Reduce `pixels` to `BAND_COUNT` vertical band means, as an hour of frames exceeds memory."""
    if pixels is None:
        return None
    # The means of vertical bands do not depend on the sample aspect ratio correction.
    band_edges = np.linspace(0, pixels.shape[2], BAND_COUNT + 1).round().astype(int)
    bands = np.split(np.asarray(pixels)[:, ::16], band_edges[1:-1], axis=2)
    return np.stack([band.mean(axis=2) for band in bands], axis=2)


def measure_codec_fraction(read_video):
    """Return the fraction of the time of `read_video` spent in FFmpeg's decoder."""
    codec_seconds, send_packet = 0.0, PacketDecoder._send_packet

    def send_timed_packet(*arguments):
        nonlocal codec_seconds
        codec_seconds -= time.perf_counter()
        frames = send_packet(*arguments)
        codec_seconds += time.perf_counter()
        return frames

    with patch.object(PacketDecoder, "_send_packet", send_timed_packet):
        [timing] = time_interleaved({"vidray": read_video}, 1, reduce_output=len).values()
    return codec_seconds / timing.median_seconds


def time_readers_on_file(path, sampling_options, readers_by_peer, repeat_count, options):
    """Return each reader's median seconds on `path`, and those whose frames differ from `exact`."""
    read_with_vidray = partial(read_frames, path, threads=options.threads, **sampling_options)
    timestamps = read_with_vidray(exact=True).seconds.tolist()
    calls = {
        ("default", 0): lambda: read_with_vidray().pixels,
        ("exact", 0): lambda: read_with_vidray(exact=True).pixels,
    }
    for reader_name, peer_readers in readers_by_peer.items():
        for setting_index, reader in enumerate(peer_readers):
            calls[reader_name, setting_index] = partial(
                try_reader, reader, str(path), timestamps, options.threads
            )
    clock = time.process_time if options.cpu_time else time.perf_counter
    timings = time_interleaved(calls, repeat_count, compute_thumbnails, clock)

    expected_thumbnails = timings["exact", 0].first_output
    best_seconds, mismatched_readers = (
        dict.fromkeys([*TARGET_SPEEDUPS, *readers_by_peer], math.inf),
        set(),
    )
    for (reader_name, _), timing in timings.items():
        if timing.first_output is not None and len(timing.first_output) == len(expected_thumbnails):
            best_seconds[reader_name] = min(best_seconds[reader_name], timing.median_seconds)
            has_same_shape = timing.first_output.shape == expected_thumbnails.shape
            if (
                not has_same_shape
                or np.abs(timing.first_output - expected_thumbnails).mean()
                > MAX_MEAN_PIXEL_DIFFERENCE
            ):
                mismatched_readers.add(reader_name)
    for reader_name in TARGET_SPEEDUPS:
        best_seconds[f"{reader_name} codec"] = best_seconds[reader_name] * measure_codec_fraction(
            calls[reader_name, 0]
        )
    # Without `exact`, `read_frames` may select a different frame in each slot.
    return best_seconds, mismatched_readers - {"default"}


def find_readable_videos(source_path, limit):
    """Return up to `limit` readable videos, spaced evenly over `source_path`."""
    paths = [path for path in sorted(source_path.rglob("*")) if path.is_file()] or [source_path]
    video_paths = []
    for path in paths[:: max(1, len(paths) // limit)][:limit]:
        try:
            read_frames(path, count=1, end=0.1)
        except VidrayError as error:
            print(f"Skipping {path}: {error}", file=sys.stderr)
        else:
            video_paths.append(path)
    if not video_paths:
        sys.exit(f"{source_path} holds no readable video.")
    return video_paths


def collect_sources(inputs):
    """Return the videos and the repeat count of each source of `inputs`, by source name."""
    directories = inputs.options.sources or [inputs.video_directory / name for name in REAL_SOURCES]
    sources = {
        "/".join(directory.parts[-2:]): (
            find_readable_videos(directory, inputs.scale_input_size(3)),
            inputs.get_repeat_count(3),
        )
        for directory in directories
    }
    if not inputs.options.sources:
        generated_videos = (
            inputs.ensure_montage("phone", inputs.scale_input_size(6)),
            inputs.ensure_montage("long-gop", inputs.scale_input_size(20)),
            inputs.ensure_long_video(inputs.scale_input_size(3600)),
        )
        sources |= {path.stem: ([path], inputs.get_repeat_count(2)) for path in generated_videos}
    return sources


def measure_row(inputs):
    sources, readers_by_peer = collect_sources(inputs), find_installed_peers(inputs.options.threads)
    # Import each peer's library before the timed section.
    first_video = next(iter(sources.values()))[0][0]
    for peer_readers in readers_by_peer.values():
        try_reader(peer_readers[0], str(first_video), [0.0], 1)

    for sampling_name, sampling_options in SAMPLINGS.items():
        speedups = {
            reader_name: [] for mode in TARGET_SPEEDUPS for reader_name in (mode, f"{mode} codec")
        }
        for source_name, (video_paths, repeat_count) in sources.items():
            file_results = [
                time_readers_on_file(
                    path, sampling_options, readers_by_peer, repeat_count, inputs.options
                )
                for path in video_paths
            ]
            # A peer that failed on a file has no timing result for that source.
            mean_seconds = {
                reader_name: fmean(best_seconds[reader_name] for best_seconds, _ in file_results)
                for reader_name in [*speedups, *readers_by_peer]
            }
            fastest_peer = min(readers_by_peer, key=mean_seconds.get)
            for reader_name in speedups:
                speedups[reader_name].append(mean_seconds[fastest_peer] / mean_seconds[reader_name])
            mismatched_readers = sorted(
                set().union(*(reader_names for _, reader_names in file_results))
            )
            notes = [
                f"exact {format_duration(mean_seconds['exact'])}, {speedups['exact'][-1]:.2f}x",
                *(
                    f"{reader_name} {format_duration(mean_seconds[reader_name])}"
                    if mean_seconds[reader_name] < math.inf
                    else f"{reader_name} failed"
                    for reader_name in readers_by_peer
                    if reader_name != fastest_peer
                ),
                f"other pixels from {', '.join(mismatched_readers)}"
                if mismatched_readers
                else "same frames",
            ]
            yield build_speedup_result(
                f"read_frames, {sampling_name}, {source_name}",
                mean_seconds["default"],
                fastest_peer,
                mean_seconds[fastest_peer],
                # A peer may seek to a wrong frame, but the sequential PyAV loop does not seek.
                is_equivalent=mean_seconds["default"] < math.inf
                and "PyAV loop" not in mismatched_readers,
                note="; ".join(notes),
                runs={
                    reader_name: reader_seconds
                    for reader_name, reader_seconds in mean_seconds.items()
                    if reader_seconds < math.inf
                },
            )
        for reader_name, target_ratio in TARGET_SPEEDUPS.items():
            mean_speedup = geometric_mean(speedups[reader_name])
            workload_name = f"read_frames, {sampling_name}, {reader_name}, geometric mean"
            maximum_ratio = geometric_mean(speedups[f"{reader_name} codec"])
            note = f"the codec's time alone would give {maximum_ratio:.2f}x"
            target_fields = f"{target_ratio}x", mean_speedup >= target_ratio
            yield Result(
                workload_name, "", "the fastest peer", mean_speedup, *target_fields, note=note
            )
