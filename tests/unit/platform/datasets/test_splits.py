import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.command import run_command
from support.sources import build_tar_shard, read_source, select_fields
from vidray.datasets.splits import AmbiguousSplitError, SplitResolver
from vidray.errors import DatasetError


def write_manifest(path, split_values=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if split_values is None:
        path.write_text("video,caption\na.mp4,a dog\n")
    else:
        path.write_text(
            "video,caption,split\n" + "".join(f"a.mp4,x,{value}\n" for value in split_values)
        )
    return path


def write_shard(path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    members = {"0.jpg": b"x", "0.txt": b"a dog", "0.json": json.dumps(metadata or {}).encode()}
    path.write_bytes(build_tar_shard(members))
    return path


def read_splits(source, **options):
    return select_fields(read_source(source, **options), "split")


@pytest.mark.parametrize(
    ("expected_split", "file_names"),
    [
        ("test", "test.csv Test.CSV qa_test.csv QATest.csv testset.csv test2.csv test_test.csv"),
        ("test", "labels.test.csv TESTING.tsv train/test.csv test/test.csv"),
        ("test", "tests.csv testqa.csv qatest.csv testlabels.csv testdataset.csv"),
        ("train", "contests.csv testimony.csv devs.csv dev/data/labels.csv train/qa/labels.csv"),
        ("val", "val.csv validation-00000-of-00002.csv dev.csv val2017.csv minival.csv"),
        ("train", "train.csv test/train.csv train/labels.csv test_run/labels.csv"),
        ("train", "contest.csv latest.csv interval.csv device.csv values.csv retrieval.csv"),
        ("train", "pretrain.csv invalid.csv testé.csv test/project/labels.csv"),
    ],
)
def test_resolver_infers_split_from_file_name(tmp_path, expected_split, file_names):
    actual_splits = {
        file_name: read_splits(write_manifest(tmp_path / file_name))
        for file_name in file_names.split()
    }
    assert actual_splits == {file_name: [expected_split] for file_name in file_names.split()}


def test_resolver_infers_split_from_file_name_in_every_format(tmp_path):
    dataframe = pd.DataFrame({"video": ["a.mp4"], "caption": ["a dog"]})
    dataframe.to_parquet(tmp_path / "test-00000.parquet")
    dataframe.to_json(tmp_path / "test.jsonl", orient="records", lines=True)
    dataframe.to_json(tmp_path / "test.json", orient="records")
    dataframe.to_csv(tmp_path / "test.csv.gz")
    write_shard(tmp_path / "cc-test-0000.tar")
    assert [read_splits(path) for path in tmp_path.iterdir()] == [["test"]] * 5


@pytest.mark.parametrize(
    "file_name",
    [
        *("train_val.csv", "trainval.csv", "test-dev.csv", "eval.csv", "held_out.csv"),
        *("not_test.csv", "test/labels.csv", "Val2017/labels.csv", "split=test/part-0.csv"),
        *("test/qa/labels.csv", "val/annotations/video_qa/labels.csv"),
    ],
)
def test_resolver_requires_split_option_or_column_for_ambiguous_path(tmp_path, file_name):
    path = write_manifest(tmp_path / file_name)
    with pytest.raises(AmbiguousSplitError, match=r"line 2.*--split"):
        read_splits(path)
    assert read_splits(path, split="Validation") == ["val"]
    assert read_splits(write_manifest(path, ["train", "test"])) == ["train", "test"]
    path.write_text("video\na.mp4\n")
    assert read_splits(path) == [None]


def test_split_option_overrides_file_name(tmp_path):
    assert read_splits(write_manifest(tmp_path / "test.csv"), split="train") == ["train"]


@pytest.mark.parametrize(
    ("file_name", "split_values", "expected_splits"),
    [
        ("test.csv", ["train", "val"], ["train", "val"]),
        ("test.csv", ["", "Testing", ""], ["test", "test", "test"]),
        ("train.csv", ["", "val"], ["train", "val"]),
        ("labels.csv", ["test", ""], ["test", "train"]),
    ],
)
def test_split_column_takes_precedence_over_file_name(
    tmp_path, file_name, split_values, expected_splits
):
    assert read_splits(write_manifest(tmp_path / file_name, split_values)) == expected_splits


@pytest.mark.parametrize("split_values", [["", "val"], ["val", ""]])
def test_resolver_rejects_empty_cell_when_column_contradicts_file_name(tmp_path, split_values):
    with pytest.raises(AmbiguousSplitError, match="named for test but has samples of 'val'"):
        read_splits(write_manifest(tmp_path / "test.csv", split_values))


def test_split_option_rejects_contradicting_column(tmp_path):
    path = write_manifest(tmp_path / "labels.csv", ["test", ""])
    assert read_splits(path, split="test") == ["test", "test"]
    with pytest.raises(DatasetError, match=r"line 2: `split` is 'test'.*--split val"):
        read_splits(path, split="val")


def test_open_source_rejects_inapplicable_or_blank_split_option(tmp_path):
    (tmp_path / "a.mp4").touch()
    with pytest.raises(DatasetError, match="has none"):
        read_splits(tmp_path, split="test")
    with pytest.raises(DatasetError, match="cannot be combined with --dataset"):
        read_splits(tmp_path, split="test", dataset="msvd")
    with pytest.raises(DatasetError, match="must be a name"):
        read_splits(write_manifest(tmp_path / "labels.csv"), split=" ")


def test_score_accepts_split_option_for_ambiguous_manifest(tmp_path):
    (tmp_path / "eval.csv").write_text("video,question,answer\na.mp4,Who?,a dog\n")
    (tmp_path / "p.json").write_text('{"eval.csv:1": "a dog"}')
    command = "score", tmp_path / "p.json", tmp_path / "eval.csv", "--json"
    assert "--split" in run_command(*command)[0]
    assert json.loads(run_command(*command, "--split", "val")[1])["split"] == "val"


def test_directory_reader_resolves_split_per_shard(tmp_path):
    write_shard(tmp_path / "0.tar")
    write_shard(tmp_path / "test-0.tar")
    write_shard(tmp_path / "test-1.tar", {"split": "dev"})
    assert read_splits(tmp_path) == ["train", "test", "val"]
    with pytest.raises(DatasetError, match="contradicts --split test"):
        read_splits(tmp_path, split="test")


def test_shard_in_split_directory_requires_split_option(tmp_path):
    shard_path = write_shard(tmp_path / "test/0.tar")
    for source in (shard_path, shard_path.parent, tmp_path):
        with pytest.raises(AmbiguousSplitError, match="directory 'test'"):
            read_splits(source)
        assert read_splits(source, split="test") == ["test"]


@settings(max_examples=200, derandomize=True)
@given(
    st.lists(st.sampled_from(["train", "val", "test", "latest", "qa", "v2", "0001"]), min_size=1),
    st.sampled_from("_-. "),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_resolver_infers_split_from_generated_file_names(words, separator, case_converter):
    resolver = SplitResolver(case_converter(separator.join(words)) + ".csv", [], None)
    splits = set(words) & {"train", "val", "test"} or {"train"}
    if len(splits) > 1:
        with pytest.raises(AmbiguousSplitError):
            resolver.resolve_split("", "line 2")
    else:
        assert {resolver.resolve_split("", "line 2")} == splits
