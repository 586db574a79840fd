"""Detecting corruption in an upload's source file and its record."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_hexdigest

from support.serving_files import flip_bit
from vidray_serving.errors import CorruptUploadError
from vidray_serving.library import Library


def test_read_range_verifies_only_its_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("vidray_serving.library.source_file.BLOCK_BYTES", 16)
    content = bytes(range(100))
    source_file = Library.open(tmp_path).add_upload(io.BytesIO(content), "a.mp4").source_file
    assert source_file.read_record().block_checksums[-1] == xxh3_64_hexdigest(content[96:])

    @given(st.integers(0, 99), st.integers(1, 100))
    def check_range(start_offset, byte_count):
        end_offset = min(100, start_offset + byte_count)
        assert source_file.read_range(start_offset, end_offset) == content[start_offset:end_offset]

    check_range()
    flip_bit(source_file.path, 40)
    assert source_file.read_range(0, 32) == content[:32]
    with pytest.raises(CorruptUploadError):
        source_file.read_range(30, 33)


def test_source_record_detects_every_changed_byte(tmp_path):
    upload = Library.open(tmp_path).add_upload(io.BytesIO(b"content"), "a.mp4")
    path = upload.directory / "video.json"
    for offset in range(path.stat().st_size):
        flip_bit(path, offset)
        assert "video.json is corrupt" in upload.find_corruption()
        flip_bit(path, offset)
    assert upload.find_corruption() is None
