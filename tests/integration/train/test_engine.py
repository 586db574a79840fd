"""Each engine setting, worker count and resumption gives the losses of one worker with ZeRO-1."""

import json
import shutil

import pytest

from support.training_workers import (
    TrainingCase,
    join_process_group,
    run_case,
    run_cases_in_subprocesses,
)
from support.violet import TINY_SWIN_SHAPE, save_tiny_bert
from vidray_jobs.recipe_files import load_recipe

LOW_MEMORY_OVERRIDES = ["engine.offload=true", "engine.activation_checkpointing=true"]
ENGINE_OVERRIDES = {
    "zero1": [],
    "zero2": ["engine.zero_stage=2", *LOW_MEMORY_OVERRIDES],
    "zero3": ["engine.zero_stage=3", *LOW_MEMORY_OVERRIDES],
    "bf16": ["engine.zero_stage=3", "engine.precision=bf16"],
    "fp16": ["engine.zero_stage=2", "engine.precision=fp16"],
}
RESUMED_ENGINES = ("zero1", "bf16", "fp16")
"""`RESUMED_ENGINES` omits `zero3`, since the `STOP_REQUESTS` cases test its resumption."""
RESIZED_ENGINES = ("zero1", "zero3")
STOP_REQUESTS = [("training", 1), ("training", 2), ("validation", 6), None]
"""Stop requests within an epoch, at an epoch's last step, and during the last validation."""


@pytest.fixture(scope="module")
def checkpoint_root(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="module")
def recipes(solid_color_store, checkpoint_root, blip_directory, clip_directory):
    """Recipes by name, with negatives, masks, dropout and a partial last batch per epoch."""
    common_overrides = [f"store={solid_color_store.location}", "batch_size=6", "micro_batch_size=2"]
    common_overrides += ["epochs=3", "max_steps=6", "checkpoint_steps=3"]
    common_overrides += ["optimizer.learning_rate=3e-3"]
    violet_overrides = [
        f"model.backbone={json.dumps(TINY_SWIN_SHAPE)}",
        "model.backbone_init=random",
        "model.backbone_rate=0.1",
        f"model.text_init={save_tiny_bert(checkpoint_root / 'bert', dropout=0.1)}",
        "model.side=32",
        "model.dropout=null",
        "model.fusion_layers=2",
    ]
    sevit_overrides = [f"model.generator={blip_directory}", f"model.retriever={clip_directory}"]
    sevit_overrides += ["model.max_output_tokens=2", "model.train_vision=false"]
    return {
        engine_name: load_recipe("violet-tiny", [*violet_overrides, *common_overrides, *overrides])
        for engine_name, overrides in ENGINE_OVERRIDES.items()
    } | {"sevit": load_recipe("sevit-mar", [*sevit_overrides, *common_overrides])}


@pytest.fixture(scope="module")
def two_rank_results(recipes, checkpoint_root, tmp_path_factory):
    cases = {
        engine_name: TrainingCase(recipes[engine_name], checkpoint_root / engine_name)
        for engine_name in ENGINE_OVERRIDES
    }
    sharded_recipe = recipes["sevit"].with_overrides(engine={"zero_stage": 3})
    cases["sevit"] = TrainingCase(sharded_recipe, checkpoint_root / "sevit")
    for engine_name in RESUMED_ENGINES:
        cases[engine_name].crash_copies += (checkpoint_root / f"{engine_name}-resumed",)
        cases[f"{engine_name}-resumed"] = TrainingCase(
            recipes[engine_name], checkpoint_root / f"{engine_name}-resumed"
        )
    for engine_name in RESIZED_ENGINES:
        cases[engine_name].crash_copies += (checkpoint_root / f"{engine_name}-resized",)
    for stop_request in STOP_REQUESTS:
        path = checkpoint_root / "stopped"
        cases[f"stop {stop_request}"] = TrainingCase(
            recipes["zero3"], path, stop_request=stop_request
        )
    for id_prefix in ("val-red", "val-"):
        recipe, path = (
            recipes["zero3"].with_overrides(max_steps=2),
            checkpoint_root / id_prefix,
        )
        cases[f"failing {id_prefix}"] = TrainingCase(recipe, path, failing_id_prefix=id_prefix)
    return run_cases_in_subprocesses(cases, 2, tmp_path_factory.mktemp("ranks"))


def train_on_one_rank(recipe, checkpoint_path):
    with join_process_group():
        return run_case(TrainingCase(recipe, checkpoint_path))


@pytest.fixture(scope="module")
def one_rank_result(recipes, checkpoint_root):
    return train_on_one_rank(recipes["zero1"], checkpoint_root / "one-rank")


def select_steps_after(first_step, values_by_step):
    return {step: value for step, value in values_by_step.items() if step > first_step}


def get_best_step(checkpoint_path):
    [model_directory] = checkpoint_path.glob("model-*")
    return model_directory.name.split("-")[1]


@pytest.mark.parametrize("engine_name", ["zero1", "zero2", "zero3"])
def test_engine_gives_same_losses_on_two_ranks(one_rank_result, two_rank_results, engine_name):
    assert len(one_rank_result["loss"]) == 6
    for metric in ("loss/vtm", "loss/mlm", "loss/pixel", "val/loss"):
        assert two_rank_results[engine_name][metric] == pytest.approx(
            one_rank_result[metric], abs=2e-3
        )


def test_engine_trains_and_validates_sevit_with_sharded_weights(
    recipes, two_rank_results, tmp_path
):
    expected_result = train_on_one_rank(recipes["sevit"], tmp_path)
    for metric in ("loss", "val/accuracy"):
        assert two_rank_results["sevit"][metric] == pytest.approx(expected_result[metric], abs=1e-3)


@pytest.mark.parametrize("engine_name", ["bf16", "fp16"])
def test_half_precision_gives_first_loss_of_fp32(two_rank_results, engine_name):
    expected_loss = two_rank_results["zero1"]["loss/mlm"][1]
    assert two_rank_results[engine_name]["loss/mlm"][1] == pytest.approx(expected_loss, rel=0.02)
    assert "error" not in two_rank_results[engine_name]


@pytest.mark.parametrize("engine_name", RESUMED_ENGINES)
def test_resumed_run_equals_uninterrupted_run(two_rank_results, checkpoint_root, engine_name):
    result = two_rank_results[f"{engine_name}-resumed"]
    assert result["start/step"] == {3: 3}
    for metric in ("loss", "learning_rate", "val/loss"):
        expected_values = select_steps_after(3, two_rank_results[engine_name][metric])
        assert result[metric] == pytest.approx(expected_values, rel=1e-5)
    expected_step = get_best_step(checkpoint_root / engine_name)
    assert get_best_step(checkpoint_root / f"{engine_name}-resumed") == expected_step


def test_stop_request_saves_current_step_and_skips_no_validation(two_rank_results, checkpoint_root):
    results = [two_rank_results[f"stop {stop_request}"] for stop_request in STOP_REQUESTS]
    assert [list(result.get("loss", ())) for result in results] == [[1], [2], [3, 4, 5, 6], []]
    assert [list(result.get("val/loss", ())) for result in results] == [[], [], [2, 4], [6]]
    for metric in ("loss", "learning_rate", "val/loss"):
        values_by_step = dict(
            point for result in results for point in result.get(metric, {}).items()
        )
        assert values_by_step == pytest.approx(two_rank_results["zero3"][metric], rel=1e-5)
    assert get_best_step(checkpoint_root / "stopped") == get_best_step(checkpoint_root / "zero3")


def test_validation_reports_and_counts_failed_sample(two_rank_results):
    result = two_rank_results["failing val-red"]
    assert result["failures"] == {2: {"val-red-0-caption": "injected failure"}}
    assert (result["val/failed_samples"], result.get("error")) == ({2: 1}, None)
    assert result["val/loss/vtm"][2] > 0


def test_validation_saves_checkpoint_if_all_samples_fail(two_rank_results, checkpoint_root):
    assert "All 3 samples of the split 'val' failed" in two_rank_results["failing val-"]["error"]
    metadata = json.loads((checkpoint_root / "val-" / "progress.json").read_text())
    assert (metadata["step"], metadata["is_validation_pending"]) == (2, True)


@pytest.mark.parametrize("engine_name", RESIZED_ENGINES)
def test_run_resumes_on_fewer_ranks_from_last_complete_checkpoint(
    recipes, two_rank_results, checkpoint_root, engine_name
):
    checkpoint_path = checkpoint_root / f"{engine_name}-resized"
    # Simulate a worker that died while saving the next checkpoint.
    [state_directory] = checkpoint_path.glob("state-*")
    partial_directory = shutil.copytree(state_directory, checkpoint_path / "state-0000005-partial")
    for path in partial_directory.rglob("*.pt"):
        path.write_bytes(path.read_bytes()[:100])
    losses = train_on_one_rank(recipes[engine_name], checkpoint_path)["loss"]
    assert losses == pytest.approx(
        select_steps_after(3, two_rank_results[engine_name]["loss"]), abs=2e-3
    )
    assert not list(checkpoint_path.glob("state-*"))


def test_diverged_run_raises_and_saves_no_checkpoint(recipes, tmp_path):
    recipe = recipes["zero1"].with_overrides(optimizer={"learning_rate": 1e30})
    assert "on the samples train-" in train_on_one_rank(recipe, tmp_path)["error"]
    assert not list(tmp_path.glob("state-*"))
