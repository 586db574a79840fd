"""Writes and checks small test videos, using only PyAV."""

import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import wraps
from pathlib import Path

import av
import numpy as np
from PIL import Image


def write_video(path, colors, *, fps=10, size=(64, 48), **options):
    """Write one second of each of the RGB `colors`; return `path`. `size` is (width, height)."""
    width, height = size
    images = [np.full((height, width, 3), color, np.uint8) for color in colors]
    return encode_video(path, [image for image in images for _ in range(fps)], fps=fps, **options)


def run_in_thread(function):
    """Run `function` in a temporary thread, to isolate changes of scheduling priority.

    As root, the AV1 encoder gives the calling thread real-time priority. Subprocesses would
    inherit it, and two CPU-bound ones would starve all other processes on two cores.
    """

    @wraps(function)
    def call_function(*args, **kwargs):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function, *args, **kwargs).result()

    return call_function


@run_in_thread
def encode_video(
    path,
    images,
    *,
    fps=10,
    codec=None,
    pix_fmt="yuv420p",
    options=None,
    format=None,
    container_options=None,
    ticks=None,
    color_options=None,
    configure_stream=None,
    audio_seconds=0,
):
    """Write RGB arrays as a video, and return the path.

    `ticks` are timestamps in units of 1/`fps`. `color_options` are args of the conversion
    from RGB, and `configure_stream` receives the stream before the first frame is encoded.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = codec or ("libvpx" if path.suffix == ".webm" else "libx264")
    with av.open(
        f"file:{path}", "w", format=format, container_options=container_options
    ) as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.height, stream.width = images[0].shape[:2]
        stream.pix_fmt = pix_fmt
        stream.thread_count = 1
        if configure_stream:
            configure_stream(stream)
        audio_packets = add_silent_audio(container, audio_seconds) if audio_seconds else []
        for timestamp, image in zip(ticks or range(len(images)), images, strict=True):
            rgb_format = "rgb48le" if image.dtype == np.uint16 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=rgb_format)
            frame = frame.reformat(format=pix_fmt, threads=1, **(color_options or {}))
            frame.pts, frame.time_base = timestamp, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux([*stream.encode(None), *audio_packets])
    return path


def add_silent_audio(container, seconds):
    """Add a silent audio stream to `container`, and return its packets."""
    stream = container.add_stream("aac", rate=8000, layout="mono")
    samples = np.zeros((1, int(8000 * seconds)), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
    frame.sample_rate, frame.pts = 8000, 0
    return [*stream.encode(frame), *stream.encode(None)]


QUADRANT_COLORS = [(200, 40, 40), (40, 180, 60), (40, 60, 200)]


def create_test_pattern(second, size=(64, 48)):
    """Return an image with three orientation quadrants and a gray level that encodes `second`."""
    width, height = size
    image = np.full((height, width, 3), 40 + 30 * second, np.uint8)
    top_rows, bottom_rows = slice(height // 2), slice(height // 2, None)
    left_columns, right_columns = slice(width // 2), slice(width // 2, None)
    (
        image[top_rows, left_columns],
        image[top_rows, right_columns],
        image[bottom_rows, left_columns],
    ) = QUADRANT_COLORS
    return image


def create_pattern_frames(seconds=4, fps=10, size=(64, 48)):
    return [create_test_pattern(index // fps, size) for index in range(seconds * fps)]


def assert_test_patterns(images, seconds, tolerance=8):
    """Assert that `images` are the unrotated 4:3 test patterns of `seconds`."""
    for image, second in zip(images, seconds, strict=True):
        height, width, _ = image.shape
        assert abs(width / height - 4 / 3) < 0.03, image.shape
        actual_colors = [image[y * height // 4, x * width // 4] for y in (1, 3) for x in (1, 3)]
        expected_colors = [*QUADRANT_COLORS, [40 + 30 * second] * 3]
        np.testing.assert_allclose(np.array(actual_colors, int), expected_colors, atol=tolerance)


def create_texture_frames(count, size=(64, 48), seed=0):
    """Return `count` distinct frames of a scrolling texture, which inter-frame coding predicts."""
    width, height = size
    blocks = np.random.default_rng(seed).integers(60, 200, (height // 8, width // 8 + count, 3))
    texture = blocks.repeat(8, 0).repeat(8, 1).astype(np.uint8)
    return [texture[:, index : index + width] for index in range(count)]


def decode_all_frames(path):
    """Return reference RGB pixels of every frame of `path`, from a sequential PyAV decode."""
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        return [frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)]


def remux_video(source_path, path, edit_packets):
    """Write `edit_packets(packets)` to `path`, where `packets` are those of `source_path`."""
    with av.open(str(source_path)) as source, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in edit_packets([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return path


def decode_jpegs(jpegs):
    return [np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB")) for jpeg in jpegs]
