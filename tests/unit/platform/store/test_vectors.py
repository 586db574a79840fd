"""A store's vectors stay complete and correct as later ingests change its clips."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.stores import make_store
from support.videos import write_video
from vidray.errors import StoreError
from vidray.frames.decode import DecodedClip
from vidray.schema import EncoderId
from vidray.store.vectors import ClipVectors, StoredVectors

ENCODER = EncoderId("mine", "1")


def create_clip(frame_byte):
    return DecodedClip([bytes([frame_byte])], [0.0], {"count": [0], "fps": [0]}, 1.0, 2, 2, False)


def index_store(store):
    """Embed the missing shards of `store`, with each frame's single byte as its vector."""
    stored_vectors = StoredVectors(store, ENCODER)
    stored_vectors.write_description()
    for shard in stored_vectors.find_missing_shards():
        stored_vectors.write_shard(
            shard,
            [
                ClipVectors(clip_id, np.array(frames.seconds), np.array([list(frames.jpegs[0])]))
                for clip_id, frames in store.read_shard(shard, "fps")
            ],
        )
    return stored_vectors


INGESTS = st.tuples(
    st.sampled_from(["one", "two", "three"]),
    st.dictionaries(st.sampled_from("abc"), st.integers(0, 2), min_size=1),
)


@settings(max_examples=30)
@given(st.lists(INGESTS, min_size=2, max_size=6))
# Examples: a clip is removed and re-added; the first of two clips with equal ids is removed.
@example([("one", {"a": 0, "b": 0}), ("one", {"b": 0}), ("one", {"a": 0, "b": 0})])
@example([("one", {"a": 0}), ("two", {"a": 1}), ("one", {"b": 0}), ("two", {"a": 1})])
def test_vectors_match_frames_of_every_live_clip(tmp_path_factory, ingest_operations):
    directory = tmp_path_factory.mktemp("store")
    for source_name, frame_bytes in ingest_operations:
        clips = {clip_id: create_clip(frame_byte) for clip_id, frame_byte in frame_bytes.items()}
        store = make_store(directory, clips, source=source_name)
        assert sorted(
            (clip_vectors.clip, clip_vectors.vectors.item())
            for clip_vectors in index_store(store).read_vectors()
        ) == [
            (clip_id, store.frames(clip_id, "fps").jpegs[0][0])
            for clip_id in store.clips()["id"].to_pylist()
        ]


def test_stored_vectors_reject_file_with_missing_clip(tmp_path):
    stored_vectors = index_store(make_store(tmp_path, {"a": create_clip(0), "b": create_clip(1)}))
    stored_vectors.write_shard(
        stored_vectors.store.shards()[0],
        list(stored_vectors.read_vectors(lambda clip_id: clip_id == "a")),
    )
    with pytest.raises(StoreError, match=r"it lacks b\). .* run: vidray index"):
        list(stored_vectors.read_vectors())


def test_stored_vectors_reject_newer_format(tmp_path):
    stored_vectors = index_store(make_store(tmp_path, {"a": create_clip(0)}))
    (tmp_path / "vectors/1/encoder.json").write_text('{"format": 2}')
    with pytest.raises(StoreError, match="Upgrade"):
        stored_vectors.check_completeness()


def test_stored_vectors_tolerate_corrupt_description(tmp_path):
    store = index_store(make_store(tmp_path, {"a": create_clip(7)})).store
    (tmp_path / "vectors/1/encoder.json").write_text("{")
    stored_vectors = StoredVectors(store, ENCODER)
    stored_vectors.check_completeness()
    assert [clip_vectors.vectors.item() for clip_vectors in stored_vectors.read_vectors()] == [7]


@pytest.fixture
def stored_vectors(tmp_path):
    video_path = write_video(tmp_path / "a.mp4", [(200, 0, 0)] * 2)
    return StoredVectors(make_store(tmp_path / "store", {"a": video_path}), EncoderId("mine", "1"))


def write_vectors(stored_vectors):
    stored_vectors.write_description()
    [shard] = stored_vectors.find_missing_shards()
    stored_vectors.write_shard(shard, [ClipVectors("a", np.array([0.0, 1.0]), np.eye(2, 4))])


def test_stored_vectors_round_trip(stored_vectors):
    with pytest.raises(StoreError, match=r"not indexed yet. Run: vidray index"):
        stored_vectors.check_completeness()
    write_vectors(stored_vectors)
    stored_vectors.check_completeness()
    [clip_vectors] = stored_vectors.read_vectors()
    assert (clip_vectors.clip, clip_vectors.seconds.tolist()) == ("a", [0, 1])
    np.testing.assert_array_equal(clip_vectors.vectors, np.eye(2, 4))


def test_stored_vectors_reject_different_encoder(stored_vectors):
    write_vectors(stored_vectors)
    with pytest.raises(StoreError, match=r"another encoder \(mine\), not by yours"):
        StoredVectors(stored_vectors.store, EncoderId("yours", "2")).check_completeness()


def test_stored_vectors_report_corrupt_file(stored_vectors, tmp_path):
    write_vectors(stored_vectors)
    [path] = (tmp_path / "store" / "vectors").glob("*/*.arrow")
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(StoreError, match=f"{path.name} is corrupt"):
        list(stored_vectors.read_vectors())
