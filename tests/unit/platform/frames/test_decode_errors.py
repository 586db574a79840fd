"""Unreadable input raises a `DecodeError` whose message starts with a stable cause."""

import io
import os
import socket
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image

from support.videos import (
    add_silent_audio,
    create_pattern_frames,
    create_test_pattern,
    create_texture_frames,
    encode_video,
)
from vidray import read_frames
from vidray.errors import DecodeError
from vidray.frames import decode, limits
from vidray.schema import FrameSettings


def assert_decode_error(source, expected_cause, **options):
    with pytest.raises(DecodeError, match=f"^{expected_cause}: "):
        read_frames(source, **options)


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (b"", "empty file"),
        (b"<!DOCTYPE html><html>404</html>", "not a video"),
        (b"Some notes on the film.\n" * 500, "not a video"),
        (np.random.default_rng(0).bytes(50_000), "not a video"),
        (b"\xff\xd8\xff\xe0 and no more", "(damaged image|file ends early)"),
    ],
    ids=["empty", "page", "text", "noise", "jpeg"],
)
def test_decoder_rejects_non_video_content(content, expected_cause):
    assert_decode_error(io.BytesIO(content), expected_cause)


def test_decoder_rejects_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    assert_decode_error(tmp_path / "missing.mp4", "file not found")
    assert_decode_error(tmp_path, "not a file")
    assert_decode_error(tmp_path / "pipe.mp4", "not a file")


@pytest.mark.parametrize("size_fraction", [0.6, 0.9])
@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("index_last.mp4", {}),
        ("index_first.mp4", {"container_options": {"movflags": "faststart"}}),
        ("fragments.mp4", {"container_options": {"movflags": "empty_moov+frag_keyframe"}}),
        ("a.mkv", {}),
        ("a.webm", {}),
        ("a.flv", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.gif", {"codec": "gif", "pix_fmt": "rgb8"}),
    ],
)
def test_decoder_rejects_truncated_video(tmp_path, file_name, options, size_fraction):
    content = encode_video(
        tmp_path / file_name, create_texture_frames(120, (128, 96)), **options
    ).read_bytes()
    assert len(read_frames(io.BytesIO(content)).pixels) == 12
    assert_decode_error(io.BytesIO(content[: int(len(content) * size_fraction)]), "file ends early")


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv"])
def test_decoder_rejects_zero_padded_download(tmp_path, file_name):
    options = {"movflags": "faststart"} if file_name == "a.mp4" else None
    content = encode_video(
        tmp_path / file_name, create_texture_frames(120), container_options=options
    ).read_bytes()
    padded_content = content[: len(content) * 2 // 3].ljust(len(content), b"\0")
    assert_decode_error(io.BytesIO(padded_content), "(damaged video|file ends early)")


@pytest.mark.parametrize("file_name", ["a.jpg", "a.png", "a.webp"])
def test_decoder_rejects_truncated_image(tmp_path, file_name):
    Image.fromarray(create_texture_frames(1, (256, 256))[0]).save(tmp_path / file_name)
    content = (tmp_path / file_name).read_bytes()
    assert_decode_error(io.BytesIO(content[: len(content) // 2]), "(file ends early|damaged image)")


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.flv"])
def test_decoder_raises_only_decode_error_on_corruption(tmp_path, file_name):
    content = encode_video(
        tmp_path / file_name, create_texture_frames(30), options={"g": "10"}
    ).read_bytes()
    rng = np.random.default_rng(0)
    for _ in range(60):
        corrupt_content = np.frombuffer(content, np.uint8).copy()
        corrupt_content[rng.integers(len(content), size=8)] = rng.integers(256, size=8)
        try:
            assert len(read_frames(io.BytesIO(corrupt_content), count=5, short_side=32).pixels) == 5
        except DecodeError as error:
            assert ": " in str(error)


@pytest.mark.parametrize("file_name", ["list.mp4", "list.m3u8", "list.ffconcat"])
@pytest.mark.parametrize(
    "playlist_template",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{target}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{target}'\n",
    ],
    ids=["hls", "concat"],
)
def test_decoder_does_not_open_playlist_entries(
    tmp_path, monkeypatch, file_name, playlist_template
):
    monkeypatch.chdir(tmp_path)
    encode_video(tmp_path / "other.ts", create_pattern_frames())
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for target in ("other.ts", url):
            (tmp_path / file_name).write_text(playlist_template.format(target=target))
            assert_decode_error(file_name, "not a video")
        assert_decode_error(url, "file not found")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_decoder_rejects_image_above_pixel_limit():
    file = io.BytesIO()
    Image.fromarray(create_test_pattern(0)).save(file, "PNG")
    png_bytes = file.getvalue()
    for side_length in (9000, 60_000):
        header = b"IHDR" + struct.pack(">II", side_length, side_length) + png_bytes[24:29]
        oversized_png = (
            png_bytes[:12] + header + struct.pack(">I", zlib.crc32(header)) + png_bytes[33:]
        )
        assert_decode_error(io.BytesIO(oversized_png), "too many pixels")


def test_decoder_rejects_video_above_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    assert_decode_error(
        encode_video(tmp_path / "a.mp4", create_pattern_frames()), "too many pixels"
    )


@pytest.mark.parametrize("options", [None, {"live": "1"}], ids=["declared", "undeclared"])
def test_decoder_applies_duration_limit_after_trim(tmp_path, options):
    frame_ticks = [hour * 3600 for hour in range(8)]
    path = encode_video(
        tmp_path / "a.mkv",
        [create_test_pattern(0)] * 8,
        fps=1,
        ticks=frame_ticks,
        container_options=options,
    )
    assert_decode_error(path, "too long")
    assert len(read_frames(path, start=7200, end=7203).pixels) == 3


def test_read_jpegs_enforces_total_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "MAX_JPEG_BYTES", 2000)
    with pytest.raises(DecodeError, match=r"^too long: "):
        decode.read_jpegs(
            encode_video(tmp_path / "a.mp4", create_pattern_frames()), FrameSettings()
        )


def test_decoder_rejects_audio_only_file(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        container.mux(add_silent_audio(container, 1))
    assert_decode_error(tmp_path / "a.mp4", "no video stream")
