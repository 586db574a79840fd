"""Ingest rejects conflicting sources, and adds complementary ones."""

import json
import shutil

import pytest

from support.command import run_command
from support.ingestion import read_files, write_manifest
from support.stores import write_color_video
from vidray.errors import DatasetError, StoreError
from vidray.store import Store
from vidray_pipelines.ingest import ingest

HEADER = "video,question,answer,split"
ORIGINAL_ROWS = ["a.mp4,What?,wrong,train", "b.mp4,Who?,bob,train"]
CORRECTED_ROWS = ["a.mp4,What?,right,train", "b.mp4,Who?,bob,test"]
pytestmark = pytest.mark.usefixtures("decoded_names")


@pytest.fixture
def store_path(video_directory, tmp_path):
    """The path of a store into which `labels.csv` was ingested."""
    ingest(
        write_manifest(video_directory / "labels.csv", HEADER, *ORIGINAL_ROWS), tmp_path / "store"
    )
    return tmp_path / "store"


def read_answers(location):
    samples = Store.open(location).samples(kind="qa").to_pylist()
    return [(sample["answers"][0], sample["split"]) for sample in samples]


def assert_conflict(source, store_path):
    file_contents = read_files(store_path)
    with pytest.raises(DatasetError, match=r"--replace \S*labels\.csv .* --add"):
        ingest(source, store_path)
    assert read_files(store_path) == file_contents


@pytest.mark.parametrize("is_old_file_deleted", [True, False])
def test_ingest_of_corrected_labels_requires_replace(
    video_directory, store_path, is_old_file_deleted
):
    corrected_manifest = write_manifest(video_directory / "labels_v2.csv", HEADER, *CORRECTED_ROWS)
    if is_old_file_deleted:
        (video_directory / "labels.csv").unlink()
    assert_conflict(corrected_manifest, store_path)
    assert ingest(
        corrected_manifest, store_path, replace=video_directory / "labels.csv"
    ).replaced == [str(video_directory / "labels.csv")]
    assert (
        ingest(corrected_manifest, store_path, replace=[video_directory / "labels.csv"]).replaced
        == []
    )
    assert read_answers(store_path) == [("right", "train"), ("bob", "test")]


def test_ingest_of_second_annotation_set_requires_add(
    video_directory, store_path, tmp_path, decoded_names
):
    copied_directory = shutil.copytree(video_directory, tmp_path / "copy")
    second_manifest = write_manifest(
        copied_directory / "labels.csv", HEADER, "a.mp4,What?,x,train", "b.mp4,Who?,y,train"
    )
    assert_conflict(second_manifest, store_path)
    assert ingest(second_manifest, store_path, add=True).replaced == []
    # Later ingests of either source do not need `add`.
    write_manifest(second_manifest, HEADER, "a.mp4,What?,z,train", "b.mp4,Who?,y,train")
    ingest(second_manifest, store_path)
    ingest(video_directory / "labels.csv", store_path)
    assert [answer for answer, _ in read_answers(store_path)] == ["wrong", "bob", "z", "y"]
    assert sorted(decoded_names) == ["a.mp4", "b.mp4"]


def test_ingest_detects_conflict_with_different_path_and_unnormalized_text(
    video_directory, store_path, decoded_names
):
    source = write_manifest(
        video_directory.parent / "v2.csv", HEADER, "data/a.mp4,what,right,train"
    )
    with pytest.raises(DatasetError, match="--replace"):
        ingest(source, store_path)
    assert read_answers(store_path) == [("wrong", "train"), ("bob", "train")]
    ingest(source, store_path, replace="labels.csv")
    assert read_answers(store_path) == [("right", "train")]
    assert len(decoded_names) == 3


def test_ingest_reports_conflict_before_decoding_new_clips(
    video_directory, store_path, decoded_names
):
    manifest_rows = [*CORRECTED_ROWS, "c.mp4,Why?,because,train"]
    assert_conflict(
        write_manifest(video_directory / "labels_v2.csv", HEADER, *manifest_rows), store_path
    )
    assert "c.mp4" not in decoded_names


def test_ingest_rejects_reworded_labels_of_deleted_source(video_directory, store_path):
    (video_directory / "labels.csv").unlink()
    assert_conflict(
        write_manifest(video_directory / "v2.csv", HEADER, "a.mp4,Which one?,x,train"), store_path
    )


def test_ingest_rejects_edit_that_introduces_overlap(video_directory, store_path):
    ingest(write_manifest(video_directory / "more.csv", HEADER, "c.mp4,What?,x,test"), store_path)
    with pytest.raises(DatasetError, match=r"conflicts with .*labels\.csv"):
        ingest(
            write_manifest(video_directory / "more.csv", HEADER, "a.mp4,What?,x,test"), store_path
        )


def test_ingest_adds_complementary_sources_by_default(video_directory, store_path, tmp_path):
    write_color_video(tmp_path / "other/a.mp4", "b")
    sources = [
        write_manifest(video_directory / "test.csv", "video,question,answer", "c.mp4,What?,x"),
        write_manifest(video_directory / "captions.csv", "video,caption", "a.mp4,What?"),
        write_manifest(video_directory / "more.csv", HEADER, "a.mp4,Where?,there,train"),
        write_manifest(tmp_path / "other/labels.csv", HEADER, "a.mp4,What?,other video,train"),
        video_directory,
    ]
    assert [ingest(source, store_path).replaced for source in sources] == [[]] * len(sources)
    assert len(Store.open(store_path).samples()) == 6
    assert ("x", "test") in read_answers(store_path)


def test_replace_keeps_clips_of_replaced_source_unless_pruned(video_directory, store_path):
    source = write_manifest(video_directory / "v2.csv", HEADER, CORRECTED_ROWS[0])
    report = ingest(source, store_path, replace="labels.csv")
    assert (report.removed, report.unlisted) == (0, 1)
    assert ingest(source, store_path, prune=True).removed == 1


def test_replace_of_unknown_source_lists_stored_sources(video_directory, store_path):
    with pytest.raises(StoreError, match=r"'lables.csv' matches 0 .*labels\.csv"):
        ingest(video_directory, store_path, replace="lables.csv")


def test_replace_with_unreadable_videos_keeps_stored_labels(video_directory, store_path):
    source = write_manifest(video_directory / "v2.csv", HEADER, "mistyped/a.mp4,What?,right,train")
    with pytest.raises(DatasetError, match="1 of 1 clips were rejected"):
        ingest(source, store_path, replace="labels.csv")
    assert read_answers(store_path) == [("wrong", "train"), ("bob", "train")]


def test_split_option_persists_until_source_has_splits(video_directory, tmp_path):
    source = write_manifest(video_directory / "held.csv", "video,question,answer", "a.mp4,What?,x")
    assert ingest(source, tmp_path / "new", split="validation").samples == {"val": 1}
    assert ingest(source, tmp_path / "new").samples == {"val": 1}
    assert ingest(source, tmp_path / "new", split="test").samples == {"test": 1}
    write_manifest(source, HEADER, *CORRECTED_ROWS)
    assert ingest(source, tmp_path / "new").samples == {"train": 1, "test": 1}


@pytest.mark.parametrize("manifest_name", ["labels.csv", "eval.csv"])
def test_stored_split_does_not_override_row_split(video_directory, tmp_path, manifest_name):
    store_path = tmp_path / "new"
    source = write_manifest(
        video_directory / manifest_name, HEADER, "a.mp4,What?,wrong,", "b.mp4,Who?,bob,"
    )
    ingest(source, store_path, split="test")
    assert ingest(source, store_path).samples == {"test": 2}
    write_manifest(source, HEADER, "a.mp4,What?,wrong,", "b.mp4,Who?,bob,train")
    with pytest.raises(DatasetError, match=r"line 3: .* was ingested with --split test"):
        ingest(source, store_path)
    assert read_answers(store_path) == [("wrong", "test"), ("bob", "test")]
    write_manifest(source, HEADER, *ORIGINAL_ROWS)
    ingest(source, store_path)
    assert read_answers(store_path) == [("wrong", "train"), ("bob", "train")]


def test_ingest_command_forwards_replace_add_and_split_options(video_directory, store_path):
    source = write_manifest(
        video_directory / "v2.csv", "video,question,answer", "a.mp4,What?,right"
    )
    assert "--replace" in run_command("ingest", source, store_path)[0]
    exit_status, output = run_command(
        "ingest", source, store_path, "--add", "--split", "test", "--json"
    )
    assert (exit_status, json.loads(output)["samples"]) == (0, {"test": 1})
    assert (
        run_command(
            "ingest", source, store_path, "--replace", video_directory / "labels.csv", "--prune"
        )[0]
        == 0
    )
    assert read_answers(store_path) == [("right", "test")]
    assert Store.open(store_path).clips()["id"].to_pylist() == ["a.mp4"]
