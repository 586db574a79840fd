"""The dataset readers on excerpts of official annotation files and on a real manifest."""

import json
import shutil
from collections import Counter

import pandas as pd
import pytest

from support.sources import read_source, select_fields


@pytest.fixture
def excerpt_reader(real_data_directory):
    def read_excerpt(dataset, benchmark, split):
        directory = real_data_directory / "formats" / dataset
        rows = read_source(real_data_directory / "unshrunk", dataset=dataset, annotations=directory)
        return [row for row in rows if (row["benchmark"], row["split"]) == (benchmark, split)]

    return read_excerpt


@pytest.mark.parametrize(
    ("dataset", "expected_counts"),
    [
        ("msrvtt", {"caption": 6000, "1ka": 300, "qa": 7297, "mc": 291}),
        ("msvd", {"caption": 1429, "qa": 851}),
    ],
)
def test_benchmarks_of_one_dataset_share_videos(real_data_directory, dataset, expected_counts):
    video_directory = real_data_directory / dataset / "videos"
    rows = read_source(
        video_directory, dataset=dataset, annotations=real_data_directory / dataset / "annotations"
    )
    assert Counter(row["benchmark"].partition("-")[2] for row in rows) == expected_counts
    assert set(select_fields(rows, "clip", "uri", "problem")) == {
        (path.stem, str(path), None) for path in video_directory.iterdir()
    }


def test_msrvtt_official_questions_match_clipbert_copy(
    excerpt_reader, real_data_directory, tmp_path
):
    shutil.copy(real_data_directory / "formats/msrvtt/msrvtt_qa_val.jsonl", tmp_path)
    field_names = ("clip", "text", "answers")
    clipbert_rows = select_fields(read_source(tmp_path, dataset="msrvtt"), *field_names)
    # The two excerpts have the same order only in their first rows, so compare 20 rows.
    assert (
        select_fields(excerpt_reader("msrvtt", "msrvtt-qa", "val"), *field_names)[:20]
        == clipbert_rows[:20]
    )


def test_tgif_reader_matches_pandas(excerpt_reader, real_data_directory):
    for task in ("action", "transition"):
        dataframe = pd.read_csv(
            real_data_directory / f"formats/tgif/Test_{task}_question.csv", sep="\t"
        )
        assert select_fields(excerpt_reader("tgif", f"tgif-{task}", "test"), "clip", "answers") == [
            (row["gif_name"], [row[f"a{row['answer'] + 1}"]]) for _, row in dataframe.iterrows()
        ]
    first_row = excerpt_reader("tgif", "tgif-frame", "test")[0]
    assert (first_row["answers"], first_row["group"]) == (["cookie"], "object")


def test_didemo_reader_yields_one_paragraph_per_video(excerpt_reader, real_data_directory):
    rows = excerpt_reader("didemo", "didemo", "val")
    assert len(rows) == 15
    for annotation in json.loads(
        (real_data_directory / "formats/didemo/val_data.json").read_text()
    ):
        [row] = [row for row in rows if annotation["video"].startswith(row["clip"] + ".")]
        assert annotation["description"].strip() in row["text"]


def test_cc3m_reader_matches_pandas(excerpt_reader, real_data_directory):
    path = real_data_directory / "formats/cc3m/Validation_GCC-1.1.0-Validation.tsv"
    dataframe = pd.read_csv(path, sep="\t", header=None, quoting=3)
    assert select_fields(excerpt_reader("cc3m", "cc3m", "val"), "text", "uri") == list(
        map(tuple, dataframe.values)
    )


def test_activitynet_reader_joins_questions_and_answers(excerpt_reader):
    assert select_fields(
        excerpt_reader("activitynet", "activitynet-qa", "val"), "clip", "text", "answers"
    )[0] == (
        "v_TIEzvhv6xaI",
        "is the no.3 athlete playing indoor",
        ["yes"],
    )


def test_nextqa_atp_hard_rows_match_published_list(real_data_directory, tmp_path):
    directory = real_data_directory / "formats/nextqa"
    shutil.copy(directory / "val.csv", tmp_path)
    shutil.copy(directory / "rebuilt/atp-hard-ct4.txt", tmp_path)
    atp_hard_rows = [
        row for row in read_source(tmp_path, dataset="nextqa") if "hard" in row["benchmark"]
    ]
    expected_rows = pd.read_csv(directory / "nextqa-atphard.csv")[: len(atp_hard_rows)]
    assert select_fields(atp_hard_rows, "text", "answers") == [
        (row["question"], [row[f"a{row['answer']}"]]) for _, row in expected_rows.iterrows()
    ]


def test_manifest_reader_matches_pandas(real_data_directory):
    path = real_data_directory / "msrvtt/questions.csv"
    dataframe = pd.read_csv(path, dtype=str, keep_default_na=False)
    assert select_fields(read_source(path), "clip", "text", "answers", "split") == [
        (row.video, row.question, [row.answer], row.split) for row in dataframe.itertuples()
    ]
