"""An ingest removes no clip without `prune`, and a corrupt file never replaces stored frames."""

import io
import shutil
import tarfile

import pytest

from support.ingestion import (
    CLIP_COLORS,
    read_clip_colors,
    read_files,
    write_manifest,
)
from support.stores import read_store_content, write_color_video
from support.videos import create_texture_frames, encode_video
from vidray.store import Store
from vidray.store.removal import remove_from_store
from vidray_pipelines.ingest import ingest

pytestmark = pytest.mark.usefixtures("decoded_names")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def write_archive(path, video_path, caption):
    with tarfile.open(path, "w") as archive:
        archive.add(video_path, video_path.name)
        tar_member = tarfile.TarInfo(f"{video_path.stem}.txt")
        tar_member.size = len(caption)
        archive.addfile(tar_member, io.BytesIO(caption.encode()))


def test_ingest_keeps_moved_file_until_pruned(video_directory, store_path, tmp_path):
    ingest(video_directory, store_path)
    (video_directory / "a.mp4").rename(tmp_path / "a.mp4")
    report = ingest(video_directory, store_path)
    assert (report.clips, report.unlisted, report.removed) == (2, 1, 0)
    assert read_clip_colors(store_path) == CLIP_COLORS
    file_contents = read_files(store_path)
    ingest(video_directory, store_path)
    assert read_files(store_path) == file_contents
    assert ingest(video_directory, store_path, prune=True).removed == 1
    assert list(read_clip_colors(store_path)) == ["b.mp4", "c.mp4"]


def test_deleted_manifest_row_drops_label_and_keeps_frames(video_directory, store_path):
    ingest(
        write_manifest(video_directory / "m.csv", "video,caption", "a.mp4,x", "b.mp4,y"), store_path
    )
    ingest(write_manifest(video_directory / "m.csv", "video,caption", "a.mp4,x"), store_path)
    assert Store.open(store_path).samples()["text"].to_pylist() == ["x"]
    assert list(read_clip_colors(store_path)) == ["a.mp4", "b.mp4"]


def test_ingest_keeps_labels_of_moved_archive(video_directory, store_path, tmp_path):
    (archive_directory := tmp_path / "archives").mkdir()
    for file_stem in "ab":
        write_archive(
            archive_directory / f"{file_stem}.tar",
            video_directory / f"{file_stem}.mp4",
            f"caption {file_stem}",
        )
    ingest(archive_directory, store_path)
    expected = read_store_content(Store.open(store_path))
    (archive_directory / "b.tar").unlink()
    for _ in range(2):
        ingest(archive_directory, store_path)
        assert read_store_content(Store.open(store_path)) == expected


@pytest.mark.parametrize("prune", [False, True])
def test_truncated_copy_keeps_frames_and_labels_of_every_source(video_directory, store_path, prune):
    ingest(video_directory, store_path)
    ingest(write_manifest(video_directory / "m.csv", "video,caption", "a.mp4,x"), store_path)
    expected, original_content = (
        read_store_content(Store.open(store_path)),
        (video_directory / "a.mp4").read_bytes(),
    )
    truncate_file(video_directory / "a.mp4")
    report = ingest(video_directory, store_path, prune=prune)
    assert ([reject.id for reject in report.kept], report.clips, report.removed) == (
        ["a.mp4"],
        3,
        0,
    )
    assert read_store_content(Store.open(store_path)) == expected
    (video_directory / "a.mp4").write_bytes(original_content)
    assert ingest(video_directory, store_path).kept == []


def test_ingest_keeps_frames_of_decodable_truncated_file(video_directory, store_path):
    encode_video(video_directory / "stream.ts", create_texture_frames(80), codec="libx264")
    ingest(video_directory, store_path)
    expected = read_store_content(Store.open(store_path))
    content = (video_directory / "stream.ts").read_bytes()
    (video_directory / "stream.ts").write_bytes(content[: len(content) // 2 // 188 * 188])
    [retained_clip] = ingest(video_directory, store_path, prune=True).kept
    assert "only the first" in retained_clip.reason
    assert read_store_content(Store.open(store_path)) == expected

    remove_from_store(store_path, clip="stream.ts")
    ingest(video_directory, store_path)
    assert 0 < Store.open(store_path).durations()["stream.ts"] < 7


def test_ingest_replaces_frames_with_different_shorter_video(video_directory, store_path):
    ingest(video_directory, store_path)
    write_color_video(video_directory / "c.mp4", "bg")
    assert ingest(video_directory, store_path).kept == []
    assert read_clip_colors(store_path)["c.mp4"] == "bg"


def test_replacing_source_with_corrupt_copy_keeps_frames(video_directory, store_path, tmp_path):
    ingest(
        write_manifest(video_directory / "m.csv", "video,caption", "a.mp4,x", "b.mp4,y"), store_path
    )
    expected = read_store_content(Store.open(store_path))
    moved_directory = shutil.move(video_directory, tmp_path / "copy")
    truncate_file(moved_directory / "a.mp4")
    ingest(moved_directory / "m.csv", store_path, replace=video_directory / "m.csv", prune=True)
    assert read_store_content(Store.open(store_path)) == expected
