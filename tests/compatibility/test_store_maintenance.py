"""`verify`, `remove` and `compact` on a store of format 1."""

import json
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest

from compatibility import observations
from support.ingestion import (
    corrupt_first_frame,
    flip_byte,
    read_files,
    read_vectors,
    use_in_process_decoder,
    write_manifest,
    write_videos,
)
from vidray.errors import DatasetError, StoreError
from vidray.schema import EncoderId
from vidray.store import Store
from vidray.store.compaction import compact_store
from vidray.store.removal import remove_from_store
from vidray.store.vectors import StoredVectors
from vidray_pipelines.ingest import ingest, verify_store


@pytest.fixture
def store_path(root):
    return root / "store"


@pytest.fixture
def encoder_id(store_path):
    [directory] = (store_path / "vectors").iterdir()
    return EncoderId("clip", directory.name)


def test_verify_accepts_intact_store_and_changes_nothing(store_path, expected):
    original_files = read_files(store_path)
    report = verify_store(store_path, repair=True)
    assert (report.clips, report.corrupt, report.repaired) == (
        len(expected["store"]["clips"]),
        [],
        [],
    )
    assert read_files(store_path) == original_files


def test_verify_finds_corrupt_frame_and_ingest_repairs_it(root, store_path, expected, monkeypatch):
    decoded_names = use_in_process_decoder(monkeypatch)
    corrupt_first_frame(store_path, "clip.mp4")
    assert [corruption.clip for corruption in verify_store(store_path).corrupt] == ["clip.mp4"]
    # The source's recorded location is outside `root`, so treat it as unavailable.
    monkeypatch.setattr(
        "vidray_pipelines.ingest.repair.open_source", Mock(side_effect=DatasetError)
    )
    verify_store(store_path, repair=True)
    with pytest.raises(StoreError, match=r"clip 'clip\.mp4'"):
        Store.open(store_path).frames("clip.mp4", "fps")
    assert ingest(root / "unlabelled", store_path).repaired == 1
    assert decoded_names == ["clip.mp4"]
    assert verify_store(store_path).corrupt == []


def test_verify_finds_changed_label(store_path):
    samples_file = json.loads((store_path / "store.json").read_text())["sources"][0]["samples_file"]
    flip_byte(
        store_path / samples_file, (store_path / samples_file).read_bytes().index(b"screen"), 1
    )
    assert [corruption.file for corruption in verify_store(store_path).corrupt] == [samples_file]


def test_stored_vectors_reject_non_unit_norm_and_report_missing_shard(store_path, encoder_id):
    store = Store.open(store_path)
    clip_row = store.clips().to_pylist()[0]
    path = store_path / "vectors" / encoder_id.fingerprint / f"{clip_row['shard']}.arrow"
    content = path.read_bytes()
    vector_bytes = np.array(
        read_vectors(store, encoder_id)[clip_row["id"]][1], np.float16
    ).tobytes()
    path.write_bytes(content.replace(vector_bytes, np.float16(9453).tobytes() + vector_bytes[2:]))
    assert "checksum" not in pa.ipc.open_file(path).schema.names
    with pytest.raises(StoreError, match=r"unit norm.*vidray index"):
        read_vectors(store, encoder_id)
    assert StoredVectors(store, encoder_id).find_missing_shards() == [clip_row["shard"]]


def test_compaction_adds_checksums_and_keeps_content(store_path, encoder_id, expected):
    original_store = Store.open(store_path)
    vectors = read_vectors(original_store, encoder_id)
    assert compact_store(store_path).rewritten_shards == len(original_store.shards())
    compacted_store = Store.open(store_path)
    assert observations.describe_store(store_path) == expected["store"]
    assert (compacted_store.fingerprint, read_vectors(compacted_store, encoder_id)) == (
        original_store.fingerprint,
        vectors,
    )
    assert compacted_store.clips()["checksum"] == original_store.clips()["checksum"]
    corrupt_first_frame(store_path, "image.png")
    with pytest.raises(StoreError, match="checksum mismatch"):
        Store.open(store_path).frames("image.png", "fps")


def test_remove_deletes_labels_of_rejected_clip(store_path):
    remove_from_store(store_path, clip="videos/missing.mp4")
    compact_store(store_path)
    assert not any(b"a missing clip" in content for content in read_files(store_path).values())


@pytest.mark.parametrize("is_truncated", [False, True])
def test_store_rejects_writes_until_corrupt_labels_are_replaced(
    store_path, expected, tmp_path, monkeypatch, is_truncated
):
    use_in_process_decoder(monkeypatch)
    source_entry = json.loads((store_path / "store.json").read_text())["sources"][0]
    path = store_path / source_entry["samples_file"]
    if is_truncated:
        path.write_bytes(path.read_bytes()[:300])
    else:
        flip_byte(path, path.read_bytes().index(b"screen"), 1)
    video_directory = write_videos(tmp_path / "new")
    manifest_bytes = (store_path / "store.json").read_bytes()
    for modify_store in (
        lambda: ingest(video_directory, store_path),
        lambda: compact_store(store_path),
        lambda: remove_from_store(store_path, clip="videos/missing.mp4"),
    ):
        with pytest.raises(StoreError, match=rf"{path.name} .* is corrupt .* --replace \S+"):
            modify_store()
    assert (store_path / "store.json").read_bytes() == manifest_bytes

    clip_id = next(name for name in expected["store"]["clips"] if name.startswith("videos/"))
    labels_path = write_manifest(tmp_path / "labels.csv", "video,caption", f"{clip_id},restored")
    ingest(labels_path, store_path, replace=source_entry["name"])
    assert verify_store(store_path).corrupt == []
    assert Store.open(store_path).clips()["id"].to_pylist() == sorted(expected["store"]["clips"])
    assert "restored" in Store.open(store_path).samples()["text"].to_pylist()


def test_remove_accepts_source_with_truncated_tables(store_path):
    source_entry = json.loads((store_path / "store.json").read_text())["sources"][0]
    for file_name in (source_entry["samples_file"], source_entry["members_file"]):
        (store_path / file_name).write_bytes(b"")
    assert remove_from_store(store_path, source=source_entry["name"]).sources == [
        source_entry["name"]
    ]
    assert verify_store(store_path).corrupt == []
