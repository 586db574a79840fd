"""Selection of the previous run that a recipe resumes or reuses."""

from dataclasses import replace

import pytest

from support.labelled_stores import build_question, write_store
from support.training_project import SAMPLES, get_resumed_step
from vidray.errors import RecipeError
from vidray_pipelines.train.plan import TrainingPlan
from vidray_pipelines.train.run import train


def test_run_resumes_after_ingest_of_unused_samples(project):
    project.interrupt_training(project.load_recipe())
    caption = replace(SAMPLES[0], id="caption", kind="caption", answers=[])
    samples = [build_question("bb", "test"), caption, *SAMPLES]
    samples = [replace(sample, id=str(index)) for index, sample in enumerate(samples)]
    assert write_store(project.directory, samples).fingerprint != project.store.fingerprint
    train(project.load_recipe())
    assert [step for _, step in project.launches] == [0, 1]


def test_run_restarts_after_data_change_and_logs_reason(project, caplog):
    recipe = project.load_recipe()
    project.interrupt_training(recipe)
    for sample_index, changed_fields, split in [
        (0, {"answers": ["blue"]}, "training"),
        (0, {"clip": "bb"}, "training"),
        (2, {"text": "which colour?"}, "validation"),
    ]:
        samples = list(SAMPLES)
        samples[sample_index] = replace(samples[sample_index], **changed_fields)
        write_store(project.directory, samples)
        caplog.clear()
        assert get_resumed_step(recipe) == 0
        assert f"cannot be resumed: its {split} samples or their frames have changed" in caplog.text
    project.interrupt_training(recipe)
    assert project.launches[-1][1] == 0
    write_store(project.directory, SAMPLES)
    assert get_resumed_step(recipe) == 1


def test_run_restarts_after_setting_change_and_keeps_checkpoint(project, caplog):
    project.interrupt_training(project.load_recipe())
    project.interrupt_training(project.load_recipe("seed=1"))
    assert project.launches[-1][1] == 0
    assert "cannot be resumed: seed was 0 and is now 1" in caplog.text
    assert get_resumed_step(project.load_recipe()) == 1


def test_run_identity_includes_overrides_but_not_restated_defaults(project):
    project.interrupt_training(project.load_recipe("epochs=2"))
    assert get_resumed_step(project.load_recipe()) == 0
    assert get_resumed_step(project.load_recipe("epochs=2").with_overrides(seed=1)) == 0
    assert get_resumed_step(project.load_recipe("epochs=2", shipped_recipe="sevit-laptop")) == 0
    assert get_resumed_step(project.load_recipe("epochs=2", "seed=0", "workers=1")) == 1


def test_run_resumes_with_original_settings_after_defaults_change(project, caplog):
    write_store(project.directory, [*SAMPLES, build_question("gb", "val")])
    project.interrupt_training(project.load_recipe())
    original_key = TrainingPlan.from_recipe(project.load_recipe()).identity.compute_key()
    project.edit_shipped_recipe("batch_size: 16", "batch_size: 4\nval_limit: 1")
    project.interrupt_training(project.load_recipe("checkpoint_steps=7"))
    recipe, step = project.launches[-1]
    assert (step, recipe.batch_size, recipe.val_limit, recipe.checkpoint_steps) == (1, 16, None, 7)
    assert "batch_size was 16 and is now 4" in caplog.text
    assert TrainingPlan.from_recipe(project.load_recipe()).identity.compute_key() == original_key
    assert get_resumed_step(project.load_recipe("batch_size=4")) == 0
    train(project.load_recipe("resume=false"))
    recipe, step = project.launches[-1]
    assert (step, recipe.batch_size) == (0, 4)
    assert list(project.checkpoint_root.iterdir()) == []


def test_train_reuses_outdated_warm_up_only_for_dependent_run(project):
    recipe = project.load_recipe(shipped_recipe="sevit-fid")
    project.interrupt_training(recipe, lambda stage_recipe: stage_recipe.model.fusion == "fid")
    project.edit_shipped_recipe("batch_size: 16", "batch_size: 4")
    recipe = project.load_recipe(shipped_recipe="sevit-fid")
    assert get_resumed_step(recipe) == 1
    train(recipe)
    train(recipe)
    stages = [
        (stage_recipe.model.fusion, stage_recipe.batch_size, step)
        for stage_recipe, step in project.launches[2:]
    ]
    assert stages == [("fid", 16, 1), ("mar", 4, 0), ("fid", 4, 0)]


def test_train_rejects_corrupt_metadata_only_for_matching_run(project):
    project.interrupt_training(project.load_recipe())
    [metadata_path] = project.checkpoint_root.glob("*/progress.json")
    metadata_path.write_text("{")
    with pytest.raises(RecipeError, match=r"corrupt.*resume=false"):
        train(project.load_recipe())
    assert get_resumed_step(project.load_recipe("seed=1")) == 0
    assert get_resumed_step(project.load_recipe("resume=false")) == 0
