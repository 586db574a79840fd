"""Calling `train` with real stores and MLflow, but with a fake cluster and fake workers."""

import shutil
from dataclasses import replace
from functools import cache
from uuid import uuid4

import pytest

from support.labelled_stores import build_question, write_store
from vidray.models.export_checksums import write_description
from vidray.models.generators.blip import BlipGenerator
from vidray.schema import FrameSettings
from vidray_jobs import recipe_files
from vidray_pipelines import chain
from vidray_pipelines.cluster import connection
from vidray_pipelines.cluster.nodes import NodeGroup
from vidray_pipelines.cluster.workers import WorkerAllocation
from vidray_pipelines.train import plan, run

SAMPLES = [
    build_question("rr", "train"),
    build_question("gg", "train", answer="green"),
    build_question("rb", "val"),
    build_question("rg", "test"),
]
NODE_GROUPS = [NodeGroup(8, 0)]
load_cached_tokenizer = staticmethod(cache(BlipGenerator.load_tokenizer))
"""Each training plan loads the tokenizer twice, which would dominate the tests' duration."""


class TrainingProject:
    """A store, a unique run name, and an editable copy of the shipped recipes."""

    def __init__(self, directory, monkeypatch, generator, retriever):
        self.directory = directory
        self.checkpoint_root = directory / "checkpoints"
        self.store = write_store(directory, SAMPLES)
        self.overrides = [f"store={self.store.location}", f"name=run{uuid4().hex}"]
        self.overrides += [f"model.generator={generator}", f"model.retriever={retriever}"]
        self.overrides += [f"checkpoint_folder={self.checkpoint_root}"]
        self.should_interrupt = lambda recipe: False
        self.launches = []
        """The recipe and first step of each launch of the workers."""
        self.allocation_count = 0
        recipe_directory = shutil.copytree(
            recipe_files.SHIPPED_RECIPE_DIRECTORY, directory / "recipes"
        )
        monkeypatch.setattr(recipe_files, "SHIPPED_RECIPE_DIRECTORY", recipe_directory)
        monkeypatch.setattr(run, "run_workers", self.run_workers)
        monkeypatch.setattr(WorkerAllocation, "from_cluster", self.allocate_workers)
        monkeypatch.setattr(connection, "is_ray_available", lambda: False)
        monkeypatch.setattr(WorkerAllocation, "attach_models", lambda workers, _: workers)
        for module in (plan, chain):
            monkeypatch.setattr(module, "check_cluster", lambda recipe: None)
        monkeypatch.setattr(BlipGenerator, "load_tokenizer", load_cached_tokenizer)
        # The fake cluster cannot run an evaluation, so it runs in this process.
        evaluate = chain.evaluate
        monkeypatch.setattr(
            chain, "evaluate", lambda store, workers, **options: evaluate(store, **options)
        )

    def load_recipe(self, *overrides, shipped_recipe="sevit-mar"):
        return recipe_files.load_recipe(shipped_recipe, [*self.overrides, *overrides])

    def allocate_workers(self, *arguments, **options):
        self.allocation_count += 1
        return WorkerAllocation.from_node_groups(NODE_GROUPS, NODE_GROUPS, *arguments, **options)

    def run_workers(self, training_plan, workers, schedule, recorder, check_lock):
        """Commit step 1 and raise if `should_interrupt`, or else export the unchanged model."""
        directory, recipe = training_plan.directory, training_plan.recipe
        metadata = directory.read_metadata()
        self.launches.append((recipe, metadata.step))
        if self.should_interrupt(recipe):
            directory.commit_metadata(replace(metadata, step=1))
            raise KeyboardInterrupt
        self.complete_run(directory, schedule)

    def complete_run(self, directory, schedule):
        metadata = directory.read_metadata()
        with directory.write_subdirectory("model-1") as path:
            write_description(schedule.recipe.model, FrameSettings(), path)
        directory.commit_metadata(replace(metadata, step=schedule.step_count, model="model-1"))

    def interrupt_training(self, recipe, should_interrupt=lambda recipe: True):
        self.should_interrupt = should_interrupt
        with pytest.raises(KeyboardInterrupt):
            run.train(recipe)
        self.should_interrupt = lambda recipe: False

    def edit_shipped_recipe(self, old_text, new_text):
        path = recipe_files.SHIPPED_RECIPE_DIRECTORY / "sevit-mar.yaml"
        assert old_text in path.read_text()
        path.write_text(path.read_text().replace(old_text, new_text))


def get_resumed_step(recipe):
    return run.dry_run(recipe)["work"]["resumes_at_step"]
