"""Several sources, or several versions of a benchmark, in one store."""

import json
import shutil

import pytest

from support.ingestion import read_labeled_colors, write_manifest
from support.stores import write_color_video
from vidray.store import Store
from vidray_pipelines.ingest import ingest

HEADER = "video,caption"
pytestmark = pytest.mark.usefixtures("decoded_names")


def test_ingest_shares_clips_and_replaces_only_samples_of_same_source(video_directory, store_path):
    ingest(
        write_manifest(video_directory / "one.csv", HEADER, "a.mp4,one a", "b.mp4,one b"),
        store_path,
    )
    assert (
        ingest(
            write_manifest(video_directory / "two.csv", HEADER, "a.mp4,two a", "c.mp4,two c"),
            store_path,
        ).processed
        == 1
    )
    write_color_video(video_directory / "a.mp4", "b")
    ingest(
        write_manifest(video_directory / "one.csv", HEADER, "a.mp4,new a"), store_path, prune=True
    )
    assert read_labeled_colors(store_path) == [("new a", "b"), ("two a", "rg"), ("two c", "grb")]
    assert ingest(video_directory / "two.csv", store_path).processed == 0
    assert read_labeled_colors(store_path) == [("new a", "b"), ("two a", "b"), ("two c", "grb")]
    assert len(Store.open(store_path).clips()) == 2


def test_ingest_keeps_labels_of_colliding_clip_names(video_directory, store_path, tmp_path):
    write_color_video(tmp_path / "other" / "a.mp4", "b")
    manifest_paths = [
        write_manifest(video_directory / "m.csv", HEADER, "a.mp4,mine"),
        tmp_path / "other" / "m.csv",
    ]
    write_manifest(manifest_paths[1], HEADER, "a.mp4,theirs")
    for source in manifest_paths * 2:
        ingest(source, store_path)
    assert read_labeled_colors(store_path) == [("mine", "rg"), ("theirs", "b")]
    assert all(
        clip_id.startswith("a.mp4") for clip_id in Store.open(store_path).clips()["id"].to_pylist()
    )


@pytest.mark.parametrize(
    ("relocate_directory", "replace"), [(shutil.move, ()), (shutil.copytree, "m.csv")]
)
def test_moved_or_copied_dataset_replaces_stored_source(
    video_directory, store_path, tmp_path, relocate_directory, replace
):
    ingest(
        write_manifest(video_directory / "m.csv", HEADER, "a.mp4,x", "b.mp4,y", "c.mp4,z"),
        store_path,
    )
    shard_names = Store.open(store_path).shards()
    relocate_directory(video_directory, tmp_path / "new")
    report = ingest(tmp_path / "new" / "m.csv", store_path, replace=replace)
    assert report.replaced == [str(video_directory / "m.csv")]
    assert [label_text for label_text, _ in read_labeled_colors(store_path)] == ["x", "y", "z"]
    assert Store.open(store_path).shards() == shard_names


def test_partial_copy_of_directory_does_not_replace_original(video_directory, store_path, tmp_path):
    ingest(video_directory, store_path)
    shutil.copytree(video_directory, tmp_path / "some", ignore=shutil.ignore_patterns("c.mp4"))
    report = ingest(tmp_path / "some", store_path)
    assert (report.replaced, report.removed) == ([], 0)
    assert Store.open(store_path).clips()["id"].to_pylist() == ["a.mp4", "b.mp4", "c.mp4"]


def test_ingest_adds_benchmark_splits_separately(store_path, tmp_path):
    def ingest_split(split, annotations_path, **questions):
        annotation_rows = [
            {
                "id": question_id,
                "video_id": int(question_id[1:]),
                "question": label_text,
                "answer": "x",
            }
            for question_id, label_text in questions.items()
        ]
        (tmp_path / f"{split}_qa.json").write_text(json.dumps(annotation_rows))
        return ingest(tmp_path / split, store_path, dataset="msrvtt", annotations=annotations_path)

    write_color_video(tmp_path / "train/video0.mp4", "rg")
    write_color_video(tmp_path / "test/video1.mp4", "b")
    ingest_split("train", tmp_path / "train_qa.json", q0="first")
    assert ingest_split("test", tmp_path / "test_qa.json", q9="no such video").mostly_failed
    report = ingest_split("test", tmp_path / "test_qa.json", q1="second")
    assert (report.clips, report.samples, report.removed) == (1, {"test": 1}, 0)
    assert "val_qa.json" in report.absent_files
    assert read_labeled_colors(store_path) == [("first", "rg"), ("second", "b")]
    # Ingest the labels of both splits while only the test split's videos are available.
    assert ingest_split("test", tmp_path, q1="edited").rejected == []
    assert read_labeled_colors(store_path) == [("edited", "b"), ("first", "rg")]


def test_ingest_adds_different_labels_for_copied_videos(video_directory, store_path, tmp_path):
    ingest(write_manifest(video_directory / "m.csv", HEADER, "a.mp4,english"), store_path)
    shutil.copytree(video_directory, tmp_path / "copy")
    ingest(write_manifest(tmp_path / "copy" / "m.csv", HEADER, "a.mp4,french"), store_path)
    assert read_labeled_colors(store_path) == [("english", "rg"), ("french", "rg")]
    assert len(Store.open(store_path).clips()) == 1
