import io
import pickle
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

from support.videos import (
    assert_test_patterns,
    create_pattern_frames,
    create_test_pattern,
    create_texture_frames,
    decode_all_frames,
    decode_jpegs,
    encode_video,
)
from vidray import VidrayError, read_frames
from vidray.frames.decode import read_jpegs
from vidray.schema import FrameSettings


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return encode_video(
        tmp_path_factory.mktemp("videos") / "a.mp4", create_pattern_frames(), options={"g": "15"}
    )


def test_read_frames_defaults_to_one_fps(video_path):
    frames = read_frames(video_path)
    assert frames.pixels.dtype == np.uint8
    assert frames.pixels.flags.c_contiguous
    assert frames.seconds.astype(int).tolist() == [0, 1, 2, 3]
    assert_test_patterns(frames.pixels, range(4))


def test_read_frames_repeats_frames_when_count_exceeds_length(video_path):
    frames = read_frames(video_path, count=80)
    np.testing.assert_array_equal(
        frames.pixels, np.repeat(decode_all_frames(video_path), 2, axis=0)
    )


@pytest.mark.parametrize(
    ("short_side", "expected_shape"), [(24, (24, 32)), (25, (25, 34)), (99, (48, 64))]
)
def test_short_side_downscales_and_never_upscales(video_path, short_side, expected_shape):
    assert read_frames(video_path, short_side=short_side).pixels.shape == (4, *expected_shape, 3)
    clip = read_jpegs(video_path, FrameSettings(short_side=short_side))
    assert decode_jpegs(clip.jpegs)[0].shape[:2] == (clip.height, clip.width) == expected_shape


def test_trim_preserves_file_timestamps(video_path):
    assert read_frames(video_path, start=1, end=3, exact=True).seconds.tolist() == [1.5, 2.5]
    clip = read_jpegs(video_path, FrameSettings(), start=2, end=99)
    assert clip.duration == 2
    assert_test_patterns(decode_jpegs(clip.get_view("fps").jpegs), [2, 3])


def test_read_frames_rewinds_file_object_and_does_not_close_it(video_path):
    with video_path.open("rb") as file:
        file.seek(100)
        np.testing.assert_array_equal(read_frames(file).pixels, read_frames(video_path).pixels)
        assert not file.closed


@pytest.mark.parametrize("options", [{"short_side": 0}, {"threads": 0}, {"fps": 1, "count": 3}])
def test_read_frames_rejects_invalid_options(video_path, options):
    with pytest.raises(VidrayError, match=next(iter(options))):
        read_frames(video_path, **options)


@pytest.mark.parametrize("options", [{"views": ()}, {"views": ["all"]}, {"decoder": "vlc"}])
def test_read_jpegs_rejects_invalid_options(video_path, options):
    with pytest.raises(VidrayError, match=next(iter(options))):
        read_jpegs(video_path, FrameSettings(), **options)


@pytest.mark.parametrize("source", [None, b"bytes", io.StringIO("text")])
def test_read_frames_rejects_invalid_source_type(source):
    with pytest.raises(VidrayError, match="path or a seekable binary file"):
        read_frames(source)


def test_read_jpegs_views_are_deduplicated_and_independent(tmp_path):
    path = encode_video(tmp_path / "a.mp4", create_texture_frames(95), options={"g": "23"})
    settings, progress_calls = FrameSettings(), []
    clip = read_jpegs(path, settings, on_progress=lambda *counts: progress_calls.append(counts))
    assert clip.seconds == sorted(set(clip.seconds))
    assert progress_calls == [(index + 1, len(clip.jpegs)) for index in range(len(clip.jpegs))]
    assert pickle.loads(pickle.dumps(clip)) == clip
    for view, sampling_options in [("count", {"count": 32}), ("fps", {"fps": 1})]:
        assert read_jpegs(path, settings, views=[view]).get_view(view) == clip.get_view(view)
        frames = read_frames(path, **sampling_options)
        assert clip.get_view(view).seconds == frames.seconds.tolist()
        assert (
            np.abs(np.array(decode_jpegs(clip.get_view(view).jpegs), int) - frames.pixels).mean()
            < 6
        )


def test_read_jpegs_quality_matches_libjpeg(video_path):
    reference_jpeg = io.BytesIO()
    Image.fromarray(create_test_pattern(0)).save(reference_jpeg, "JPEG", quality=63)
    jpeg = read_jpegs(video_path, FrameSettings(quality=63)).jpegs[0]
    assert Image.open(io.BytesIO(jpeg)).quantization == Image.open(reference_jpeg).quantization


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tiff", "avif"])
def test_image_decodes_as_single_frame_clip(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(create_test_pattern(1)).save(path)
    assert_test_patterns(read_frames(path).pixels, [1])
    clip = read_jpegs(path, FrameSettings(count=3))
    assert (clip.is_image, clip.duration, clip.seconds) == (True, 0, [0])
    assert clip.views == {"count": [0, 0, 0], "fps": [0]}
    assert_test_patterns(decode_jpegs(clip.jpegs), [1])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_read_frames_applies_exif_orientation(tmp_path, suffix, orientation, quarter_turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(create_test_pattern(1), quarter_turns)).save(
        tmp_path / f"a.{suffix}", exif=exif
    )
    assert_test_patterns(read_frames(tmp_path / f"a.{suffix}").pixels, [1])


@pytest.mark.parametrize(
    ("mode", "color", "suffix", "expected_rgb"),
    [
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("L", 90, "jpg", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "png", (127, 127, 255)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("I;16", 90 * 257, "tiff", (90, 90, 90)),
    ],
)
def test_read_frames_converts_image_modes_to_rgb(tmp_path, mode, color, suffix, expected_rgb):
    Image.new(mode, (9, 7), color).save(tmp_path / f"a.{suffix}")
    pixels = read_frames(tmp_path / f"a.{suffix}").pixels
    np.testing.assert_allclose(pixels, np.full((1, 7, 9, 3), expected_rgb), atol=2)


@pytest.mark.parametrize(("file_name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_decord_decoder_matches_pyav(tmp_path, file_name, codec):
    pytest.importorskip("decord")
    path = encode_video(
        tmp_path / file_name, create_pattern_frames(), codec=codec, options={"g": "12", "bf": "2"}
    )
    expected_clip = read_jpegs(path, FrameSettings())
    for source in (path, io.BytesIO(path.read_bytes())):
        clip = read_jpegs(source, FrameSettings(), decoder="decord")
        assert (clip.seconds, clip.views) == (expected_clip.seconds, expected_clip.views)
        assert_test_patterns(decode_jpegs(clip.jpegs), [int(second) for second in clip.seconds])


def test_decord_decoder_reports_missing_package(video_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    with pytest.raises(VidrayError, match="pip install"):
        read_jpegs(video_path, FrameSettings(), decoder="decord")
