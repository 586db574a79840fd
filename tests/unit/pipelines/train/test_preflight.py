"""The checks of samples that precede the first step."""

from pathlib import Path

import pytest

from support.labelled_stores import build_question, write_store
from support.training_project import SAMPLES
from vidray.errors import DatasetError, RecipeError, StoreError
from vidray.models.export import read_spec
from vidray_pipelines.chain import run_chain
from vidray_pipelines.train.run import dry_run, train


@pytest.mark.parametrize("command_function", [train, dry_run])
def test_preflight_lists_samples_with_overlong_text(project, command_function):
    overlong_text = "a " * 600
    long_samples = [
        build_question("bb", "train", overlong_text),
        build_question("gb", "val", overlong_text),
    ]
    write_store(project.directory, [*SAMPLES, *long_samples])
    with pytest.raises(RecipeError, match=r"(?s)2 of 5 .*train-bb \(train\).*val-gb \(val\)"):
        command_function(project.load_recipe())
    assert project.launches == []


def test_preflight_lists_samples_of_deleted_shard(project):
    store = write_store(project.directory, [build_question("bb", "train")], source="second")
    [shard] = set(store.shards()) - set(project.store.shards())
    next(Path(store.location).glob(f"shards/{shard}*")).unlink()
    with pytest.raises(StoreError, match=r"(?s)of 1 training.*train-bb: .*verify .* --repair"):
        dry_run(project.load_recipe())


def test_preflight_counts_truncations_and_fits_default_output_limit(project, caplog):
    long_sample = build_question("bb", "train", "what " * 50, answer="blue " * 40)
    write_store(project.directory, [*SAMPLES, long_sample])
    recipe = project.load_recipe("model.max_input_tokens=32", "model.max_output_tokens=10")
    work_summary = dry_run(recipe)["work"]
    assert (work_summary["truncated_prompts"], work_summary["truncated_targets"]) == (1, 1)
    assert "model.max_output_tokens=10 truncates 1 of 3 training targets" in caplog.text
    caplog.clear()
    assert read_spec(train(project.load_recipe()).model).config.max_output_tokens >= 40
    assert "truncates" not in caplog.text


@pytest.mark.parametrize(("command_function", "split"), [(train, "val"), (run_chain, "test")])
def test_preflight_rejects_scored_sample_that_is_in_more_stores(project, command_function, split):
    [sample] = (sample for sample in SAMPLES if sample.split == split)
    extra_store = write_store(project.directory / "extra", [build_question(sample.clip, "train")])
    with pytest.raises(DatasetError, match=f"{sample.id}: the same as train-{sample.clip}"):
        command_function(project.load_recipe(f"more_stores={extra_store.location}"))
    assert project.launches == []
