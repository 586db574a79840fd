"""Labels keep their videos and splits when files are overwritten, moved, renamed or edited."""

import shutil

import pytest

from support.ingestion import write_manifest
from support.stores import read_colors, write_color_video
from vidray.errors import DatasetError
from vidray.store import Store
from vidray_pipelines.ingest import ingest

HEADER = "video,question,answer"
TRIM_HEADER = f"{HEADER},start,end"
pytestmark = pytest.mark.usefixtures("decoded_names")


@pytest.fixture
def split_store_path(video_directory, store_path):
    """The path of a store with the sources `train.csv` and `test.csv`, which share `a.mp4`."""
    ingest(
        write_manifest(video_directory / "train.csv", HEADER, "a.mp4,q1,one", "b.mp4,q2,two"),
        store_path,
    )
    ingest(
        write_manifest(video_directory / "test.csv", HEADER, "a.mp4,q3,three", "c.mp4,q4,four"),
        store_path,
    )
    return store_path


def read_labels(location):
    """Return the answer, split and video colors of each sample in the store at `location`."""
    store = Store.open(location)
    return sorted(
        (sample["answers"][0], sample["split"], read_colors(store, sample["clip"]))
        for sample in store.samples().to_pylist()
    )


def get_ingest_error(source, store_path, **options):
    """Return the error message of ingesting `source`, and assert that the store is unchanged."""
    manifest = Store.open(store_path).manifest
    with pytest.raises(DatasetError) as error_info:
        ingest(source, store_path, **options)
    assert Store.open(store_path).manifest == manifest
    return str(error_info.value)


def test_overwritten_video_keeps_labels_of_other_source(video_directory, store_path):
    ingest(
        write_manifest(video_directory / "day1.csv", HEADER, "a.mp4,what animal,dog"), store_path
    )
    write_color_video(video_directory / "a.mp4", "bg")
    ingest(video_directory, store_path)
    assert (
        ingest(
            write_manifest(video_directory / "day2.csv", HEADER, "a.mp4,what,car"), store_path
        ).removed
        == 0
    )
    assert read_labels(store_path) == [("car", "train", "bg"), ("dog", "train", "rg")]
    # After `a.mp4` is deleted, its path is ambiguous between the two stored videos.
    (video_directory / "a.mp4").unlink()
    assert ingest(
        write_manifest(video_directory / "day3.csv", HEADER, "a.mp4,who,x"), store_path
    ).rejected


def test_ingest_rejects_undecodable_overwrite_despite_frames_of_other_source(
    video_directory, store_path
):
    ingest(
        write_manifest(video_directory / "day1.csv", HEADER, "a.mp4,what animal,dog"), store_path
    )
    (video_directory / "a.mp4").write_bytes(b"an incomplete copy of another video")
    assert ingest(
        write_manifest(video_directory / "day2.csv", HEADER, "a.mp4,what,car"), store_path
    ).rejected
    assert read_labels(store_path) == [("dog", "train", "rg")]


def test_ingest_reuses_stored_frames_of_deleted_video(video_directory, store_path):
    ingest(video_directory, store_path)
    (video_directory / "a.mp4").unlink()
    ingest(write_manifest(video_directory / "labels.csv", HEADER, "a.mp4,what,dog"), store_path)
    assert read_labels(store_path) == [("dog", "train", "rg")]


@pytest.mark.parametrize("is_deleted", [True, False])
@pytest.mark.parametrize("change_kind", ["trim", "no trim", "move and trim", "rename", "encode"])
def test_correction_conflicts_after_change_of_video(
    video_directory, store_path, change_kind, is_deleted
):
    ingest(
        write_manifest(video_directory / "v1.csv", TRIM_HEADER, "c.mp4,q1,wrong,0,2"), store_path
    )
    if is_deleted:
        (video_directory / "v1.csv").unlink()
    rows_by_change = {"no trim": "c.mp4,q1,right,,", "rename": "d.mp4,q1,right,0,2"}
    rows_by_change["encode"] = "c.mp4,q1,right,0,2"
    shutil.copy(video_directory / "c.mp4", video_directory / "d.mp4")
    if change_kind == "encode":
        write_color_video(video_directory / "c.mp4", "ggg")
    if change_kind == "move and trim":
        video_directory = shutil.copytree(video_directory, video_directory.parent / "moved")
    source = write_manifest(
        video_directory / "v2.csv",
        TRIM_HEADER,
        rows_by_change.get(change_kind, "c.mp4,q1,right,1,3"),
    )
    assert "--replace" in get_ingest_error(source, store_path)
    ingest(source, store_path, replace="v1.csv")
    assert [answer for answer, _, _ in read_labels(store_path)] == ["right"]


def test_disjoint_trims_conflict_only_with_deleted_source(video_directory, store_path):
    manifest_rows = ["c.mp4,q,first,0,1", "c.mp4,q,third,2,3"]
    ingest(write_manifest(video_directory / "v1.csv", TRIM_HEADER, *manifest_rows), store_path)
    source = write_manifest(video_directory / "v2.csv", TRIM_HEADER, "c.mp4,q,second,1,2")
    (video_directory / "v1.csv").rename(video_directory / "hidden")
    assert "no longer exists" in get_ingest_error(source, store_path)
    (video_directory / "hidden").rename(video_directory / "v1.csv")
    ingest(source, store_path)
    assert len(read_labels(store_path)) == 3


@pytest.mark.parametrize("manifest_names", [["train.csv", "test.csv"], ["test.csv", "train.csv"]])
def test_ingest_replaces_moved_sources_that_share_video(
    video_directory, split_store_path, manifest_names
):
    expected = read_labels(split_store_path)
    moved_directory = shutil.move(video_directory, video_directory.parent / "moved")
    for manifest_name in manifest_names:
        assert ingest(moved_directory / manifest_name, split_store_path).replaced == [
            str(video_directory / manifest_name)
        ]
        assert read_labels(split_store_path) == expected


def test_ingest_of_moved_edited_source_conflicts_only_with_old_version(
    video_directory, split_store_path
):
    moved_directory = shutil.move(video_directory, video_directory.parent / "moved")
    source = write_manifest(
        moved_directory / "train.csv", HEADER, "a.mp4,q1,edited", "b.mp4,q2,two"
    )
    assert "test.csv" not in get_ingest_error(source, split_store_path)
    ingest(source, split_store_path, replace="train.csv")
    assert [label[0] for label in read_labels(split_store_path)] == [
        "edited",
        "four",
        "three",
        "two",
    ]


def test_moved_source_keeps_unlisted_clips(video_directory, store_path):
    ingest(
        write_manifest(video_directory / "labels.csv", HEADER, "a.mp4,q,x", "b.mp4,q,y"), store_path
    )
    ingest(write_manifest(video_directory / "labels.csv", HEADER, "a.mp4,q,x"), store_path)
    report = ingest(
        shutil.move(video_directory, video_directory.parent / "moved") / "labels.csv", store_path
    )
    assert (len(report.replaced), report.unlisted, report.removed) == (1, 1, 0)


def test_conflict_for_moved_row_does_not_suggest_replace(video_directory, split_store_path):
    write_manifest(video_directory / "train.csv", HEADER, "a.mp4,q1,one")
    write_manifest(
        video_directory / "test.csv", HEADER, "a.mp4,q3,three", "c.mp4,q4,four", "b.mp4,q2,two"
    )
    error_message = get_ingest_error(video_directory / "test.csv", split_store_path)
    assert "train.csv, ingest that file again first" in error_message
    assert "--replace" not in error_message
    ingest(video_directory / "train.csv", split_store_path)
    assert ingest(video_directory / "test.csv", split_store_path).samples == {"test": 3}
    assert len(read_labels(split_store_path)) == 4


@pytest.mark.parametrize("replace", [(), "more.csv"])
def test_moved_source_inherits_split_option(video_directory, store_path, replace):
    ingest(
        write_manifest(video_directory / "more.csv", HEADER, "a.mp4,q,x"), store_path, split="test"
    )
    moved_directory = shutil.move(video_directory, video_directory.parent / "moved")
    assert ingest(moved_directory / "more.csv", store_path, replace=replace).replaced == [
        str(video_directory / "more.csv")
    ]
    ingest(moved_directory / "more.csv", store_path)
    assert read_labels(store_path) == [("x", "test", "rg")]


@pytest.mark.parametrize(
    ("manifest_name", "header", "manifest_row", "expected_split"),
    [
        ("v2.csv", HEADER, "a.mp4,q,y", "test"),
        ("train.csv", HEADER, "a.mp4,q,y", "train"),
        ("v2.csv", f"{HEADER},split", "a.mp4,q,y,train", "train"),
    ],
)
@pytest.mark.parametrize("split", [None, "test"])
def test_replacement_inherits_split_unless_specified(
    video_directory, store_path, split, manifest_name, header, manifest_row, expected_split
):
    ingest(
        write_manifest(video_directory / "test.csv", HEADER, "a.mp4,q,x"), store_path, split=split
    )
    ingest(
        write_manifest(video_directory / manifest_name, header, manifest_row),
        store_path,
        replace="test.csv",
    )
    assert read_labels(store_path) == [("y", expected_split, "rg")]


def test_ingest_rejects_missing_split_column(video_directory, store_path):
    manifest_rows = ["a.mp4,q,x,train", "b.mp4,q,y,test"]
    ingest(
        source := write_manifest(video_directory / "labels.csv", f"{HEADER},split", *manifest_rows),
        store_path,
    )
    write_manifest(source, f"{HEADER},fold", *manifest_rows)
    assert "splits test, train" in get_ingest_error(source, store_path)
    assert ingest(source, store_path, split="train").samples == {"train": 2}


def test_ingest_rejects_copy_of_existing_source(video_directory, store_path):
    ingest(write_manifest(video_directory / "labels.csv", HEADER, "a.mp4,q,alice"), store_path)
    copied_manifest = (
        shutil.copytree(video_directory, video_directory.parent / "bob") / "labels.csv"
    )
    assert "--add" in get_ingest_error(copied_manifest, store_path)
    ingest(copied_manifest, store_path, add=True)
    ingest(write_manifest(copied_manifest, HEADER, "a.mp4,q,bob"), store_path)
    assert [answer for answer, _, _ in read_labels(store_path)] == ["alice", "bob"]


@pytest.mark.parametrize("column_names", ["caption,prompt,label", "title,prompt,label"])
def test_ingest_rejects_renamed_label_columns(video_directory, store_path, column_names):
    source = write_manifest(
        video_directory / "labels.csv", "video,caption,question,answer", "a.mp4,c,q,x"
    )
    ingest(source, store_path)
    write_manifest(source, f"video,{column_names}", "a.mp4,c,q,x")
    assert "`prompt`, `label`, but no" in get_ingest_error(source, store_path)
    other_manifest = write_manifest(video_directory / "v2.csv", "video,prompt,label", "a.mp4,q,x")
    assert "`prompt`, `label`, but no" in get_ingest_error(
        other_manifest, store_path, replace=source
    )
    ingest(source, store_path, replace=source)
    assert len(Store.open(store_path).samples(kind="qa")) == 0
