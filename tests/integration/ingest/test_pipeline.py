"""The content of a store after ingesting one source, without Ray."""

import io
import json
import os
import tarfile
from unittest.mock import Mock

import pytest
from PIL import Image

from support.ingestion import read_labeled_colors, write_manifest
from support.stores import read_colors, read_store_content, write_color_video
from support.videos import assert_test_patterns, decode_jpegs
from support.web import create_response, run_web_server
from vidray.errors import DatasetError, StoreError, VidrayError
from vidray.frames.decode import read_jpegs
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.schema import FrameSettings
from vidray.store import Store
from vidray.store.writer import StoreWriter
from vidray_pipelines.cluster import connection
from vidray_pipelines.ingest import DownloadPolicy, decoding, ingest

HEADER = "video,caption"
pytestmark = pytest.mark.usefixtures("decoded_names")


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_ingest_writes_or_rejects_every_clip(video_directory, store_path):
    (video_directory / "broken.mp4").write_bytes(b"not a video")
    os.mkfifo(video_directory / "pipe.mp4")
    Image.new("RGB", (40, 30), "red").save(video_directory / "still.png")
    file_names = ["a.mp4", "broken.mp4", "b.mp4", "gone.mp4", "a.mp4", "pipe.mp4", "still.png"]
    manifest_rows = [f"{file_name},row {index},test" for index, file_name in enumerate(file_names)]
    report = ingest(
        write_manifest(video_directory / "m.csv", "video,caption,split", *manifest_rows), store_path
    )

    assert (report.clips, report.samples, report.rejected_samples) == (3, {"test": 4}, 3)
    reasons_by_id = {reject.id: reject.reason for reject in report.rejected}
    assert list(reasons_by_id) == ["broken.mp4", "gone.mp4", "pipe.mp4"]
    assert reasons_by_id["gone.mp4"].startswith("file not found")
    assert read_labeled_colors(store_path) == [
        ("row 0", "rg"),
        ("row 2", "bb"),
        ("row 4", "rg"),
        ("row 6", "r"),
    ]
    store = Store.open(store_path)
    assert store.rejects()["reason"].to_pylist() == list(reasons_by_id.values())
    assert store.count_rejected_samples() == 3
    expected_clip = read_jpegs(video_directory / "a.mp4", FrameSettings())
    for view in ("count", "fps"):
        assert store.frames("a.mp4", view) == expected_clip.get_view(view)


def test_ingest_accepts_any_video_name_and_counts_ignored_files(video_directory, store_path):
    (video_directory / "a.mp4").rename(video_directory / os.fsdecode(b"caf\xe9 %41.mp4"))
    (video_directory / "b.mp4").rename(video_directory / "concat:%d.b")
    (video_directory / "notes.txt").touch()
    report = ingest(video_directory, store_path)
    assert (report.rejected, report.ignored_files) == ([], {".txt": 1})
    store = Store.open(store_path)
    colors_by_clip = {
        clip_id: read_colors(store, clip_id) for clip_id in store.clips()["id"].to_pylist()
    }
    assert colors_by_clip == {"c.mp4": "grb", "caf\\xe9 %41.mp4": "rg", "concat:%d.b": "bb"}


def test_ingest_stores_or_rejects_edge_case_files(real_data_directory, store_path, monkeypatch):
    monkeypatch.setattr(decoding, "IsolatedDecoder", IsolatedDecoder)
    expected_cases = json.loads((real_data_directory / "awkward/expected.json").read_text())[
        "cases"
    ]
    report = ingest(real_data_directory / "awkward", store_path)
    rejected_names = [
        file_name
        for file_name, expected_case in expected_cases.items()
        if expected_case.get("refused")
    ]
    assert [reject.id for reject in report.rejected] == rejected_names
    store = Store.open(store_path)
    for file_name in expected_cases.keys() - rejected_names:
        assert_test_patterns(
            decode_jpegs(store.frames(file_name, "fps").jpegs), expected_cases[file_name]["seconds"]
        )


def test_ingest_stores_trims_as_separate_clips(video_directory, store_path):
    manifest_rows = ["c.mp4,first,0,1", "c.mp4,rest,1,", "c.mp4,beyond,50,60"]
    report = ingest(
        write_manifest(video_directory / "m.csv", "video,caption,start,end", *manifest_rows),
        store_path,
    )
    assert read_labeled_colors(store_path) == [("first", "g"), ("rest", "rb")]
    assert len(report.rejected) == 1


def test_ingest_reads_tar_members_by_offset(video_directory, store_path, tmp_path):
    with tarfile.open(tmp_path / "00000.tar", "w") as archive:
        for file_stem in "abc":
            archive.add(video_directory / f"{file_stem}.mp4", f"{file_stem}.mp4")
            tar_member = tarfile.TarInfo(f"{file_stem}.txt")
            tar_member.size = 1
            archive.addfile(tar_member, io.BytesIO(file_stem.encode()))
    ingest(tmp_path / "00000.tar", store_path)
    assert read_labeled_colors(store_path) == [("a", "rg"), ("b", "bb"), ("c", "grb")]


def test_ingest_of_unreadable_file_keeps_store(video_directory, store_path, monkeypatch):
    with tarfile.open(video_directory / "00000.tar", "w") as archive:
        archive.add(video_directory / "a.mp4", "a.mp4")
    (video_directory / "b.mp4").rename(video_directory / "b.video")
    ingest(video_directory, store_path)
    expected_state = read_store_content(Store.open(store_path))
    monkeypatch.setattr("vidray.datasets.files.open_binary", Mock(side_effect=DatasetError))
    assert ingest(video_directory, store_path).removed == 0
    monkeypatch.setattr("tarfile.open", Mock(side_effect=OSError("I/O")))
    with pytest.raises(DatasetError, match=r"Cannot read .*00000\.tar"):
        ingest(video_directory, store_path)
    assert read_store_content(Store.open(store_path)) == expected_state


def test_signed_url_is_downloaded_but_its_token_is_not_stored(video_directory, store_path):
    with run_web_server() as server:
        server.routes["/a?token=secret1"] = [
            create_response((video_directory / "a.mp4").read_bytes())
        ]
        server.routes["/a?token=secret2"] = [create_response(status=404)]
        rows = [f"{server.get_url(path)},x" for path in server.routes]
        manifest_path = write_manifest(video_directory / "m.csv", HEADER, *rows)
        report = ingest(manifest_path, store_path, downloads=DownloadPolicy(allow_private=True))
    assert (report.clips, len(report.rejected)) == (1, 1)
    assert "secret" not in str(report)
    assert not any(b"secret" in path.read_bytes() for path in read_modification_times(store_path))


def test_rejects_contain_no_credentials(video_directory, store_path):
    report = ingest(
        write_manifest(
            video_directory / "m.csv", HEADER, f"s3://key:{'secret' * 20}@bucket/a.mp4,x"
        ),
        store_path,
    )
    assert [reject.id for reject in report.rejected] == ["s3://bucket/a.mp4"]
    assert "secret" not in str(report)
    assert not any(b"secret" in path.read_bytes() for path in read_modification_times(store_path))


def test_second_ingest_reads_only_new_and_changed_files(video_directory, store_path, tmp_path):
    ingest(video_directory, store_path)
    expected_state = read_modification_times(store_path)
    assert ingest(video_directory, store_path).processed == 0
    assert read_modification_times(store_path) == expected_state

    original_shard = Store.open(store_path).clips()["shard"][0]
    os.utime(video_directory / "a.mp4", (0, 0))
    write_color_video(video_directory / "b.mp4", "gg")
    (video_directory / "c.mp4").unlink()
    write_color_video(video_directory / "d.mp4", "b")
    report = ingest(video_directory, store_path, prune=True)
    assert (report.processed, report.removed) == (3, 1)
    assert Store.open(store_path).clips()["shard"][0] == original_shard

    ingest(video_directory, tmp_path / "fresh")
    updated_store, fresh_store = Store.open(store_path), Store.open(tmp_path / "fresh")
    assert read_store_content(updated_store) == read_store_content(fresh_store)
    assert updated_store.fingerprint == fresh_store.fingerprint
    live_ids = [
        clip_id
        for shard in updated_store.shards()
        for clip_id, _ in updated_store.read_shard(shard, "fps")
    ]
    assert sorted(live_ids) == ["a.mp4", "b.mp4", "d.mp4"]


def test_ingest_updates_labels_of_deleted_videos(video_directory, store_path):
    ingest(write_manifest(video_directory / "m.csv", HEADER, "a.mp4,old"), store_path)
    (video_directory / "a.mp4").unlink()
    assert (
        ingest(write_manifest(video_directory / "m.csv", HEADER, "a.mp4,new"), store_path).rejected
        == []
    )
    assert read_labeled_colors(store_path) == [("new", "rg")]


def test_mostly_failed_ingest_leaves_store_unchanged(video_directory, store_path):
    ingest(video_directory, store_path)
    expected_state = read_store_content(Store.open(store_path))
    for file_name in ("a.mp4", "b.mp4"):
        (video_directory / file_name).write_bytes(b"")
    with pytest.raises(DatasetError, match=r"2 of 3 clips were rejected.*keeps its earlier"):
        ingest(video_directory, store_path)
    assert read_store_content(Store.open(store_path)) == expected_state


def test_ingest_retries_rejects_with_retry_flag_or_changed_options(video_directory, store_path):
    private_policy = DownloadPolicy(allow_private=True)
    with run_web_server() as server:
        server.routes["/a.mp4"] = [
            create_response(status=404),
            create_response((video_directory / "a.mp4").read_bytes()),
        ]
        source = write_manifest(
            video_directory / "m.csv", HEADER, f"{server.get_url('/a.mp4')},remote", "b.mp4,local"
        )
        assert ingest(source, store_path).rejected[0].reason.startswith("private address")
        assert server.connection_count == 0
        for _ in range(2):
            assert (
                ingest(source, store_path, downloads=private_policy)
                .rejected[0]
                .reason.startswith("HTTP 404")
            )
        assert server.connection_count == 1
        assert (
            ingest(source, store_path, downloads=private_policy, retry_rejects=True).processed == 1
        )
    assert read_labeled_colors(store_path) == [("local", "bb"), ("remote", "rg")]


@pytest.mark.parametrize("method_name", ["publish_catalog", "delete_unreferenced_files"])
def test_interrupted_commit_resumes_without_decoding(
    video_directory, store_path, monkeypatch, method_name
):
    original_method = getattr(StoreWriter, method_name)

    def interrupt_commit(writer, *arguments, **keyword_arguments):
        if method_name == "publish_catalog" or writer.manifest.sources:
            raise KeyboardInterrupt
        original_method(writer, *arguments, **keyword_arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, method_name, interrupt_commit)
        ingest(video_directory, store_path)
    write_color_video(video_directory.parent / "other" / "z.mp4", "r")
    ingest(video_directory.parent / "other", store_path)
    assert ingest(video_directory, store_path).processed == 0
    assert [read_colors(Store.open(store_path), f"{file_stem}.mp4") for file_stem in "acz"] == [
        "rg",
        "grb",
        "r",
    ]
    assert not read_modification_times(store_path / "journal")


def test_ingest_rejects_newer_format_without_writing(video_directory, store_path):
    ingest(video_directory / "a.mp4", store_path)
    manifest_values = json.loads((store_path / "store.json").read_text())
    (store_path / "store.json").write_text(json.dumps(manifest_values | {"format_version": 3}))
    expected_state = read_modification_times(store_path)
    with pytest.raises(StoreError, match=r"format version 3.*Upgrade vidray"):
        ingest(video_directory, store_path)
    assert read_modification_times(store_path) == expected_state


def test_ingest_of_one_large_file_does_not_start_ray(video_directory, store_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_LOCAL_BYTES", 0)
    monkeypatch.setattr(connection, "connect_to_cluster", lambda: pytest.fail("Ray was started"))
    assert ingest(video_directory / "a.mp4", store_path).clips == 1


def test_ingest_starts_ray_above_size_threshold(video_directory, store_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_LOCAL_BYTES", 0)
    monkeypatch.setattr(connection, "count_local_cores", lambda: 1)
    monkeypatch.setattr(connection, "connect_to_cluster", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        ingest(video_directory, store_path)


def test_ingest_reuses_stored_frame_settings(video_directory, store_path):
    ingest(video_directory / "a.mp4", store_path, settings=FrameSettings(count=3, fps=2))
    ingest(video_directory / "b.mp4", store_path)
    store = Store.open(store_path)
    assert [store.frame_count("b.mp4", view) for view in ("count", "fps")] == [3, 4]


def test_ingest_supports_decord(video_directory, store_path, monkeypatch):
    pytest.importorskip("decord")
    monkeypatch.setattr(decoding, "IsolatedDecoder", IsolatedDecoder)
    ingest(video_directory, store_path, decoder="decord")
    assert read_colors(Store.open(store_path), "c.mp4") == "grb"


@pytest.mark.parametrize(
    "options", [{"decoder": "vlc"}, {"timeout_seconds": 0}, {"settings": FrameSettings(quality=0)}]
)
def test_ingest_with_invalid_options_creates_no_store(video_directory, store_path, options):
    with pytest.raises(VidrayError):
        ingest(video_directory, store_path, **options)
    assert not store_path.exists()
