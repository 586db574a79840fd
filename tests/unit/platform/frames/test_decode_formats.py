"""`read_frames` and `read_jpegs` on unusual codecs, containers, timestamps and file names."""

import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from support.decoding import assert_decodes_patterns
from support.videos import (
    assert_test_patterns,
    create_pattern_frames,
    create_test_pattern,
    decode_jpegs,
    encode_video,
    remux_video,
)
from vidray import read_frames
from vidray.errors import DecodeError
from vidray.frames.decode import read_jpegs
from vidray.schema import FrameSettings


def create_codec_configurator(**attributes):
    def configure_stream(stream):
        for attribute_name, value in attributes.items():
            setattr(stream.codec_context, attribute_name, value)

    return configure_stream


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_decoder_applies_rotation_and_mirroring(tmp_path, quarter_turns, is_mirrored):
    stored_images = [
        np.rot90(image[:, ::-1] if is_mirrored else image, -quarter_turns)
        for image in create_pattern_frames()
    ]

    def configure_stream(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    assert_decodes_patterns(
        encode_video(tmp_path / "a.mp4", stored_images, configure_stream=configure_stream)
    )


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_decoder_rescales_non_square_pixels(tmp_path, file_name):
    configure_stream = create_codec_configurator(sample_aspect_ratio=Fraction(2))
    assert_decodes_patterns(
        encode_video(
            tmp_path / file_name,
            create_pattern_frames(size=(32, 48)),
            configure_stream=configure_stream,
        )
    )


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le", "yuv422p", "yuv444p"])
@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("color_matrix", "colorspace_tag"), [("itu601", 6), ("itu709", 1), ("bt2020", 9)]
)
def test_decoder_converts_color_matrix_range_and_depth(
    tmp_path, color_matrix, colorspace_tag, is_full_range, pix_fmt
):
    color_options = {"dst_colorspace": color_matrix, "dst_color_range": 1 + is_full_range}
    configure_stream = create_codec_configurator(
        colorspace=colorspace_tag, color_range=1 + is_full_range
    )
    path = encode_video(
        tmp_path / "a.mp4",
        create_pattern_frames(2),
        pix_fmt=pix_fmt,
        color_options=color_options,
        configure_stream=configure_stream,
    )
    assert_decodes_patterns(path, range(2))


def convert_to_hdr(image, transfer):
    """Convert the SDR `image`, which may exceed 255, to BT.2100 `transfer` with 203-nit white."""
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = 203 * (image / 255) ** 2.4 @ np.transpose(bt709_to_bt2020)
    if transfer == "pq":
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene_luminance = (
        nits / 1000 / (nits / 1000 @ [0.2627, 0.678, 0.0593])[..., None] ** (0.2 / 1.2)
    )
    log_segment = (
        0.17883277 * np.log(np.maximum(12 * scene_luminance - 0.28466892, 1e-9)) + 0.55991073
    )
    return np.where(scene_luminance <= 1 / 12, np.sqrt(3 * scene_luminance), log_segment)


@pytest.mark.parametrize(("transfer", "transfer_tag"), [("hlg", 18), ("pq", 16)])
def test_tone_mapping_preserves_colors_and_highlights(tmp_path, transfer, transfer_tag):
    images = [
        create_test_pattern(0),
        create_test_pattern(1),
        *(np.full((48, 64, 3), level) for level in (255, 320, 450)),
    ]
    path = encode_video(
        tmp_path / "a.mp4",
        [(65535 * convert_to_hdr(image, transfer)).astype(np.uint16) for image in images],
        fps=1,
        pix_fmt="yuv420p10le",
        options={"qp": "0"},
        color_options={"dst_colorspace": "bt2020", "dst_color_range": 1},
        configure_stream=create_codec_configurator(
            colorspace=9, color_primaries=9, color_trc=transfer_tag, color_range=1
        ),
    )
    stored_images = decode_jpegs(read_jpegs(path, FrameSettings()).jpegs)
    for decoded_images in (read_frames(path).pixels, stored_images):
        assert_test_patterns(decoded_images[:2], range(2))
        white_level, highlight_level, peak_level = (image.mean() for image in decoded_images[2:])
        assert 225 < white_level < highlight_level < peak_level


@pytest.mark.parametrize(
    ("file_name", "codec", "pix_fmt"),
    [
        ("a.mov", "prores", "yuv422p10le"),
        ("a.mov", "qtrle", "rgb24"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.avi", "rawvideo", "bgr24"),
        ("a.avi", "msmpeg4", "yuv420p"),
        ("a.3gp", "mpeg4", "yuv420p"),
        ("a.rm", "rv20", "yuv420p"),
        ("a.mpg", "mpeg2video", "yuv420p"),
        ("a.y4m", "rawvideo", "yuv420p"),
        ("a.apng", "apng", "rgb24"),
    ],
)
def test_decoder_reads_legacy_formats(tmp_path, file_name, codec, pix_fmt):
    assert_decodes_patterns(
        encode_video(tmp_path / file_name, create_pattern_frames(), codec=codec, pix_fmt=pix_fmt)
    )


@pytest.mark.parametrize("file_name", ["a.gif", "a.webp"])
def test_decoder_reads_animations_as_videos(tmp_path, file_name):
    first_image, *other_images = (
        Image.fromarray(create_test_pattern(second)) for second in range(3)
    )
    durations = [1000, 2000, 1000]
    first_image.save(
        tmp_path / file_name,
        save_all=True,
        append_images=other_images,
        duration=durations,
        quality=95,
    )
    assert_decodes_patterns(tmp_path / file_name, [0, 1, 1, 2])


@pytest.mark.parametrize(("codec", "pix_fmt"), [("libx264", "yuv444p"), ("libvpx", "yuv420p")])
def test_decoder_preserves_odd_dimensions(tmp_path, codec, pix_fmt):
    path = encode_video(
        tmp_path / "a.mkv", create_pattern_frames(size=(65, 49)), codec=codec, pix_fmt=pix_fmt
    )
    assert_decodes_patterns(path)
    assert read_frames(path).pixels.shape == (4, 49, 65, 3)


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.ts"])
def test_decoder_handles_variable_frame_rate(tmp_path, file_name):
    ticks = [*range(10), 10, 30, 35, 36, 37, 38, 39]
    path = encode_video(
        tmp_path / file_name, [create_test_pattern(tick // 10) for tick in ticks], ticks=ticks
    )
    assert_decodes_patterns(path, [0, 1, 1, 3])


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_decoder_normalizes_nonzero_start_time(tmp_path, file_name):
    path = encode_video(
        tmp_path / file_name, create_pattern_frames(), ticks=range(300_000, 300_040)
    )
    assert_decodes_patterns(path)
    assert read_frames(path, exact=True).seconds.tolist() == [0.5, 1.5, 2.5, 3.5]


@pytest.mark.parametrize("gop_size", [7, 250])
def test_decoder_applies_edit_list(tmp_path, gop_size):
    path = encode_video(
        tmp_path / "a.mp4",
        create_pattern_frames(),
        ticks=range(-20, 20),
        options={"g": str(gop_size)},
    )
    assert_decodes_patterns(path, [2, 3])


@pytest.mark.parametrize(
    ("file_name", "options"), [("a.webm", {"live": "1"}), ("a.mp4", {"movflags": "empty_moov"})]
)
def test_decoder_handles_missing_duration_and_frame_count(tmp_path, file_name, options):
    assert_decodes_patterns(
        encode_video(tmp_path / file_name, create_pattern_frames(), container_options=options)
    )


@pytest.mark.parametrize("container_format", ["avi", "flv", "matroska", "asf"])
def test_decoder_handles_unfinalized_header(container_format):
    output = io.BytesIO()
    with av.open(SimpleNamespace(write=output.write), "w", format=container_format) as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=48, options={"bf": "0"})
        for image in create_pattern_frames():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode(None))
    assert_decodes_patterns(output)


def test_decoder_handles_timestamp_reset_and_size_change(tmp_path):
    small_path = encode_video(tmp_path / "a.ts", create_pattern_frames()[:20])
    large_path = encode_video(tmp_path / "b.ts", create_pattern_frames(size=(128, 96))[20:])
    (tmp_path / "joined.ts").write_bytes(small_path.read_bytes() + large_path.read_bytes())
    assert_decodes_patterns(tmp_path / "joined.ts")


def test_decoder_handles_timestamps_in_decode_order(tmp_path):
    def set_decode_order_timestamps(packets):
        for index, packet in enumerate(packets):
            packet.pts = packet.dts = index * packet.duration
        return packets

    assert_decodes_patterns(
        remux_video(
            encode_video(tmp_path / "a.mp4", create_pattern_frames()),
            tmp_path / "b.mp4",
            set_decode_order_timestamps,
        )
    )


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_decoder_accepts_audio_longer_than_video(tmp_path, file_name):
    assert_decodes_patterns(
        encode_video(tmp_path / file_name, create_pattern_frames(), audio_seconds=9)
    )


@pytest.mark.parametrize(
    "file_name",
    [
        "12:30.mp4",
        "concat:a|b",
        "-i.mp4",
        "%03d.png",
        "a b?#.txt",
        "видео🎞",
        "x.m3u8",
        "\udcff.mp4",
    ],
)
def test_decoder_ignores_file_name(tmp_path, monkeypatch, file_name):
    encode_video(tmp_path / "a.mp4", create_pattern_frames()).rename(tmp_path / file_name)
    monkeypatch.chdir(tmp_path)
    assert_decodes_patterns(file_name)


def test_decoder_accepts_non_utf8_metadata(tmp_path):
    path = encode_video(tmp_path / "a.mp4", create_pattern_frames())
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert_decodes_patterns(path)


def write_file_with_cover_art(path, source_path):
    with av.open(path, "w", format="mp4") as container:
        cover_stream = container.add_stream("mjpeg", width=320, height=320, pix_fmt="yuvj420p")
        cover_stream.disposition = av.stream.Disposition.attached_pic
        with av.open(source_path) as source:
            source_stream = (
                source.streams.audio[0] if path.suffix == ".m4a" else source.streams.video[0]
            )
            stream = container.add_stream_from_template(source_stream)
            container.mux(cover_stream.encode(av.VideoFrame(320, 320, "yuvj420p")))
            for packet in source.demux(source_stream):
                if packet.size:
                    packet.stream = stream
                    container.mux(packet)
    return path


def test_decoder_ignores_cover_art(tmp_path):
    source_path = encode_video(tmp_path / "a.mp4", create_pattern_frames(), audio_seconds=4)
    assert_decodes_patterns(write_file_with_cover_art(tmp_path / "film.mp4", source_path))
    with pytest.raises(DecodeError, match=r"^no video stream: .*cover art"):
        read_frames(write_file_with_cover_art(tmp_path / "song.m4a", source_path))
