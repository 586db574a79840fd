"""A corrupted byte in a store of format 2 never produces wrong data."""

import json
import random
import shutil

import numpy as np
import pytest

from support.ingestion import embed_missing_shards, flip_byte, locate_clip_frames, read_vectors
from support.stores import create_random_clip, make_store, read_store_content
from vidray.errors import StoreError
from vidray.schema import Sample
from vidray.storage.checksums import compute_json_checksum
from vidray.store import Store
from vidray.store.vectors import find_corrupt_vector_files

CLIPS = {clip_id: create_random_clip(clip_id, 4, max_bytes=60) for clip_id in "ab"}
SAMPLES = [Sample("1", "a", "qa", "train", "what?", ["red"])]
FLIPS_PER_FILE = 250


@pytest.fixture
def indexed_store(tmp_path):
    new_store = make_store(tmp_path, CLIPS, SAMPLES)
    embed_missing_shards(new_store)
    return new_store


def read_store_state(location):
    snapshot = Store.open(location)
    return (
        read_store_content(snapshot),
        snapshot.settings,
        snapshot.durations(),
        read_vectors(snapshot),
    )


@pytest.mark.parametrize(
    "glob_pattern", ["store.json", "catalog/*.arrow", "shards/*.arrow", "vectors/*/*.arrow"]
)
def test_store_detects_or_tolerates_corrupted_byte(indexed_store, tmp_path, glob_pattern):
    expected, rng, error_count = read_store_state(tmp_path), random.Random(0), 0
    for path in tmp_path.glob(glob_pattern):
        for byte_offset in rng.sample(range(path.stat().st_size), FLIPS_PER_FILE):
            xor_mask = rng.choice([1, 16, 128, 255])
            flip_byte(path, byte_offset, xor_mask)
            try:
                assert read_store_state(tmp_path) == expected
            except StoreError as error:
                assert path.name in str(error) or "format version" in str(error)
                error_count += 1
            flip_byte(path, byte_offset, xor_mask)
    assert error_count > FLIPS_PER_FILE // 4


def test_corrupt_frame_error_names_clip_and_other_frames_stay_readable(indexed_store, tmp_path):
    flip_byte(*locate_clip_frames(tmp_path, "a"))
    corrupt_store = Store.open(tmp_path)
    with pytest.raises(StoreError, match=r"clip 'a'.*frame at 0 s.*vidray verify"):
        corrupt_store.frames("a", "fps")
    assert corrupt_store.frames("a", "fps", [1]) == CLIPS["a"].get_view("fps").select_frames([1])
    assert corrupt_store.frames("b", "fps") == CLIPS["b"].get_view("fps")


def test_store_rejects_shard_overwritten_by_another_shard(tmp_path):
    make_store(tmp_path, CLIPS, clips_per_shard=1)
    shutil.copy(locate_clip_frames(tmp_path, "a")[0], locate_clip_frames(tmp_path, "b")[0])
    with pytest.raises(StoreError, match=r"clip 'b'.*checksum mismatch"):
        Store.open(tmp_path).frames("b", "fps")


def test_indexing_recomputes_only_corrupt_vector_file(tmp_path):
    indexed_store = make_store(tmp_path, CLIPS, clips_per_shard=1)
    embed_missing_shards(indexed_store)
    expected = read_vectors(indexed_store)
    path = tmp_path / "vectors/1" / locate_clip_frames(tmp_path, "b")[0].name
    vector_bytes = np.array(expected["b"][1], np.float16).tobytes()
    flip_byte(path, path.read_bytes().index(vector_bytes), 1)
    with pytest.raises(StoreError, match=r"vectors of 'b'.*vidray index"):
        read_vectors(indexed_store)
    assert [corruption.file for corruption in find_corrupt_vector_files(indexed_store)] == [
        f"vectors/1/{path.name}"
    ]
    assert embed_missing_shards(indexed_store) == ["b"]
    assert read_vectors(indexed_store) == expected


def test_store_with_unknown_extension_is_readable_but_not_writable(indexed_store, tmp_path):
    manifest_values = json.loads((tmp_path / "store.json").read_text())
    del manifest_values["checksum"]
    manifest_values |= {"writer_features": ["audio"], "audio_settings": {"sample_rate": 16_000}}
    manifest_values["sources"][0]["metadata_file"] = "catalog/metadata.arrow"
    manifest_values["checksum"] = compute_json_checksum(manifest_values)
    (tmp_path / "store.json").write_text(json.dumps(manifest_values))
    assert read_store_content(Store.open(tmp_path)) == read_store_content(indexed_store)
    with pytest.raises(StoreError, match=r"audio.*Upgrade vidray"):
        make_store(tmp_path, CLIPS)
