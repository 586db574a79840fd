"""A new task or pre-training target works once it is registered."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.stores import make_store, write_color_video
from support.violet import create_tiny_violet_config
from vidray.errors import VidrayError
from vidray.models.registry import load_model
from vidray.models.violet.config import TARGETS, TargetEntry
from vidray.models.violet.targets.base import VisualTarget, create_image_batch, split_into_patches
from vidray.schema import Sample
from vidray.tasks import TASKS, TaskEntry, get_task_class
from vidray.tasks.pretraining import PretrainingTask
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.chain import resolve_evaluation_settings
from vidray_pipelines.train.inputs import open_tasks, resolve_model_paths
from vidray_pipelines.train.recipe import Recipe

CAPTION_SAMPLE = Sample("c", "a", "caption", "train", "a red screen", benchmark="msrvtt-caption")
CHOICE_SAMPLE = Sample(
    "m", "a", "choice", "test", "which?", ["x"], ["x", "y"], benchmark="msrvtt-mc"
)


@pytest.fixture(scope="module")
def labeled_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("task_registry")
    samples = [CAPTION_SAMPLE, replace(CAPTION_SAMPLE, id="d", split="test"), CHOICE_SAMPLE]
    return make_store(
        directory / "store", {"a": write_color_video(directory / "a.mp4", "r")}, samples
    )


def test_registered_task_trains_on_registered_target(monkeypatch, labeled_store, bert_directory):
    class CustomTask(PretrainingTask):
        name = "custom"

    class BrightnessTarget(VisualTarget):
        output_width = 1

        def compute_values(self, pixels):
            return split_into_patches(create_image_batch(pixels / 255), len(pixels)).mean(
                dim=3, keepdim=True
            )

    module = SimpleNamespace(CustomTask=CustomTask, BrightnessTarget=BrightnessTarget)
    for package in ("vidray.tasks", "vidray.models.violet.targets"):
        monkeypatch.setitem(sys.modules, f"{package}.toy", module)
    monkeypatch.setitem(TASKS, "custom", TaskEntry("toy:CustomTask", evaluation_task="caption"))
    monkeypatch.setitem(
        TARGETS, "brightness", TargetEntry("toy:BrightnessTarget", min_frame_count=2)
    )

    config = create_tiny_violet_config(bert_directory, pretraining={"targets": "brightness"})
    with pytest.raises(VidrayError, match="brightness needs at least 2 frames"):
        config.with_overrides(frames=1)
    recipe = resolve_model_paths(
        Recipe(name="toy", store=labeled_store.location, task="custom", model=config)
    )
    [task], _ = open_tasks(recipe)
    model = load_model(recipe.model, trainable=True)
    assert (
        task.compute_losses(model, task.collate_batch([CAPTION_SAMPLE], seed=0), 0)["brightness"]
        > 0
    )
    assert resolve_evaluation_settings(recipe, labeled_store) is None
    assert (
        resolve_evaluation_settings(recipe.with_overrides(evaluate={}), labeled_store).task
        == "caption"
    )
    assert resolve_model_paths(recipe.with_overrides(task="caption")).model.pretraining is None


def test_task_registry_keys_match_task_names():
    assert [get_task_class(name).name for name in TASKS] == list(TASKS)


@pytest.mark.parametrize(
    ("overrides", "expected_benchmark"),
    [
        ([], "msrvtt-caption"),
        (["evaluate.task=choice"], None),
        (["evaluate.task=choice", "evaluate.benchmark=msrvtt-mc"], "msrvtt-mc"),
    ],
)
def test_chain_inherits_benchmark_only_for_same_sample_kind(
    labeled_store, overrides, expected_benchmark
):
    recipe = load_recipe("violet-msrvtt-mc", ["store=s", *overrides])
    assert resolve_evaluation_settings(recipe, labeled_store).benchmark == expected_benchmark
