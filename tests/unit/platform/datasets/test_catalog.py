import sys
from types import SimpleNamespace

import pytest

from support.sources import read_source, select_fields
from vidray.datasets import catalog
from vidray.datasets.catalog import select_benchmark
from vidray.datasets.entries import Entry
from vidray.errors import DatasetError
from vidray.metrics import answer_credit
from vidray.schema import Sample


def test_catalog_entry_enables_listing_reading_and_scoring(monkeypatch, tmp_path):
    def read_questions(file):
        yield Entry("v").to_sample(file.split, "qa", file.split, "who?", ["me"])

    benchmark = catalog.Benchmark(
        "toy", "qa", "toy.read_questions", ("{train,dev,hidden}.json",), videos="<id>.mp4", votes=4
    )
    module = SimpleNamespace(read_questions=read_questions)
    monkeypatch.setitem(sys.modules, "vidray.datasets.benchmarks.toy", module)
    monkeypatch.setattr(catalog, "BENCHMARKS", (*catalog.BENCHMARKS, benchmark))
    for split_name in ("train", "dev", "hidden"):
        (tmp_path / f"{split_name}.json").touch()
    rows = read_source(tmp_path, dataset="toy")
    assert select_fields(rows, "split") == ["train", "val", "hidden"]
    assert "<id>.mp4" in rows[0]["problem"]
    assert catalog.list_datasets()[-1] == catalog.Dataset("toy", "<id>.mp4", [benchmark])
    assert answer_credit(Sample("q", "v", "qa", "val", "", ["me"], benchmark="toy"), "me") == 0.25


@pytest.mark.parametrize(
    ("task", "tags", "requested_name", "expected_tag"),
    [
        ("retrieval", ["msrvtt-caption", "msrvtt-1ka"], None, "msrvtt-1ka"),
        ("caption", ["msrvtt-caption", "msrvtt-1ka"], None, "msrvtt-caption"),
        ("retrieval", ["msrvtt-caption"], None, "msrvtt-caption"),
        ("choice", ["nextqa", "nextqa-atp-hard"], None, "nextqa"),
        ("choice", ["nextqa", "nextqa-atp-hard"], "nextqa-atp-hard", "nextqa-atp-hard"),
        ("qa", [""], None, ""),
        ("qa", ["", "msvd-qa"], "own", ""),
        ("qa", [], None, None),
    ],
)
def test_select_benchmark_returns_default_or_requested_tag(
    task, tags, requested_name, expected_tag
):
    assert select_benchmark(task, tags, requested_name) == expected_tag


@pytest.mark.parametrize("requested_name", [None, "tgif"])
def test_select_benchmark_error_lists_choices(requested_name):
    with pytest.raises(DatasetError, match="own, tgif-action") as error:
        select_benchmark("choice", ["tgif-action", ""], requested_name)
    assert "--benchmark NAME" in str(error.value)


def test_select_benchmark_has_no_default_for_pretraining():
    with pytest.raises(DatasetError, match="own, webvid"):
        select_benchmark("pretrain", ["webvid", ""], None)
