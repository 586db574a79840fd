"""`train` with real DeepSpeed and MLflow, on tiny models.

Three runs use Ray Train: one gets SIGTERM, one has two workers, and one raises in its worker.
"""

import json
import os
import signal
from dataclasses import replace
from operator import mul
from pathlib import Path
from unittest.mock import patch

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from mlflow import MlflowClient
from PIL import Image
from safetensors.torch import load_file

import vidray
from support.colours import COLOURS, QUESTIONS
from support.training_workers import train_in_process
from vidray.errors import ModelError
from vidray.models.export import read_spec
from vidray.models.registry import load_model
from vidray.retrieval.frame_index import FaissIndex
from vidray.schema import convert_table_to_samples
from vidray.tasks import get_task_class
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.evaluate import evaluate
from vidray_pipelines.index.build import ensure_index
from vidray_pipelines.tracking import Run, get_tracking_uri, resolve_model
from vidray_pipelines.tracking.client import TrackingError
from vidray_pipelines.train import launch, run
from vidray_pipelines.train.plan import TrainingPlan
from vidray_pipelines.train.recorder import Recorder
from vidray_pipelines.train.run import dry_run, train
from vidray_pipelines.train.schedule import SampleSource, Schedule

CHAMPION_OVERRIDES = ["epochs=6", "engine.precision=bf16", "micro_batch_size=2"]
CLIP_WEIGHTS_FILE = "open_clip_model.safetensors"


@pytest.fixture(scope="module")
def load_tiny_recipe(cluster, solid_color_store, blip_directory, clip_directory):
    default_overrides = [
        f"store={solid_color_store.location}",
        "optimizer.learning_rate=5e-3",
        "workers=1",
    ]
    default_overrides += [f"model.generator={blip_directory}", f"model.retriever={clip_directory}"]
    default_overrides += ["batch_size=4", "model.max_output_tokens=5"]
    return lambda name, *overrides: load_recipe(name, [*default_overrides, *overrides])


@pytest.fixture(scope="module")
def champion_recipe(load_tiny_recipe):
    return load_tiny_recipe("sevit-mar", *CHAMPION_OVERRIDES, "alias=champion")


@pytest.fixture(scope="module")
def terminated_run(champion_recipe):
    """The exit status and checkpoint metadata of a run that gets SIGTERM after its second step."""
    enqueue_report = Recorder.enqueue_report

    def send_sigterm(recorder, report):
        enqueue_report(recorder, report)
        if report.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with (
        patch.object(Recorder, "enqueue_report", send_sigterm),
        pytest.raises(SystemExit) as exit_info,
    ):
        train(champion_recipe)
    return exit_info.value.code, TrainingPlan.from_recipe(champion_recipe).directory.read_metadata()


@pytest.fixture(scope="module")
def champion_result(champion_recipe, terminated_run):
    with train_in_process():
        return train(champion_recipe)


def get_metric_values(run_id, metric_name):
    metric_points = MlflowClient(get_tracking_uri()).get_metric_history(run_id, metric_name)
    return [point.value for point in sorted(metric_points, key=lambda point: point.step)]


def test_trained_model_gives_same_answer_in_evaluate_and_ask(
    champion_result, solid_color_store, local_execution
):
    result = evaluate(solid_color_store.location, "qa", model="models:/sevit-mar@champion")
    assert (result.count, result.metrics["accuracy"]) == (18, 100)
    assert result.metrics["baseline/commonest_training_answer"] == pytest.approx(100 / 3)
    records = map(json.loads, Path(result.predictions).read_text().splitlines())
    record = next(record for record in records if record["id"] == "test-blue-2-qa0")
    video_path = Path(solid_color_store.location).parent / "test-blue-2.mp4"
    answer = vidray.ask(video_path, QUESTIONS[0], model=champion_result.model)
    assert answer.text == record["prediction"] == "blue"
    for evidence, expected_evidence in zip(answer.evidence, record["evidence"], strict=True):
        assert vars(evidence) == pytest.approx(expected_evidence, abs=1e-3)


def test_train_logs_recipe_metrics_and_best_model(champion_result, tmp_path):
    client, run_id = MlflowClient(get_tracking_uri()), champion_result.run_id
    mlflow_run = client.get_run(run_id)
    assert (mlflow_run.info.status, mlflow_run.data.params["model.train_k"]) == ("FINISHED", "5")
    path = Path(client.download_artifacts(run_id, "recipe.yaml", tmp_path))
    assert load_recipe(path).model_dump(mode="json") == yaml.safe_load(path.read_text())
    losses, accuracies = (get_metric_values(run_id, name) for name in ("loss", "val/accuracy"))
    assert (len(losses), len(accuracies)) == (30, 6)
    assert losses[-1] < losses[0] / 2
    assert champion_result.metrics["val/accuracy"] == max(accuracies)
    assert champion_result.metrics["best_epoch"] == accuracies.index(max(accuracies)) + 1
    for uri in (champion_result.model_uri, "models:/sevit-mar/latest", f"runs:/{run_id}/model"):
        assert resolve_model(uri) == champion_result.model
    with pytest.raises(ModelError, match="models:/sevit-mar@missing"):
        resolve_model("models:/sevit-mar@missing")


def test_train_logs_lineage_and_prediction_table(
    champion_result, solid_color_store, blip_directory
):
    run_data = MlflowClient(get_tracking_uri()).get_run(champion_result.run_id).data
    assert run_data.params["store_fingerprint"] == solid_color_store.fingerprint
    assert run_data.tags["vidray.parent.generator"] == blip_directory
    assert len(run_data.tags["vidray.source_digest"]) == 16
    throughputs = get_metric_values(champion_result.run_id, "samples_per_second")
    step_durations = get_metric_values(champion_result.run_id, "step_seconds")
    assert sum(map(mul, throughputs, step_durations)) == pytest.approx(6 * 18)
    artifact_directory = Path(champion_result.model).parent
    table = json.loads((artifact_directory / "sample-predictions.json").read_text())
    last_row = dict(zip(table["columns"], table["data"][-1], strict=True))
    assert (last_row["step"], last_row["prediction"]) == (30, last_row["expected"])
    pixels = np.asarray(Image.open(artifact_directory / last_row["frames"]["filepath"]))
    assert list(COLOURS)[pixels[10, 10].argmax()] == last_row["expected"]


def test_train_saves_current_step_on_sigterm_and_resumes_from_it(terminated_run, champion_result):
    exit_status, metadata = terminated_run
    assert (exit_status, metadata.run_id) == (143, champion_result.run_id)
    assert 2 <= metadata.step < 30
    assert get_metric_values(champion_result.run_id, "start/step") == [0, metadata.step]
    metric_points = MlflowClient(get_tracking_uri()).get_metric_history(
        champion_result.run_id, "loss"
    )
    assert sorted(point.step for point in metric_points) == list(range(1, 31))


def test_train_updates_text_tower_but_not_vision_tower(champion_result, clip_directory):
    initial_weights = load_file(Path(clip_directory, CLIP_WEIGHTS_FILE))
    weights = load_file(Path(champion_result.model, "retriever", CLIP_WEIGHTS_FILE))
    vision_names = [name for name in initial_weights if "visual" in name]
    assert all(torch.equal(initial_weights[name], weights[name]) for name in vision_names)
    initial_projection = initial_weights["text_projection"].bfloat16()
    assert not torch.equal(initial_projection, weights["text_projection"])


def test_registered_model_answers_through_pyfunc(champion_result, solid_color_store):
    video_path = str(Path(solid_color_store.location).parent / "test-red-1.mp4")
    table = pd.DataFrame(
        {"video": video_path, "question": QUESTIONS, "options": [None, ["red", "a"]]}
    )
    answers = mlflow.pyfunc.load_model(champion_result.model).predict(table)
    assert answers["answer"].tolist() == ["red", "red"]


def test_train_reuses_run_that_differs_only_in_operational_keys(load_tiny_recipe, champion_result):
    recipe = load_tiny_recipe("sevit-mar", *CHAMPION_OVERRIDES, "workers=2", "engine.offload=true")
    assert train(recipe, reuse=True) == replace(champion_result, reused=True)
    plans = [TrainingPlan.from_recipe(recipe.with_overrides(seed=seed)) for seed in (0, 1)]
    assert len({plan.identity.compute_key() for plan in plans}) == 2


def compute_reference_losses(recipe, store):
    """Yield the losses of `recipe` on `store` in plain torch, with one forward pass per batch."""
    task = get_task_class(recipe.task)(store, "train", recipe.model)
    frame_index = FaissIndex(ensure_index(store, recipe.model.retriever).read_vectors())
    model, samples = (
        load_model(recipe.model, trainable=True),
        convert_table_to_samples(task.load_samples()),
    )
    schedule = Schedule(recipe, [SampleSource(len(samples))], 1, recipe.batch_size)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 5e-3, weight_decay=0)
    lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.compute_lr_factor)
    for epoch in range(schedule.epoch_count):
        for micro_batch in schedule.iter_micro_batches(epoch, 0):
            batch = task.collate_batch(
                [samples[row_index] for row_index in micro_batch.row_indices]
            ).attach_index(frame_index)
            [loss] = task.compute_losses(model, batch, 0).values()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            lr_scheduler.step()
            yield loss.item()


@pytest.fixture(scope="module")
def fid_recipe(load_tiny_recipe):
    """A recipe whose `batch_size` is divisible by neither `micro_batch_size` nor two workers."""
    overrides = ["task=caption", "epochs=2", "batch_size=7", "micro_batch_size=3"]
    # `retriever_anchor` samples texts per micro-batch, which one forward pass cannot reproduce.
    overrides += ["engine.zero_stage=2", "optimizer.weight_decay=0", "model.retriever_anchor=0"]
    return load_tiny_recipe("sevit-fid", *overrides)


@pytest.fixture(scope="module")
def warm_up_recipe(fid_recipe):
    return fid_recipe.with_overrides(
        name="sevit-fid-warm-up", workers=2, model=fid_recipe.model.get_warm_up_config()
    )


@pytest.fixture(scope="module")
def warm_up_result(warm_up_recipe):
    """The result of a run that is registered by a second `train` call after an MLflow outage."""
    with (
        patch.object(Run, "log_points", side_effect=TrackingError("unreachable")),
        patch.object(run, "MLFLOW_TIMEOUT_SECONDS", 0),
        pytest.raises(TrackingError, match="Run the same command again"),
    ):
        train(warm_up_recipe)
    with patch.object(launch, "launch_job", side_effect=AssertionError("trained again")):
        return train(warm_up_recipe)


def test_two_workers_log_reference_losses_despite_mlflow_outage(
    warm_up_result, warm_up_recipe, solid_color_store
):
    assert warm_up_result.model_uri == "models:/sevit-fid-warm-up/1"
    expected_losses = list(compute_reference_losses(warm_up_recipe, solid_color_store))
    assert get_metric_values(warm_up_result.run_id, "loss") == pytest.approx(
        expected_losses, abs=2e-3
    )


def test_fusion_in_decoder_freezes_retriever_of_warm_up(fid_recipe, warm_up_result, clip_directory):
    with train_in_process():
        result = train(fid_recipe)
    tags = MlflowClient(get_tracking_uri()).get_run(result.run_id).data.tags
    assert tags["vidray.parent.warm_up"] == warm_up_result.model_uri
    config = read_spec(result.model).config
    assert config.fusion == "fid"
    assert "val/cider" in result.metrics
    initial_projection, warm_up_projection, final_projection = (
        load_file(Path(directory, CLIP_WEIGHTS_FILE))["text_projection"]
        for directory in (
            clip_directory,
            read_spec(warm_up_result.model).config.retriever,
            config.retriever,
        )
    )
    assert not torch.equal(initial_projection, warm_up_projection)
    assert torch.equal(warm_up_projection, final_projection)


def test_train_raises_original_error_of_ray_worker(load_tiny_recipe):
    recipe = load_tiny_recipe("sevit-mar", "name=diverges", "optimizer.learning_rate=1e30")
    with pytest.raises(
        ModelError, match=r"^The (loss|gradient) is .* step \d, on the samples train-"
    ):
        train(recipe)


def test_dry_run_gives_one_and_two_workers_same_micro_batches(load_tiny_recipe):
    summaries = [dry_run(load_tiny_recipe("sevit-mar", f"workers={count}")) for count in (1, 2)]
    assert [summary["resources"]["workers"] for summary in summaries] == [1, 2]
    work_summary = summaries[0]["work"]
    assert work_summary == summaries[1]["work"] | {"accumulation": 2}
    assert (work_summary["steps"], work_summary["micro_batch_size"]) == (25, 2)
    assert not Path(work_summary["checkpoints"]).exists()
