"""Recognition of the runs of vidray 0.2.0."""

import json
from pathlib import Path

import pytest

from support.labelled_stores import build_question, write_store
from support.training_project import SAMPLES, get_resumed_step
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.tracking.client import create_client
from vidray_pipelines.tracking.runs import KEY_TAG
from vidray_pipelines.train.history import IDENTITY_TAG
from vidray_pipelines.train.identity import ADDED_KEYS, dump_learning_settings
from vidray_pipelines.train.inputs import resolve_model_paths
from vidray_pipelines.train.plan import TrainingPlan
from vidray_pipelines.train.release_0_2_0 import (
    compute_released_key,
    resolve_released_recipe,
    select_released_settings,
)
from vidray_pipelines.train.run import train

RELEASED_KEYS = json.loads(Path(__file__).with_name("run_keys_0_2_0.json").read_text())
"""The key that vidray 0.2.0 computed for each command, with the store fingerprint "fingerprint"."""


def compute_project_key(project, recipe):
    released_recipe = resolve_model_paths(resolve_released_recipe(recipe))
    return compute_released_key(released_recipe, [project.store.fingerprint])


@pytest.mark.parametrize("command_line", RELEASED_KEYS)
def test_released_key_equals_recorded_key(command_line):
    recipe_name, *overrides = command_line.split()
    recipe = resolve_released_recipe(load_recipe(recipe_name, ["store=s", *overrides]))
    assert compute_released_key(recipe, ["fingerprint"]) == RELEASED_KEYS[command_line]


@pytest.mark.parametrize("command_line", ["sevit-mar model.lora.rank=4", "violet-pretrain"])
def test_added_keys_list_every_key_since_release(command_line):
    recipe_name, *overrides = command_line.split()
    recipe = load_recipe(recipe_name, ["store=s", *overrides])
    settings = dump_learning_settings(recipe)
    new_keys = settings.keys() - select_released_settings(settings).keys()
    assert new_keys == ADDED_KEYS[recipe.model.family].keys()


def test_interrupted_run_resumes_with_released_settings(project):
    recipe = project.load_recipe(shipped_recipe="sevit-laptop")
    directory = project.checkpoint_root / f"{recipe.name}-{compute_project_key(project, recipe)}"
    directory.mkdir(parents=True)
    metadata = {"format": 1, "run_id": "0" * 32, "micro_batch_size": 8, "step": 1}
    (directory / "progress.json").write_text(json.dumps(metadata))
    anchored_recipe = project.load_recipe("model.retriever_anchor=2", shipped_recipe="sevit-laptop")
    assert get_resumed_step(anchored_recipe) == 0
    project.interrupt_training(recipe)
    resumed_recipe, step = project.launches[-1]
    config = resumed_recipe.model
    assert (step, config.max_output_tokens, config.retriever_anchor) == (1, 10, 0)
    write_store(project.directory, [*SAMPLES, build_question("bb", "test")])
    plan = TrainingPlan.from_recipe(recipe)
    assert (plan.directory.root, plan.recipe) == (str(directory), resumed_recipe)


def test_finished_run_is_reused_and_changed_defaults_are_logged(project, caplog):
    recipe, client = project.load_recipe(), create_client()
    run_id = train(recipe).run_id
    client.delete_tag(run_id, IDENTITY_TAG)
    client.set_tag(run_id, KEY_TAG, compute_project_key(project, recipe))
    for samples in (SAMPLES, [*SAMPLES, build_question("bb", "test")]):
        write_store(project.directory, samples)
        caplog.clear()
        assert train(recipe, reuse=True).run_id == run_id
        assert "model.retriever_anchor was 0.0 and is now" in caplog.text
