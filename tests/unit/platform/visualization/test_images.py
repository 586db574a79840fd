import io

import pytest
from PIL import Image

from vidray.errors import VidrayError
from vidray.schema import Answer, Evidence, Prompt
from vidray.visualization.contact_sheet import draw_contact_sheet
from vidray.visualization.evidence_image import format_timestamp, save_evidence_image
from vidray.visualization.grid import load_font


def encode_solid_color_jpeg(channel_index):
    color = tuple(220 * (index == channel_index) for index in range(3))
    Image.new("RGB", (64, 48), color).save(output := io.BytesIO(), "JPEG")
    return output.getvalue()


def get_dominant_channels(image, points):
    return [pixel.index(max(pixel)) for pixel in map(image.getpixel, points)]


def test_evidence_image_sorts_frames_by_time_and_wraps_rows(tmp_path):
    timestamps = [5, 3, 1, 0, 4, 2]
    answer = Answer("red", [Evidence(seconds, score=0.5) for seconds in timestamps])
    jpegs = [encode_solid_color_jpeg(seconds % 3) for seconds in timestamps]
    save_evidence_image(Prompt("Which color?"), answer, jpegs, tmp_path / "new/evidence.png")
    points = [(138 + 266 * column, 170) for column in range(5)] + [(138, 400)]
    image = Image.open(tmp_path / "new/evidence.png")
    assert get_dominant_channels(image, points) == [0, 1, 2, 0, 1, 2]


def test_contact_sheet_draws_one_labeled_row_per_clip(tmp_path):
    rows = [
        ("a", "a caption " * 100, [encode_solid_color_jpeg(1), encode_solid_color_jpeg(2)]),
        ("b", "", [encode_solid_color_jpeg(1)]),
    ]
    draw_contact_sheet(rows, tmp_path / "sheet.png")
    image = Image.open(tmp_path / "sheet.png")
    row_height = (image.height - 8) // 2
    points = [(136, 130), (400, 130), (136, row_height + 130)]
    assert get_dominant_channels(image, points) == [1, 2, 1]
    label_boxes = [(0, top + 30, 200, top + 46) for top in (0, row_height)]
    right_margin_box = (image.width - 6, 0, image.width, image.height)
    crops = [image.crop(box).convert("L") for box in (*label_boxes, right_margin_box)]
    assert [crop.getextrema()[0] < 100 for crop in crops] == [True, False, False]


@pytest.mark.parametrize("file_name", ["sheet.unknown", "file/sheet.png"])
def test_contact_sheet_reports_unwritable_path(tmp_path, file_name):
    (tmp_path / "file").touch()
    with pytest.raises(VidrayError, match=f"Cannot write the image .*{file_name}"):
        draw_contact_sheet([("a", "", [])], tmp_path / file_name)


def test_font_has_distinct_glyphs_for_non_ascii_letters():
    assert len({bytes(load_font(14).getmask(letter)) for letter in "éñжλ"}) == 4


def test_format_timestamp_carries_rounded_seconds_into_minutes():
    assert [format_timestamp(seconds) for seconds in (65.3, 59.96)] == ["1:05.3", "1:00.0"]
