"""Files with several images: videos decode to all their frames, and photographs to one frame."""

import io
import random

import pytest
from PIL import Image, TiffImagePlugin

from support.videos import (
    assert_test_patterns,
    create_pattern_frames,
    create_test_pattern,
    decode_jpegs,
    encode_video,
)
from vidray import read_frames
from vidray.errors import DecodeError
from vidray.frames import motion_jpeg
from vidray.frames.decode import read_jpegs
from vidray.schema import FrameSettings

PART_HEADER = b"--frame\r\nContent-Type: image/jpeg\r\n"
HTTP_HEADER = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n"


def encode_images(pixel_arrays, image_format, **options):
    first_image, *other_images = map(Image.fromarray, pixel_arrays)
    if other_images:
        options |= {"save_all": True, "append_images": other_images}
    first_image.save(output := io.BytesIO(), image_format, **options)
    return output.getvalue()


def encode_jpeg(pattern_index, size=(64, 48), **options):
    return encode_images([create_test_pattern(pattern_index, size)], "JPEG", quality=95, **options)


def create_exif(thumbnail=b""):
    exif = Image.Exif()
    exif[0x010F] = "camera"
    return exif.tobytes() + thumbnail


def build_multipart_body(jpegs, has_length=True):
    return b"".join(
        PART_HEADER + b"Content-Length: %d\r\n" % len(jpeg) * has_length + b"\r\n" + jpeg + b"\r\n"
        for jpeg in jpegs
    )


def assert_decodes_as_video(content, duration=4):
    assert_test_patterns(read_frames(io.BytesIO(content)).pixels, range(4))
    clip = read_jpegs(io.BytesIO(content), FrameSettings())
    assert (clip.is_image, clip.duration) == (False, pytest.approx(duration, abs=0.002))
    assert_test_patterns(decode_jpegs(clip.get_view("fps").jpegs), range(4))
    assert clip.get_view("fps").seconds == pytest.approx([0, 1, 2, 3])


def assert_decodes_first_image(content):
    clip = read_jpegs(io.BytesIO(content), FrameSettings())
    assert (clip.is_image, clip.duration) == (True, 0)
    assert_test_patterns(decode_jpegs(clip.jpegs), [0])


STREAM_LAYOUTS = {
    "bare": b"".join,
    "padded": (b"\0" * 700).join,
    "multipart": build_multipart_body,
    "multipart_without_length": lambda jpegs: build_multipart_body(jpegs, has_length=False),
    "multipart_with_closing_boundary": lambda jpegs: (
        b"\r\n" + build_multipart_body(jpegs) + b"--frame--\r\n"
    ),
    "multipart_without_first_header": lambda jpegs: (
        jpegs[0] + b"\r\n" + build_multipart_body(jpegs[1:])
    ),
    "http_response": lambda jpegs: HTTP_HEADER + build_multipart_body(jpegs),
}


@pytest.mark.parametrize("layout", STREAM_LAYOUTS)
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"exif": create_exif(encode_jpeg(6, (16, 12)))}]
)
def test_decoder_reads_motion_jpeg_as_video(layout, options):
    jpegs = [encode_jpeg(second, **options) for second in range(4)]
    assert_decodes_as_video(STREAM_LAYOUTS[layout]([jpeg for jpeg in jpegs for _ in range(25)]))


@pytest.mark.parametrize("format", ["mjpeg", "mpjpeg"])
def test_decoder_reads_ffmpeg_motion_jpeg_as_video(tmp_path, format):
    options = {"codec": "mjpeg", "pix_fmt": "yuvj420p", "format": format, "fps": 25}
    assert_decodes_as_video(
        encode_video(tmp_path / "stream", create_pattern_frames(fps=25), **options).read_bytes()
    )


def test_motion_jpeg_scan_finds_marker_across_block_boundaries(monkeypatch):
    for block_bytes in range(1, 9):
        monkeypatch.setattr(motion_jpeg, "SCAN_BLOCK_BYTES", block_bytes)
        assert_test_patterns(
            read_frames(io.BytesIO(encode_jpeg(0) + encode_jpeg(1)), count=2).pixels, [0, 1]
        )


PHOTOGRAPHS = {
    "mpo": lambda: encode_images(
        [create_test_pattern(0), create_test_pattern(1), create_test_pattern(2)], "MPO", quality=95
    ),
    "exif_thumbnail": lambda: encode_jpeg(0, exif=create_exif(encode_jpeg(1))),
    "appended_thumbnail": lambda: encode_jpeg(0) + encode_jpeg(1, (32, 24)),
    "appended_original": lambda: encode_jpeg(0, exif=create_exif()) + encode_jpeg(1),
    "declared_gain_map": lambda: encode_jpeg(0, xmp=b'<x hdrgm:Version="1.0"/>') + encode_jpeg(1),
    "grey_gain_map": lambda: (
        encode_jpeg(0) + encode_images([create_test_pattern(1)[..., 0]], "JPEG")
    ),
    "samsung_trailer": lambda: encode_jpeg(0) + encode_jpeg(1) + b"SEFT",
}


@pytest.mark.parametrize("case_name", PHOTOGRAPHS)
def test_decoder_ignores_image_appended_to_photograph(case_name):
    assert_decodes_first_image(PHOTOGRAPHS[case_name]())


@pytest.mark.parametrize(("codec", "pix_fmt"), [("libx264", "yuv420p"), ("mjpeg", "yuvj420p")])
def test_decoder_reads_motion_photo_as_single_frame(tmp_path, codec, pix_fmt):
    video_path = encode_video(
        tmp_path / "a.mp4", create_pattern_frames(1), codec=codec, pix_fmt=pix_fmt
    )
    assert_decodes_first_image(encode_jpeg(0) + video_path.read_bytes())


def test_decoder_ignores_random_jpeg_trailer():
    rng, next_jpeg = random.Random(0), encode_jpeg(1, (32, 24))
    for _ in range(100):
        trailer = next_jpeg[: rng.randrange(200)] + rng.randbytes(rng.randrange(99))
        assert_decodes_first_image(encode_jpeg(0) + trailer)


@pytest.mark.parametrize("brand", [b"avis", b"msf1"])
def test_decoder_reads_animated_avif_as_video(brand):
    content = encode_images(
        create_pattern_frames(fps=2), "AVIF", duration=500, quality=95, speed=10
    )
    assert_decodes_as_video(content[:8] + brand + content[12:])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("format", ["AVIF", "TIFF", "JPEG"])
def test_decoder_raises_only_decode_error_on_corrupt_image_sequence(format):
    images = [create_test_pattern(0, (8, 6)), create_test_pattern(1, (8, 6))]
    content = encode_jpeg(0) * 2 if format == "JPEG" else encode_images(images, format)
    rng, rejected_count = random.Random(0), 0
    for _ in range(200):
        corrupt_content = bytearray(content)
        for offset in rng.sample(range(12, len(content)), 3):
            corrupt_content[offset] = rng.randrange(256)
        try:
            assert len(read_frames(io.BytesIO(corrupt_content), count=2, short_side=8).pixels) == 2
        except DecodeError:
            rejected_count += 1
    assert rejected_count > 0


def test_decoder_rejects_multi_page_tiff():
    with pytest.raises(DecodeError, match="unsupported format: the TIFF has several pages"):
        read_frames(
            io.BytesIO(encode_images([create_test_pattern(0), create_test_pattern(1)], "TIFF"))
        )


@pytest.mark.parametrize("is_mask", [False, True])
def test_decoder_ignores_tiff_thumbnail_and_mask(is_mask):
    with TiffImagePlugin.AppendingTiffWriter(output := io.BytesIO()) as writer:
        Image.fromarray(create_test_pattern(0)).save(writer, "TIFF")
        writer.newFrame()
        if is_mask:
            Image.new("1", (64, 48)).save(writer, "TIFF", tiffinfo={254: 4, 262: 4})
        else:
            Image.fromarray(create_test_pattern(1, (16, 12))).save(
                writer, "TIFF", tiffinfo={254: 1}
            )
        writer.newFrame()
    assert_decodes_first_image(output.getvalue())
