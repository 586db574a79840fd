import gzip
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.sources import build_tar_shard, read_source, select_fields
from vidray.datasets import open_source
from vidray.errors import DatasetError

SHARD_MEMBERS = {
    "000000.jpg": b"first" * 200,
    "000000.json": json.dumps({"caption": "a cat", "key": "000000", "status": "success"}).encode(),
    "000000.txt": b"a cat",
    "000001_00000.mp4": b"second" * 300,
    "000001_00000.m4a": b"sound",
    "000001_00000.json": json.dumps({"caption": ["a dog", "a pup"], "split": "Val"}).encode(),
    "000002.webm": b"third",
}


def test_directory_yields_only_media_files(tmp_path):
    expected_names = ["a/x.mp4", "b/x.mp4", "bare", "photo.JPG", "trip 1.5.24", "we ird#%20?é.MOV"]
    for name in [*expected_names, "a.txt", "b.txt", "x.m4a", "x.LRV", "._x.mp4", ".cache/y.mp4"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\0\0 ftyp")
    (tmp_path / "README").write_text("Holiday videos")
    (tmp_path / "Thumbs.db").write_bytes(bytes(64))
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    rows = read_source(tmp_path)
    assert select_fields(rows, "clip", "uri", "kind") == [
        (name, str(tmp_path / name), None) for name in expected_names
    ]
    assert select_fields(read_source(tmp_path / "a/x.mp4"), "clip") == ["x.mp4"]
    source = open_source(str(tmp_path))
    list(source.batches())
    assert source.ignored_files == {"": 2, ".txt": 2, ".m4a": 1, ".lrv": 1, ".db": 1}


def test_directory_yields_unreadable_files_for_rejection(tmp_path):
    (tmp_path / "broken.mp4").symlink_to("gone.mp4")
    (tmp_path / os.fsdecode(b"caf\xe9.tar")).write_bytes(build_tar_shard(SHARD_MEMBERS))
    broken_link_row, non_utf8_row = read_source(tmp_path)
    assert broken_link_row["clip"] == "broken.mp4"
    assert "Rename" in non_utf8_row["problem"]


def test_open_source_rejects_empty_or_missing_directory(tmp_path):
    with pytest.raises(DatasetError, match="Found no videos"):
        read_source(tmp_path)
    with pytest.raises(DatasetError, match="does not exist"):
        read_source(tmp_path / "absent")


def test_shard_yields_member_ranges_and_captions(tmp_path):
    shard_content = build_tar_shard(SHARD_MEMBERS)
    for file_name in ("00000.tar", "00001.tar"):
        (tmp_path / file_name).write_bytes(shard_content)
    (tmp_path / "00000_stats.json").write_text("{}")
    rows = read_source(tmp_path)
    assert len(rows) == 8
    assert rows[:4] == read_source(tmp_path / "00000.tar")
    assert select_fields(rows[:4], "clip", "text", "split") == [
        ("00000.tar/000000.jpg", "a cat", "train"),
        ("00000.tar/000001_00000.mp4", "a dog", "val"),
        ("00000.tar/000001_00000.mp4", "a pup", "val"),
        ("00000.tar/000002.webm", None, None),
    ]
    for clip_id, offset, size in select_fields(rows, "clip", "offset", "size"):
        assert shard_content[offset : offset + size] == SHARD_MEMBERS[clip_id.partition("/")[2]]


@settings(max_examples=60)
@given(
    st.one_of(st.integers(0, 9000), st.integers(0, 17).map(lambda block_count: 512 * block_count))
)
def test_shard_reports_truncation_at_any_length(tmp_path_factory, byte_count):
    path = tmp_path_factory.getbasetemp() / "cut.tar"
    path.write_bytes(build_tar_shard(SHARD_MEMBERS)[:byte_count])
    *rows, last_row = read_source(path)
    assert "cut short" in last_row["problem"]
    assert all(row["offset"] + row["size"] <= byte_count for row in rows)


def test_shard_reader_converts_errors_to_rejected_entries(tmp_path):
    members = {"a.txt": b"no picture", "b.jpg": b"x", "b.json": b"{", "c.jpg": b"x"}
    (tmp_path / "0.tar").write_bytes(build_tar_shard(members))
    (tmp_path / "1.tar.gz").write_bytes(gzip.compress(build_tar_shard(SHARD_MEMBERS)))
    (tmp_path / "2.tar").write_bytes(build_tar_shard({"notes.txt": b"x", "main.py": b"x"}))
    (
        no_media_reason,
        invalid_label_reason,
        valid_clip_reason,
        compression_reason,
        empty_archive_reason,
    ) = select_fields(read_source(tmp_path), "problem")
    assert empty_archive_reason == "the archive holds no videos or images"
    assert "no video or image" in no_media_reason
    assert "unreadable" in invalid_label_reason
    assert valid_clip_reason is None
    assert "gunzip" in compression_reason


@pytest.mark.parametrize(
    ("member_names", "is_rejected"),
    [
        ("trip.1.mp4 trip.1.txt trip.2.mp4 trip.2.txt", True),
        ("trip.1.mp4 trip.1.txt trip.2.webm", True),
        ("trip.1.mp4 trip.2.mp4", False),
        ("trip.1.mp4 trip.1.txt", False),
        ("trip.mp4 trip.cover.jpg trip.txt", False),
    ],
)
def test_shard_rejects_ambiguous_captions(tmp_path, member_names, is_rejected):
    (tmp_path / "0.tar").write_bytes(build_tar_shard(dict.fromkeys(member_names.split(), b"x")))
    for text, reject_reason in select_fields(read_source(tmp_path), "text", "problem"):
        assert (
            (text is None and "first dot" in reject_reason)
            if is_rejected
            else reject_reason is None
        )
