"""Worker allocation and micro-batch sizes."""

import pytest

from vidray.errors import StoreError
from vidray_pipelines.train.checkpoint_directory import CheckpointMetadata
from vidray_pipelines.train.plan import TrainingPlan
from vidray_pipelines.train.run import dry_run, train


@pytest.mark.parametrize("command_function", [train, dry_run])
def test_command_allocates_workers_once(project, command_function):
    command_function(project.load_recipe())
    assert project.allocation_count == 1


@pytest.mark.parametrize(("step", "expected_worker_count"), [(0, 4), (3, 2)])
def test_checkpoint_fixes_micro_batch_size_after_first_step(project, step, expected_worker_count):
    recipe = project.load_recipe("batch_size=4", "workers=4")
    metadata = CheckpointMetadata("run", micro_batch_size=2, step=step)
    TrainingPlan.from_recipe(recipe).directory.commit_metadata(metadata)
    assert dry_run(recipe)["resources"]["workers"] == expected_worker_count


def test_plan_omits_workers_without_micro_batch(project):
    summary = dry_run(project.load_recipe("batch_size=9", "workers=4"))
    assert (summary["resources"]["workers"], summary["work"]["micro_batch_size"]) == (3, 3)


def test_plan_allocates_worker_for_partial_contrastive_micro_batch(project, monkeypatch):
    recipe = project.load_recipe("batch_size=10", "micro_batch_size=4", "workers=4")
    plan = TrainingPlan.from_recipe(recipe)
    monkeypatch.setattr(type(plan.validation_task), "needs_negatives", True)
    _, workers, schedule = plan.compute_initial_state()
    assert (workers.count, schedule.micro_batch_size) == (3, 4)


def test_warm_up_does_not_receive_alias(project):
    train(project.load_recipe("alias=champion", shipped_recipe="sevit-fid"))
    assert [recipe.alias for recipe, _ in project.launches] == [None, "champion"]


def test_plan_rejects_empty_split_and_lists_existing_splits(project):
    with pytest.raises(StoreError, match=r"no qa samples in the split 'all'.*2 qa in train"):
        train(project.load_recipe("train_split=all"))
