"""`evaluate` and `compare`, locally and on Ray, against direct calls to the same model."""

import json
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

from support.stores import make_store, write_color_video
from vidray.errors import StoreError
from vidray.models.encoders import load_encoder
from vidray.models.export import export_model
from vidray.models.sevit.config import SevitConfig
from vidray.models.sevit.model import Sevit
from vidray.retrieval.frame_index import FaissIndex
from vidray.schema import FrameSettings, Sample, convert_table_to_samples
from vidray.tasks import get_task_class
from vidray_pipelines.compare.run import compare
from vidray_pipelines.evaluate import evaluate
from vidray_pipelines.index.build import ensure_index
from vidray_pipelines.tracking import get_tracking_uri

pytestmark = pytest.mark.usefixtures("cluster", "local_execution")


@pytest.fixture(scope="module")
def sevit_model(blip_directory, clip_directory):
    config = SevitConfig(generator=blip_directory, retriever=clip_directory, max_output_tokens=4)
    return Sevit(config, trainable=True).eval()


@pytest.fixture(scope="module")
def export_directory(sevit_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    export_model(sevit_model, FrameSettings(), directory)
    return directory


def read_predictions(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("workers", [None, 2])
def test_evaluate_predicts_each_sample_once(
    solid_color_store, sevit_model, export_directory, clip_directory, workers
):
    result = evaluate(solid_color_store.location, "qa", model=export_directory, workers=workers)
    task = get_task_class("qa")(solid_color_store, "test", sevit_model.config)
    frame_index = FaissIndex(ensure_index(solid_color_store, clip_directory).read_vectors())
    batch = task.collate_batch(convert_table_to_samples(task.select_examples()))
    expected_predictions = task.predict_batch(sevit_model, batch.attach_index(frame_index))
    assert result.count == len(expected_predictions) == 18
    assert [(line["id"], line["prediction"]) for line in read_predictions(result.predictions)] == [
        (line["id"], line["prediction"]) for line in expected_predictions
    ]
    mlflow_run = MlflowClient(get_tracking_uri()).get_run(result.run_id)
    assert mlflow_run.data.metrics == result.metrics


def test_evaluate_retrieval_ranks_all_clips_of_split(solid_color_store, clip_directory):
    result = evaluate(solid_color_store.location, "retrieval", model=clip_directory, limit=6)
    vectors_by_clip = {
        clip_vectors.clip: clip_vectors.vectors.astype(np.float32)
        for clip_vectors in ensure_index(solid_color_store, clip_directory).read_vectors()
        if clip_vectors.clip.startswith("test")
    }
    encoder, ranks = load_encoder(clip_directory), []
    for prediction in read_predictions(result.predictions):
        query_vector = encoder.embed_texts([prediction["text"]])[0]
        ranked_clip_ids = sorted(
            vectors_by_clip, key=lambda clip_id: -(vectors_by_clip[clip_id] @ query_vector).max()
        )
        ranks.append(ranked_clip_ids.index(prediction["clip"]) + 1)
    assert result.count == len(ranks) == 6
    assert result.metrics["median_rank"] == np.median(ranks)
    assert result.metrics["r5"] == pytest.approx(100 * np.mean(np.array(ranks) <= 5))


def test_evaluate_rejects_store_with_other_frame_settings(solid_color_store, sevit_model, tmp_path):
    export_model(sevit_model, FrameSettings(fps=0.5), tmp_path)
    with pytest.raises(StoreError, match=r"fps=0\.5"):
        evaluate(solid_color_store.location, "qa", model=tmp_path)


def test_compare_reports_every_selector_on_the_same_questions(solid_color_store, export_directory):
    result = compare(solid_color_store.location, task="choice", model=export_directory, k=2)
    rows_by_selector = {
        selector_result.selector: selector_result for selector_result in result.results
    }
    assert list(rows_by_selector) == ["none", "uniform", "topk", "mmr", "quantile"]
    for selector, selector_result in rows_by_selector.items():
        predictions = read_predictions(selector_result.predictions)
        assert len(predictions) == result.count == 9
        assert {len(prediction["evidence"]) for prediction in predictions} == {
            0 if selector == "none" else 2
        }
        expected_accuracy = np.mean(
            [prediction["prediction"] in prediction["answers"] for prediction in predictions]
        )
        assert selector_result.accuracy.value == pytest.approx(100 * expected_accuracy)
        assert selector_result.by_length == {"under_15s": pytest.approx(100 * expected_accuracy)}
        assert selector_result.gain.value == pytest.approx(
            selector_result.accuracy.value - rows_by_selector["uniform"].accuracy.value
        )
        assert selector_result.latency_seconds > 0
    artifact_paths = {
        file.path for file in MlflowClient(get_tracking_uri()).list_artifacts(result.run_id)
    }
    assert artifact_paths == {"comparison.json", "comparison.md", "comparison.png"}


def test_compare_on_ray_counts_overlong_question_as_wrong(export_directory, tmp_path):
    video_paths = {name: write_color_video(tmp_path / f"{name}.mp4", name) for name in ("rg", "gb")}
    questions = {"short": "which?", "long": "a " * 600}
    samples = [
        Sample(f"{clip_id}-{name}", clip_id, "choice", "test", text, ["red"], ["red", "blue"])
        for clip_id in video_paths
        for name, text in questions.items()
    ]
    store = make_store(tmp_path / "store", video_paths, samples)
    result = compare(store.location, task="choice", model=export_directory, k=2, workers=1)
    logged_metrics = MlflowClient(get_tracking_uri()).get_run(result.run_id).data.metrics
    for selector_result in result.results:
        assert set(selector_result.failures) == {"rg-long", "gb-long"}
        correct_count = sum(
            prediction["prediction"] == "red"
            for prediction in read_predictions(selector_result.predictions)
        )
        assert selector_result.accuracy.value == pytest.approx(100 * correct_count / 4)
        assert logged_metrics[f"failed_samples/{selector_result.selector}"] == 2
        assert selector_result.latency_seconds > 0
