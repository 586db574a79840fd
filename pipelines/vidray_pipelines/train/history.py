"""Finding the interrupted or finished run that matches a recipe, or the reason that none does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vidray.errors import VidrayError
from vidray.storage.json_parsing import parse_json
from vidray.tasks import Task
from vidray_pipelines.tracking.runs import KEY_TAG, list_finished_runs
from vidray_pipelines.train.checkpoint_directory import CheckpointDirectory
from vidray_pipelines.train.identity import RunIdentity, compute_data_digests
from vidray_pipelines.train.inputs import create_tasks, resolve_model_paths
from vidray_pipelines.train.recipe import Recipe
from vidray_pipelines.train.release_0_2_0 import (
    compute_released_key,
    resolve_released_recipe,
    select_released_settings,
)

IDENTITY_TAG = "vidray.identity"
MAX_LISTED_CHANGES = 8
RELEASED_KEY_MISMATCH = (
    "vidray 0.2.0 recorded one digest of its recipe and of its whole store, and that has changed"
)


@dataclass(frozen=True)
class RunComparison:
    """The result of comparing a previous run with the requested run of the same name."""

    identity: RunIdentity | None = None
    """The previous run's identity if the runs match, otherwise None."""
    changes: Sequence[str] = ()
    """Why the runs differ or, if they match, which defaults have changed."""

    def describe_changes(self) -> str:
        omitted_count = len(self.changes) - MAX_LISTED_CHANGES
        description = "; ".join(self.changes[:MAX_LISTED_CHANGES])
        return f"{description}; and {omitted_count} more" if omitted_count > 0 else description


class RunHistory:
    """Compares previous runs with `recipe`, which is `requested_recipe` with resolved paths."""

    def __init__(
        self, requested_recipe: Recipe, recipe: Recipe, tasks: Sequence[Task], validation_task: Task
    ) -> None:
        self._requested_recipe = requested_recipe
        self._recipe = recipe
        self._stores = [task.store for task in tasks]
        data_digests = compute_data_digests(tasks, validation_task, recipe.val_limit)
        self.identity = RunIdentity.from_recipe(requested_recipe, recipe, data_digests)

    def list_interrupted_runs(
        self, checkpoint_root: str
    ) -> list[tuple[CheckpointDirectory, RunComparison]]:
        """Compare each unfinished run named `recipe.name` in `checkpoint_root` with `identity`.

        The run whose key is `identity.compute_key()` is first.
        """
        requested_key = self.identity.compute_key()
        directories = CheckpointDirectory.list_runs(checkpoint_root, self._recipe.name)
        comparisons = []
        for run_key in sorted(directories, key=lambda run_key: run_key != requested_key):
            try:
                if not (metadata := directories[run_key].read_metadata()):
                    continue
                identity_record = metadata.identity
            except VidrayError as error:
                if run_key != requested_key and run_key not in self._released_recipes:
                    comparisons.append((directories[run_key], RunComparison(changes=[str(error)])))
                    continue
                # `TrainingPlan.from_recipe` raises `error` again, unless `recipe.resume` is false.
                identity_record = None
            comparisons.append((directories[run_key], self._compare_run(run_key, identity_record)))
        return comparisons

    def find_finished_run(self) -> tuple[Any, RunComparison] | None:
        """Return the newest finished MLflow run that matches, or else the newest same-named run."""
        newest_mismatch = None
        for run in list_finished_runs("attributes.run_name", self._recipe.name):
            tags = run.data.tags
            if KEY_TAG in tags:
                comparison = self._compare_run(tags[KEY_TAG], _parse_identity_tag(tags))
                if comparison.identity:
                    return run, comparison
                newest_mismatch = newest_mismatch or (run, comparison)
        return newest_mismatch

    def _compare_run(
        self, run_key: str, identity_record: Mapping[str, Any] | None
    ) -> RunComparison:
        try:
            if identity_record is not None:
                return self._compare_identity(RunIdentity.from_record(identity_record))
            if run_key == self.identity.compute_key():
                return RunComparison(self.identity)
            if recipe := self._released_recipes.get(run_key):
                return self._compare_identity(self._build_released_identity(recipe))
            return RunComparison(changes=[RELEASED_KEY_MISMATCH])
        except VidrayError as error:
            return RunComparison(changes=[str(error)])

    def _compare_identity(self, previous_identity: RunIdentity) -> RunComparison:
        if setting_changes := self.identity.list_setting_changes(previous_identity):
            return RunComparison(changes=setting_changes)
        changed_defaults = self.identity.list_all_changes(previous_identity)
        data_digests = self.identity.data
        if changed_defaults:
            # A default such as `val_limit` determines which samples a run reads.
            data_digests = self._compute_data_digests(
                previous_identity.restore_recipe(self._recipe)
            )
        if data_changes := [
            f"its {split} samples or their frames have changed"
            for split, digest in data_digests.items()
            if digest != previous_identity.data.get(split)
        ]:
            return RunComparison(changes=data_changes)
        return RunComparison(previous_identity, changed_defaults)

    def _compute_data_digests(self, recipe: Recipe) -> dict[str, str]:
        return compute_data_digests(*create_tasks(recipe, self._stores), recipe.val_limit)

    def _build_released_identity(self, recipe: Recipe) -> RunIdentity:
        data_digests = self._compute_data_digests(recipe)
        identity = RunIdentity.from_recipe(self._requested_recipe, recipe, data_digests)
        # 0.2.0's run key omits newer settings, so compare those at their `ADDED_KEYS` values.
        settings = select_released_settings(identity.settings)
        return RunIdentity.from_record(replace(identity, settings=settings).to_record())

    @cached_property
    def _released_recipes(self) -> dict[str, Recipe]:
        """`requested_recipe` as 0.2.0 resolved it, by its run key. Empty if it was invalid."""
        try:
            recipe = resolve_model_paths(resolve_released_recipe(self._requested_recipe))
        except VidrayError:
            return {}
        return {compute_released_key(recipe, [store.fingerprint for store in self._stores]): recipe}


def _parse_identity_tag(tags: Mapping[str, str]) -> Mapping[str, Any] | None:
    """Parse `tags[IDENTITY_TAG]`. Return None if absent, or `{}` (matches no run) if invalid."""
    try:
        return parse_json(tags[IDENTITY_TAG]) if IDENTITY_TAG in tags else None
    except ValueError:
        return {}
