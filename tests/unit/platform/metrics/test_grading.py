import json

import pytest
from typer.testing import CliRunner

from support.stores import make_store
from support.videos import write_video
from vidray.datasets.catalog import BENCHMARKS
from vidray.errors import DatasetError
from vidray.metrics import score_captions
from vidray.metrics.grading import grade
from vidray.schema import Sample
from vidray_jobs.commands.datasets import app

SAMPLES = [
    Sample("q1", "a", "qa", "test", "what?", ["cat"]),
    Sample("q2", "b", "qa", "test", "who?", ["dog"]),
    Sample("q3", "b", "qa", "train", "who?", ["dog"]),
    Sample("m1", "a", "choice", "test", "how many?", ["0"], ["1", "0"]),
    Sample("c1", "a", "caption", "test", "a cat sits on a mat"),
    Sample("c2", "a", "caption", "test", "a cat sleeps"),
    Sample("c3", "b", "caption", "test", "a dog runs in a park"),
]


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grading")
    clips = {name: directory / f"{name}.mp4" for name in "ab"}
    write_video(clips["a"], [(255, 0, 0)])
    write_video(clips["b"], [(0, 0, 255)])
    make_store(directory / "store", clips, SAMPLES)
    return str(directory / "store")


@pytest.fixture
def predictions_writer(tmp_path):
    def write_predictions(*lines):
        rows = [
            line if isinstance(line, dict) else {"id": line[0], "prediction": line[1]}
            for line in lines
        ]
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / "p.jsonl")

    return write_predictions


def test_grade_infers_task_and_split_from_ids(store_path, predictions_writer):
    evaluate_row = {"id": "q2", "clip": "b", "text": "who?", "prediction": "cat"}
    result = grade(predictions_writer(evaluate_row, ("q1", "cat")), store_path)
    assert (result.task, result.split, result.count) == ("qa", "test", 2)
    assert result.metrics["accuracy"] == result.metrics["accuracy/length/under_15s"] == 50


def test_grade_accepts_option_text_or_index(store_path, predictions_writer):
    scores = [
        grade(predictions_writer(("m1", prediction)), store_path).metrics["accuracy"]
        for prediction in ("0", 0, 1)
    ]
    assert scores == [100, 0, 100]


def test_grade_uses_all_captions_of_clip_as_references(store_path, predictions_writer):
    references = [["a cat sits on a mat", "a cat sleeps"], ["a dog runs in a park"]]
    result = grade(predictions_writer(("b", "a dog runs in"), ("a", "a cat sleeps")), store_path)
    assert result.metrics == score_captions(references, ["a cat sleeps", "a dog runs in"])


def test_grade_scores_retrieval_from_saved_ranks(store_path, predictions_writer):
    ranks = {"c1": (0, 0), "c2": (0, 1), "c3": (1, 0)}
    lines = [
        {"id": sample_id, "above": higher_count, "tied": tied_count}
        for sample_id, (higher_count, tied_count) in ranks.items()
    ]
    result = grade(predictions_writer(*lines), store_path)
    assert (result.task, result.metrics["r1"]) == ("retrieval", 50)


def test_grade_counts_missing_and_unmatched_ids(store_path, predictions_writer):
    result = grade(predictions_writer(("q1", "cat"), ("q9", "cat")), store_path, partial=True)
    assert (result.count, result.missing, result.unmatched) == (1, 1, 1)


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [
        ([], "contains no predictions"),
        ([("q1", "cat")], "1 of the 2 items .* 'q2'"),
        ([("q1", "cat"), ("q1", "dog")], "line 2: q1 was already predicted at line 1"),
        ([("q9", "cat")], "No id"),
        ([("q1", "cat"), ("q3", "dog")], "test, train. Name one of those with --split"),
        ([("q1", "cat"), ("m1", "0")], "--task"),
        ([("m1", "two")], "not among the options"),
        ([{"id": "q3", "text": "what?", "prediction": "dog"}], r"made for 'what\?'.*'who\?'"),
        ([{"id": "q3", "clip": "a", "prediction": "dog"}], "made for 'a'.*'b'"),
        ([{"id": "q3", "output": "dog"}], "one of the fields prediction"),
    ],
)
def test_grade_rejects_invalid_predictions(store_path, predictions_writer, lines, expected_message):
    with pytest.raises(DatasetError, match=expected_message):
        grade(predictions_writer(*lines), store_path)


def test_datasets_and_score_commands_print_text_and_json(tmp_path, predictions_writer):
    def run_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    listing_text = run_command("datasets")
    assert all(
        benchmark.name in listing_text and benchmark.files[0] in listing_text
        for benchmark in BENCHMARKS
    )
    datasets = json.loads(run_command("datasets", "--json"))["datasets"]
    assert sum(len(dataset["benchmarks"]) for dataset in datasets) == len(BENCHMARKS)

    (tmp_path / "m.csv").write_text("video,question,answer\nx.mp4,Who?,me\n")
    arguments = ("score", predictions_writer(("m.csv:1", "Me")), tmp_path / "m.csv")
    assert "100.00" in run_command(*arguments)
    assert json.loads(run_command(*arguments, "--json"))["metrics"]["accuracy"] == 100
