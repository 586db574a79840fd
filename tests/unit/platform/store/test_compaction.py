"""`remove` and `compact` delete exactly the removed data, and open snapshots stay consistent."""

import pickle

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.ingestion import (
    embed_frame,
    embed_missing_shards,
    flip_byte,
    locate_clip_frames,
    read_files,
    read_vectors,
)
from support.stores import create_random_clip, make_store, read_store_content
from vidray.errors import StoreError
from vidray.schema import Sample
from vidray.store import Store, compaction
from vidray.store.compaction import compact_store
from vidray.store.removal import remove_from_store
from vidray.store.writer import StoreWriter

CLIPS = {f"clip-{key}": create_random_clip(key, max_bytes=3000) for key in "abcd"}


def create_samples(clip_ids):
    return [
        Sample(clip_id, clip_id, "caption", "train", f"caption of {clip_id}")
        for clip_id in clip_ids
    ]


def find_stored_data_kinds(directory, clip_id):
    """Return which of the name, frame and vector of `clip_id` occur in any file in `directory`."""
    content = b"".join(read_files(directory).values())
    jpeg = max(CLIPS[clip_id].get_view("fps").jpegs, key=len)
    byte_patterns = {"name": clip_id.encode(), "frame": jpeg, "vector": embed_frame(jpeg).tobytes()}
    return {kind for kind, pattern in byte_patterns.items() if pattern in content}


@pytest.fixture
def indexed_store(tmp_path):
    new_store = make_store(tmp_path, CLIPS, create_samples(CLIPS), clips_per_shard=2)
    embed_missing_shards(new_store)
    return new_store


OPERATIONS = st.one_of(
    st.tuples(st.sampled_from(["one", "two"]), st.sets(st.sampled_from(list(CLIPS)), min_size=1)),
    st.tuples(st.just("remove clip"), st.sampled_from(list(CLIPS))),
    st.tuples(st.just("remove source"), st.sampled_from(["one", "two"])),
    st.just(("compact", None)),
)


@settings(max_examples=20)
@given(st.lists(OPERATIONS, min_size=2, max_size=6))
def test_compacted_store_contains_only_live_data(tmp_path_factory, operations):
    directory = tmp_path_factory.mktemp("store")
    clip_ids_by_source = {}
    for operation, operation_argument in [("one", set(CLIPS)), *operations, ("compact", None)]:
        if operation == "compact":
            compact_store(directory)
        elif (
            operation == "remove source"
            and clip_ids_by_source.pop(operation_argument, None) is not None
        ):
            remove_from_store(directory, source=operation_argument)
        elif operation == "remove clip" and any(
            operation_argument in clip_ids for clip_ids in clip_ids_by_source.values()
        ):
            remove_from_store(directory, clip=operation_argument)
            clip_ids_by_source = {
                source_name: clip_ids - {operation_argument}
                for source_name, clip_ids in clip_ids_by_source.items()
            }
        elif operation in ("one", "two"):
            clips = {clip_id: CLIPS[clip_id] for clip_id in sorted(operation_argument)}
            embed_missing_shards(
                make_store(directory, clips, create_samples(clips), source=operation)
            )
            clip_ids_by_source[operation] = operation_argument

    indexed_store, live_ids = Store.open(directory), set().union(*clip_ids_by_source.values())
    expected_samples = sorted(
        clip_id for clip_ids in clip_ids_by_source.values() for clip_id in clip_ids
    )
    assert sorted(indexed_store.samples()["clip"].to_pylist()) == expected_samples
    assert embed_missing_shards(indexed_store) == []
    vectors = read_vectors(indexed_store)
    assert set(vectors) == live_ids
    for clip_id, decoded_clip in CLIPS.items():
        if clip_id in live_ids:
            assert indexed_store.frames(clip_id, "count") == decoded_clip.get_view("count")
            assert vectors[clip_id][1] == [
                embed_frame(jpeg).tolist() for jpeg in decoded_clip.get_view("fps").jpegs
            ]
        assert len(find_stored_data_kinds(directory, clip_id)) == (3 if clip_id in live_ids else 0)


def test_compaction_keeps_fingerprint_and_is_idempotent(indexed_store, tmp_path):
    remove_from_store(tmp_path, clip="clip-a")
    fingerprint = Store.open(tmp_path).fingerprint
    assert compact_store(tmp_path).rewritten_shards == 1
    file_contents = read_files(tmp_path)
    assert compact_store(tmp_path).rewritten_shards == 0
    assert (read_files(tmp_path), Store.open(tmp_path).fingerprint) == (file_contents, fingerprint)


def test_compaction_moves_rows_of_unknown_sidecar(indexed_store, tmp_path):
    shard_file = locate_clip_frames(tmp_path, "clip-a")[0].name
    subtitle_table = pa.table({"clip": ["clip-a", "clip-b", "clip-b"], "text": ["x", "y", "z"]})
    indexed_store.files.write_table(f"sidecars/subtitles/{shard_file}", subtitle_table)
    remove_from_store(tmp_path, clip="clip-a")
    compact_store(tmp_path)
    [path] = (tmp_path / "sidecars/subtitles").iterdir()
    assert path.name == locate_clip_frames(tmp_path, "clip-b")[0].name
    assert pa.ipc.open_file(path).read_all() == subtitle_table.slice(1)


def test_open_snapshot_reads_live_clips_after_compaction(indexed_store, tmp_path):
    loaded_store, unloaded_store = Store.open(tmp_path), Store.open(tmp_path)
    loaded_store.clips()
    remove_from_store(tmp_path, clip="clip-a")
    assert loaded_store.frame_count("clip-a", "fps") == 3
    pickled_store = pickle.dumps(Store.open(tmp_path))
    expected = read_store_content(Store.open(tmp_path))
    compact_store(tmp_path)

    assert read_store_content(pickle.loads(pickled_store)) == expected
    assert loaded_store.frames("clip-b", "fps") == CLIPS["clip-b"].get_view("fps")
    for read_operation in (lambda: loaded_store.frames("clip-a", "fps"), unloaded_store.samples):
        with pytest.raises(StoreError, match=r"`vidray compact` has deleted .* Open the store"):
            read_operation()


@pytest.mark.parametrize("method_name", ["publish_catalog", "delete_retired_files"])
def test_interrupted_compaction_preserves_data_and_resumes(
    indexed_store, tmp_path, monkeypatch, method_name
):
    remove_from_store(tmp_path, clip=["clip-a", "clip-c"])
    expected = read_store_content(Store.open(tmp_path)), read_vectors(Store.open(tmp_path))
    original_method, recorded_calls = getattr(StoreWriter, method_name), []

    def interrupt_second_call(*arguments):
        recorded_calls.append(method_name)
        if len(recorded_calls) == 2:
            raise KeyboardInterrupt
        original_method(*arguments)

    monkeypatch.setattr(compaction, "SHARDS_PER_COMMIT", 1)
    monkeypatch.setattr(StoreWriter, method_name, interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        compact_store(tmp_path)
    assert (
        read_store_content(Store.open(tmp_path)),
        read_vectors(Store.open(tmp_path)),
    ) == expected
    compact_store(tmp_path)
    assert (
        read_store_content(Store.open(tmp_path)),
        read_vectors(Store.open(tmp_path)),
    ) == expected
    assert (
        find_stored_data_kinds(tmp_path, "clip-a")
        == find_stored_data_kinds(tmp_path, "clip-c")
        == set()
    )


def test_compaction_rejects_corrupt_frames(indexed_store, tmp_path):
    flip_byte(*locate_clip_frames(tmp_path, "clip-b"))
    remove_from_store(tmp_path, clip="clip-a")
    with pytest.raises(StoreError, match=r"Cannot copy the clip 'clip-b'.*--repair"):
        compact_store(tmp_path)
    remove_from_store(tmp_path, clip="clip-b")
    compact_store(tmp_path)
    assert find_stored_data_kinds(tmp_path, "clip-a") == set()


@pytest.mark.parametrize(
    ("removal_options", "expected_message"),
    [
        ({}, "--source SOURCE or --clip ID"),
        ({"clip": ["clip-a", "clip-z"]}, "no clip 'clip-z'"),
        ({"source": "other"}, "Name one of: test"),
    ],
)
def test_remove_with_invalid_arguments_leaves_store_unchanged(
    indexed_store, tmp_path, removal_options, expected_message
):
    file_contents = read_files(tmp_path)
    with pytest.raises(StoreError, match=expected_message):
        remove_from_store(tmp_path, **removal_options)
    assert read_files(tmp_path) == file_contents


def test_compaction_does_not_create_missing_store(tmp_path):
    with pytest.raises(StoreError, match="no store"):
        compact_store(tmp_path / "mistyped")
    assert list(tmp_path.iterdir()) == []
