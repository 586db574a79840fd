"""`verify`, `inspect` and `ingest` detect corruption, and only corrupt clips are decoded again."""

import json
import shlex
import shutil

import pytest

from support.command import run_command
from support.ingestion import (
    CLIP_COLORS,
    corrupt_first_frame,
    embed_missing_shards,
    flip_byte,
    locate_clip_frames,
    read_clip_colors,
    read_files,
    read_vectors,
    write_manifest,
)
from support.stores import read_store_content, write_color_video
from vidray.errors import StoreError
from vidray.store import Store
from vidray_pipelines.ingest import ingest, verify_store

pytestmark = pytest.mark.usefixtures("decoded_names")


@pytest.fixture
def store_path(video_directory, tmp_path, decoded_names):
    """An indexed store of `m.csv`, in which `c.mp4` is in a separate shard."""
    manifest_rows = [f"{file_name},caption {file_name}" for file_name in CLIP_COLORS]
    for row_count in (2, 3):
        ingest(
            write_manifest(video_directory / "m.csv", "video,caption", *manifest_rows[:row_count]),
            tmp_path / "s",
        )
    embed_missing_shards(Store.open(tmp_path / "s"))
    decoded_names.clear()
    return tmp_path / "s"


def read_store_state(location):
    store = Store.open(location)
    return read_store_content(store), store.fingerprint, read_vectors(store)


def test_verify_leaves_intact_store_unchanged(store_path):
    file_contents = read_files(store_path)
    for repair in (False, True):
        report = verify_store(store_path, repair=repair)
        assert (report.clips, report.corrupt, report.repaired) == (3, [], [])
    assert read_files(store_path) == file_contents


def test_repair_decodes_only_corrupt_and_missing_clips(video_directory, store_path, decoded_names):
    expected = read_store_state(store_path)
    corrupt_first_frame(store_path, "a.mp4")
    locate_clip_frames(store_path, "c.mp4")[0].unlink()
    # A repair must not commit edits that were never ingested.
    write_manifest(
        video_directory / "m.csv", "video,caption", "a.mp4,edit", "b.mp4,edit", "c.mp4,edit"
    )
    assert sorted(
        corruption_record.clip for corruption_record in verify_store(store_path).corrupt
    ) == [
        "a.mp4",
        "c.mp4",
    ]
    report = verify_store(store_path, repair=True)
    assert (report.corrupt, len(report.repaired)) == ([], 2)
    assert sorted(decoded_names) == ["a.mp4", "c.mp4"]
    assert read_store_state(store_path) == expected
    assert verify_store(store_path).corrupt == []


def test_repair_finds_benchmark_annotations(tmp_path):
    write_color_video(tmp_path / "videos/video0.mp4", "rg")
    annotation_rows = [{"id": 1, "video_id": 0, "question": "what?", "answer": "x"}]
    (annotations_path := tmp_path / "train_qa.json").write_text(json.dumps(annotation_rows))
    ingest(tmp_path / "videos", tmp_path / "s", dataset="msrvtt", annotations=annotations_path)
    shutil.rmtree(tmp_path / "s/shards")
    assert verify_store(tmp_path / "s", repair=True).corrupt == []
    assert list(read_clip_colors(tmp_path / "s").values()) == ["rg"]


def test_repair_keeps_corrupt_clip_until_its_source_is_ingested(
    video_directory, store_path, tmp_path, decoded_names
):
    expected = read_store_state(store_path)
    corrupt_first_frame(store_path, "a.mp4")
    moved_directory = shutil.move(video_directory, tmp_path / "moved")
    assert [
        corruption_record.clip
        for corruption_record in verify_store(store_path, repair=True).corrupt
    ] == ["a.mp4"]
    assert len(Store.open(store_path).samples()) == 3
    report = ingest(moved_directory / "m.csv", store_path)
    assert (report.repaired, report.corrupt, decoded_names) == (1, [], ["a.mp4"])
    assert read_store_content(Store.open(store_path)) == expected[0]


def test_repair_does_not_substitute_changed_file(video_directory, store_path):
    corrupt_first_frame(store_path, "a.mp4")
    write_color_video(video_directory / "a.mp4", "bb")
    assert [
        corruption_record.clip
        for corruption_record in verify_store(store_path, repair=True).corrupt
    ] == ["a.mp4"]
    with pytest.raises(StoreError, match=r"a\.mp4"):
        Store.open(store_path).frames("a.mp4", "fps")


@pytest.mark.parametrize("remaining_bytes", [None, 100])
def test_inspect_and_ingest_detect_missing_shard(
    video_directory, store_path, decoded_names, remaining_bytes
):
    expected = read_store_state(store_path)
    path, _ = locate_clip_frames(store_path, "c.mp4")
    content = path.read_bytes()
    path.unlink()
    if remaining_bytes:
        path.write_bytes(content[:remaining_bytes])
    error_message, output = run_command("inspect", store_path, "--json")
    assert "vidray verify" in error_message
    assert json.loads(output)["corrupt_clips"] == ["c.mp4"]
    assert ingest(video_directory / "m.csv", store_path).repaired == 1
    assert decoded_names == ["c.mp4"]
    assert read_store_state(store_path) == expected


def test_ingest_of_other_source_reports_missing_shard(video_directory, store_path):
    locate_clip_frames(store_path, "c.mp4")[0].unlink()
    assert (
        "'c.mp4'. Run: vidray verify"
        in run_command("ingest", video_directory / "a.mp4", store_path)[0]
    )


def test_repair_restores_each_catalog_file(store_path, decoded_names):
    expected = read_store_state(store_path)
    for file_name in sorted(Store.open(store_path).manifest.list_catalog_files()):
        flip_byte(store_path / file_name, -300)
        assert [
            corruption_record.file for corruption_record in verify_store(store_path).corrupt
        ] == [file_name]
        assert [
            corruption_record.file
            for corruption_record in verify_store(store_path, repair=True).repaired
        ] == [file_name]
    for corrupt_manifest in (lambda path: flip_byte(path, 50, 1), lambda path: path.unlink()):
        corrupt_manifest(store_path / "store.json")
        with pytest.raises(StoreError, match=r"store\.json .* --repair"):
            Store.open(store_path)
        verify_store(store_path, repair=True)
    assert (read_store_state(store_path), decoded_names) == (expected, [])


def test_maintenance_commands_verify_remove_and_compact_store(store_path):
    path = corrupt_first_frame(store_path, "a.mp4")
    error_message, output = run_command("verify", store_path)
    assert "--repair" in error_message
    assert f"a.mp4 in shards/{path.name}: checksum mismatch" in output
    assert run_command("verify", store_path, "--repair")[0] == 0
    assert (
        json.loads(run_command("remove", store_path, "--clip", "b.mp4", "--json")[1])["clips"] == 1
    )
    compaction_report = json.loads(run_command("compact", store_path, "--json")[1])
    assert compaction_report["bytes_after"] < compaction_report["bytes_before"]
    assert list(read_clip_colors(store_path)) == ["a.mp4", "c.mp4"]
    assert run_command("remove", store_path, "--source", "m.csv")[0] == 0
    assert json.loads(run_command("inspect", store_path, "--json")[1])["clips"] == 0


def test_repair_copies_frames_of_video_moved_within_source(video_directory, tmp_path):
    ingest(video_directory, store_path := tmp_path / "s")
    corrupt_first_frame(store_path, "a.mp4")
    (video_directory / "sub").mkdir()
    (video_directory / "a.mp4").rename(video_directory / "sub/a.mp4")
    assert "present location" in run_command("verify", store_path, "--repair")[0]
    ingest(video_directory, store_path)
    assert verify_store(store_path, repair=True).corrupt == []
    assert read_clip_colors(store_path) == CLIP_COLORS | {"sub/a.mp4": "rg"}


@pytest.mark.parametrize("is_deleted", [True, False])
def test_repair_decodes_clips_missing_from_manifest(video_directory, tmp_path, is_deleted):
    manifest_rows = ["a.mp4,x,,", "c.mp4,y,1,2.5", "c.mp4,z,,1"]
    source = write_manifest(video_directory / "m.csv", "video,caption,start,end", *manifest_rows)
    ingest(source, store_path := tmp_path / "s")
    expected = read_store_content(Store.open(store_path))
    shutil.rmtree(store_path / "shards")
    write_manifest(source, "video,caption", "a.mp4,x")
    if is_deleted:
        source.unlink()
    assert verify_store(store_path, repair=True).corrupt == []
    assert read_store_content(Store.open(store_path)) == expected


def test_remove_accepts_escaped_ids_and_quotes_suggested_command(video_directory, tmp_path):
    for file_name in ("esc\x1b[31m.mp4", "line\nbreak.mp4", "literal\\x1b.mp4"):
        shutil.copy(video_directory / "a.mp4", video_directory / file_name)
    ingest(video_directory, store_path := tmp_path / "my store")
    for escaped_id in (r"esc\x1b[31m.mp4", r"line\nbreak.mp4", r"literal\x1b.mp4"):
        exit_status, output = run_command("remove", store_path, "--clip", escaped_id)
        assert exit_status == 0
    assert read_clip_colors(store_path) == CLIP_COLORS
    assert shlex.split(output.split("run: ")[1]) == ["vidray", "compact", str(store_path)]
