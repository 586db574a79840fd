"""`evaluate` with samples that fail."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from support.labelled_stores import build_question, write_store
from vidray.errors import ModelError, StoreError
from vidray.models.sevit.model import Sevit
from vidray.schema import Answer
from vidray.store import Store
from vidray_pipelines.evaluate import evaluate
from vidray_pipelines.tracking.client import create_client

CLIP_IDS = ["bb", "gg", "rr"]


@pytest.fixture(autouse=True)
def local_execution(monkeypatch):
    monkeypatch.setattr("vidray_pipelines.cluster.connection.is_ray_available", lambda: False)


@pytest.fixture(scope="module")
def question_store(tmp_path_factory):
    """90 questions, whose text is their id and whose answer is "red"."""
    samples = [
        replace(
            build_question(clip_id, "test", f"{clip_id}{index:02d}"), id=f"{clip_id}{index:02d}"
        )
        for clip_id in CLIP_IDS
        for index in range(30)
    ]
    return write_store(tmp_path_factory.mktemp("failures"), samples)


def patch_model_answers(monkeypatch, should_fail, error):
    """Make the model answer "red", or raise `error` if `should_fail(question)` for any request."""

    def generate_answers(model, requests, frame_source, crops=None):
        if any(should_fail(request.prompt.text) for request in requests):
            raise error
        return [Answer("red", []) for _ in requests]

    monkeypatch.setattr(Sevit, "generate_answers", generate_answers)


def read_predictions(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_evaluate_isolates_failure_of_overlong_question(tmp_path, sevit_export):
    samples = [build_question(clip_id, "test") for clip_id in CLIP_IDS]
    baseline_result = evaluate(write_store(tmp_path, samples).location, "qa", model=sevit_export)
    overlong_store = write_store(tmp_path, [*samples, build_question("gb", "test", "a " * 600)])
    result = evaluate(overlong_store.location, "qa", model=sevit_export)
    predictions = {
        prediction["id"]: prediction["prediction"]
        for prediction in read_predictions(result.predictions)
    }
    assert predictions.pop("test-gb") == ""
    assert predictions == {
        prediction["id"]: prediction["prediction"]
        for prediction in read_predictions(baseline_result.predictions)
    }
    assert (list(result.failures), baseline_result.failures) == (["test-gb"], {})


def test_evaluate_reports_failed_sample_and_scores_it_as_incorrect(
    question_store, sevit_export, monkeypatch, capsys
):
    patch_model_answers(monkeypatch, {"bb07", "rr29"}.__contains__, ModelError("refused"))
    result = evaluate(question_store.location, "qa", model=sevit_export)
    assert result.failures == {"bb07": "refused", "rr29": "refused"}
    assert (result.count, result.metrics["failed_samples"]) == (90, 2)
    assert result.metrics["accuracy"] == pytest.approx(100 * 88 / 90)
    assert [
        prediction["id"]
        for prediction in read_predictions(result.predictions)
        if "error" in prediction
    ] == ["bb07", "rr29"]
    assert "bb07: refused" in capsys.readouterr().err
    client = create_client()
    assert client.get_run(result.run_id).data.metrics["failed_samples"] == 2
    artifact_path = Path(client.download_artifacts(result.run_id, "failed-samples.json"))
    assert json.loads(artifact_path.read_text()) == result.failures


def test_evaluate_fails_only_samples_of_unreadable_clip(question_store, sevit_export, monkeypatch):
    evaluate(question_store.location, "qa", model=sevit_export, limit=1)
    read_frames = Store.frames

    def read_frames_or_fail(store, clip_id, *arguments):
        if clip_id == "gg":
            raise StoreError("gg is corrupt")
        return read_frames(store, clip_id, *arguments)

    monkeypatch.setattr(Store, "frames", read_frames_or_fail)
    patch_model_answers(monkeypatch, lambda text: False, None)
    result = evaluate(question_store.location, "qa", model=sevit_export)
    assert set(result.failures) == {f"gg{index:02d}" for index in range(30)}
    assert result.metrics["accuracy"] == pytest.approx(100 * 60 / 90)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(143), MemoryError()])
def test_evaluate_saves_finished_predictions_after_fatal_error(
    question_store, sevit_export, monkeypatch, capsys, error
):
    patch_model_answers(monkeypatch, "gg10".__eq__, error)
    with pytest.raises(type(error)):
        evaluate(question_store.location, "qa", model=sevit_export)
    path = Path(capsys.readouterr().err.split("The 32 finished predictions are in ")[1].strip())
    assert [prediction["prediction"] for prediction in read_predictions(path)] == ["red"] * 32
    assert [file.path for file in create_client().list_artifacts(path.parent.name)] == [path.name]


@pytest.mark.parametrize(
    ("limit", "expected_message"), [(5, "All 5 samples"), (None, "64 consecutive")]
)
def test_evaluate_raises_when_every_sample_fails(
    question_store, sevit_export, monkeypatch, limit, expected_message
):
    patch_model_answers(monkeypatch, lambda text: True, ModelError("cannot connect"))
    with pytest.raises(ModelError, match=f"(?s){expected_message}.*cannot connect"):
        evaluate(question_store.location, "qa", model=sevit_export, limit=limit)
