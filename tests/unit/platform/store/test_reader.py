import io
import json
import pickle
import time
from dataclasses import replace

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import fs

from support.stores import create_random_clip, make_store, read_store_content, write_color_video
from vidray.errors import StoreError
from vidray.inspection import summarise
from vidray.schema import FrameSettings, Sample, convert_table_to_samples
from vidray.store import Store, writer
from vidray.store.files import StoreFiles
from vidray.store.shards import ShardReader, list_addresses
from vidray.store.tables import RowDigest


def create_caption_sample(sample_id, clip_id, text="a cat", split="train"):
    return Sample(sample_id, clip_id, "caption", split, text)


CLIPS = {
    clip_id: create_random_clip(clip_id, 1 + len(clip_id))
    for clip_id in ["7", "007", "é", "z/𝄞", "\uffff", "a b"]
}


def test_frames_returns_written_jpegs_and_timestamps_of_each_view(tmp_path):
    store = make_store(tmp_path, CLIPS)
    assert store.clips()["id"].to_pylist() == sorted(CLIPS)
    for view in ("count", "fps"):
        expected = {clip_id: clip.get_view(view) for clip_id, clip in CLIPS.items()}
        assert {clip_id: store.frames(clip_id, view) for clip_id in CLIPS} == expected
        shard_items = [item for shard in store.shards() for item in store.read_shard(shard, view)]
        assert sorted(shard_items) == sorted(expected.items())
        assert all(
            store.frame_count(clip_id, view) == len(expected[clip_id].jpegs) for clip_id in CLIPS
        )


def test_frames_returns_positions_in_requested_order(tmp_path):
    clip = create_random_clip(0, 60)
    store = make_store(tmp_path, {"a": clip})
    assert store.frames("a", "fps", [5, 0, 5]).jpegs == [clip.jpegs[i] for i in (15, 0, 15)]
    assert store.frames("a", "fps", [5, 0]).seconds == [5.0, 0.0]
    assert store.frames("a", "fps", []).jpegs == []
    for invalid_position in (-1, 20):
        with pytest.raises(StoreError, match="has 20 frames"):
            store.frames("a", "fps", [invalid_position])
    with pytest.raises(StoreError, match="no clip 'b'"):
        store.frames("b", "fps")


def test_shard_is_readable_as_arrow_ipc_file(tmp_path):
    store = make_store(tmp_path, {"a": CLIPS["7"]})
    table = pa.ipc.open_file(tmp_path / "shards" / f"{store.shards()[0]}.arrow").read_all()
    assert table["jpegs"].to_pylist() == [CLIPS["7"].jpegs]


def test_remote_shard_reader_fetches_only_requested_ranges(tmp_path):
    clip = create_random_clip(0, 3600, max_bytes=10_000)
    [address] = list_addresses(make_store(tmp_path, {"hour": clip}).clips())
    read_sizes = []

    class CountingFile(io.FileIO):
        def read(self, byte_count):
            read_sizes.append(byte_count)
            return super().read(byte_count)

    class RemoteStoreFiles(StoreFiles):
        is_local = False

        def open(self, file_name):
            return pa.PythonFile(CountingFile(self.get_path(file_name)), "r")

    shard_reader = ShardReader(
        RemoteStoreFiles("remote", fs.LocalFileSystem(), str(tmp_path)), address.shard
    )
    positions = [3, 4, 600, 1199]
    frames = shard_reader.read_frames(address, "fps", positions)
    assert frames.jpegs == [clip.jpegs[3 * position] for position in positions]
    assert sum(read_sizes) < 0.01 * sum(map(len, clip.jpegs))
    assert len(read_sizes) < 15


def test_samples_filters_rows_and_preserves_order(tmp_path):
    samples = [
        create_caption_sample("9", "7"),
        Sample("1", "é", "qa", "test", "who?", ["a", "b"], group="who", benchmark="ivqa"),
        Sample("5", "7", "choice", "test", "which?", ["x"], ["x", "y"]),
    ]
    store = make_store(tmp_path, CLIPS, samples)
    assert convert_table_to_samples(store.samples()) == samples
    assert convert_table_to_samples(store.samples(split="test")) == samples[1:]
    assert convert_table_to_samples(store.samples(kind="choice", split="test")) == samples[2:]
    assert convert_table_to_samples(store.samples(benchmark="")) == samples[::2]
    assert len(store.samples(split="val")) == 0


def test_sample_ids_are_unique_across_sources(tmp_path):
    for source in ("one", "two", "three", "two"):
        store = make_store(
            tmp_path, CLIPS, [create_caption_sample("1", "7", source)], source=source
        )
    samples = store.samples()
    assert samples["text"].to_pylist() == ["one", "two", "three"]
    assert samples["id"].to_pylist() == ["1", "2:1", "3:1"]
    assert len(store.clips()) == len(CLIPS)


def test_pickled_snapshot_is_small_and_unaffected_by_later_ingests(tmp_path):
    store = make_store(tmp_path, CLIPS, [create_caption_sample("1", "7")])
    expected_content = read_store_content(store)
    pickled_snapshot = pickle.dumps(store)
    for seed in range(3):
        make_store(tmp_path, {"7": create_random_clip(seed)})
    assert len(pickled_snapshot) < 2000
    assert read_store_content(pickle.loads(pickled_snapshot)) == expected_content
    assert Store.open(tmp_path).frames("7", "fps") == create_random_clip(2).get_view("fps")


def test_snapshot_stays_readable_after_ingests_of_any_age(tmp_path, monkeypatch):
    store = make_store(tmp_path, CLIPS, [create_caption_sample("1", "7")])
    expected, unread_snapshot = read_store_content(store), Store.open(tmp_path)
    make_store(tmp_path, {"new": create_random_clip(0)})
    future_time = time.time() + 365 * 86_400
    monkeypatch.setattr(time, "time", lambda: future_time)
    make_store(tmp_path, {"newer": create_random_clip(1)})
    assert read_store_content(unread_snapshot) == expected


def test_fingerprint_depends_only_on_content(tmp_path):
    samples = [create_caption_sample("1", "7")]
    equal_stores = [
        make_store(tmp_path / "a", CLIPS, samples),
        make_store(tmp_path / "b", dict(reversed(CLIPS.items())), samples, clips_per_shard=1),
        make_store(tmp_path / "c", CLIPS, samples, source="elsewhere"),
    ]
    different_stores = [
        make_store(tmp_path / "d", CLIPS, [replace(samples[0], split="test")]),
        make_store(tmp_path / "e", CLIPS | {"7": create_random_clip(1, 2)}, samples),
        make_store(tmp_path / "f", CLIPS, samples, settings=FrameSettings(quality=5)),
    ]
    assert len({store.fingerprint for store in equal_stores}) == 1
    assert len({store.fingerprint for store in [equal_stores[0], *different_stores]}) == 4


def test_row_digest_is_independent_of_batch_boundaries():
    table = pa.table({"text": ["ab", None, "c"], "list": [["x"], [], None]})
    incremental_digest = RowDigest().add_rows(table[:1]).add_rows(table[1:]).to_hex()
    assert (
        incremental_digest
        == RowDigest().add_rows(table).to_hex()
        != RowDigest().add_rows(table[:2]).to_hex()
    )


def test_store_errors_describe_cause_and_error_hint(tmp_path):
    with pytest.raises(StoreError, match=r"no store at .*vidray ingest"):
        Store.open(tmp_path / "nothing")
    with writer.open_writer(tmp_path), pytest.raises(StoreError, match="has not finished"):
        Store.open(tmp_path)
    store = make_store(tmp_path, CLIPS, clips_per_shard=10)
    with pytest.raises(StoreError, match="new store"):
        make_store(tmp_path, CLIPS, settings=FrameSettings(fps=2))
    shard_path = next((tmp_path / "shards").iterdir())
    shard_path.write_bytes(shard_path.read_bytes()[:-20])
    with pytest.raises(StoreError, match="corrupt"):
        store.frames("7", "fps")
    shard_path.unlink()
    with pytest.raises(StoreError, match="is missing"):
        store.frames("7", "fps")
    manifest_path = tmp_path / "store.json"
    manifest_path.write_text(
        json.dumps(json.loads(manifest_path.read_text()) | {"format_version": 99})
    )
    with pytest.raises(StoreError, match="Upgrade vidray"):
        Store.open(tmp_path)
    manifest_path.write_text("{")
    with pytest.raises(StoreError, match="corrupt"):
        Store.open(tmp_path)


def test_summary_counts_clips_samples_and_durations(tmp_path):
    Image.new("RGB", (30, 90), "blue").save(tmp_path / "c.png")
    clips = {
        "a": write_color_video(tmp_path / "a.mp4", "rrgg"),
        "b": write_color_video(tmp_path / "b.mp4", "gg"),
        "c": tmp_path / "c.png",
    }
    samples = [
        create_caption_sample("1", "a", "long " * 200),
        create_caption_sample("2", "b", split="test"),
    ]
    samples[1] = replace(samples[1], benchmark="didemo")
    store = make_store(tmp_path / "store", clips, samples)
    summary = summarise(store)
    assert (summary.clips, summary.images, summary.samples) == (3, 1, {"train": 1, "test": 1})
    assert summary.benchmarks == {"own": {"train": 1}, "didemo": {"test": 1}}
    assert summary.seconds == pytest.approx({"total": 6, "min": 2, "median": 3, "max": 4})


def test_read_errors_use_description_and_hint_of_subclass(tmp_path):
    class CheckpointFiles(StoreFiles):
        description = "checkpoint directory"
        error_hint = "start again"

    with pytest.raises(StoreError, match=r"of the checkpoint directory .* or start again"):
        CheckpointFiles.from_location(tmp_path).read_mutable_file("progress.json")
