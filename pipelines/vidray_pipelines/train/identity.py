"""The identity of a training run, which consists of its settings and the data that it reads.

A default may change between releases, so keys that the user left unset are not compared.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from vidray.errors import RecipeError
from vidray.runtime.dotted_keys import fill_missing_settings, flatten_settings, nest_settings
from vidray.store import Store
from vidray.store.tables import RowDigest, look_up_values, serialize_rows
from vidray.tasks import Task
from vidray_pipelines.tracking.lineage import compute_run_key, compute_sampled_digest
from vidray_pipelines.train.recipe import OPERATIONAL_KEYS, Recipe

ADDED_KEYS: dict[str, dict[str, Any]] = {
    "sevit": {"model.retriever_anchor": 0.0},
    "violet": {
        "model.option_separator": False,
        "model.uniform_attention_gain": None,
        "model.pretraining.symmetric_matching": False,
        "model.pretraining.loss_weights": {},
    },
}
"""By model family, each key added since 0.2.0, with the value that earlier runs used."""

CONTENT_PREFIX = "content:"
"""The prefix of the digest that replaces a local model's path in `RunIdentity.settings`."""
UNSET = "unset"


@dataclass(frozen=True)
class RunIdentity:
    """Stored in checkpoint metadata and in an MLflow tag, so the field names must not change."""

    shipped_recipe: str | None
    user_keys: Sequence[str]
    settings: Mapping[str, Any]
    """The resolved recipe by dotted key, without `OPERATIONAL_KEYS`."""
    data: Mapping[str, str]
    """Digests of the `training` and `validation` samples."""

    @classmethod
    def from_recipe(cls, requested_recipe: Recipe, recipe: Recipe, data: Mapping[str, str]) -> Self:
        """Create the identity of `recipe`, which is `requested_recipe` with resolved paths."""
        settings = dump_learning_settings(recipe)
        for key, value in settings.items():
            if isinstance(value, str) and Path(value).is_absolute():
                settings[key] = CONTENT_PREFIX + compute_sampled_digest(Path(value))[:16]
        user_keys = sorted(requested_recipe.get_user_settings().keys() & settings.keys())
        return cls(requested_recipe.get_origin().shipped_recipe, user_keys, settings, data)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Parse a `record` from `to_record`, adding the `ADDED_KEYS` that it lacks."""
        try:
            added_keys = ADDED_KEYS[record["settings"]["model.family"]]
            settings = fill_missing_settings(nest_settings(record["settings"]), added_keys)
            return cls(
                record["shipped_recipe"],
                list(record["user_keys"]),
                flatten_settings(settings),
                dict(record["data"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RecipeError(f"its record of settings and data is corrupt ({error!r})") from error

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    def compute_key(self) -> str:
        """Digest `shipped_recipe`, `data` and the `settings` in `_list_compared_keys`.

        The result does not depend on defaults, or on which keys exist.
        """
        settings = {key: self.settings[key] for key in self._list_compared_keys()}
        key_fields = {"recipe": self.shipped_recipe, "settings": settings, "data": self.data}
        return compute_run_key(key_fields)

    def list_setting_changes(self, other_run: "RunIdentity") -> list[str]:
        """Describe each setting that makes this a different run from `other_run`."""
        if self.shipped_recipe != other_run.shipped_recipe:
            return self.list_all_changes(other_run)
        keys = self._list_compared_keys() | other_run._list_compared_keys()
        return self._describe_changes(other_run, keys)

    def list_all_changes(self, other_run: "RunIdentity") -> list[str]:
        """Describe each setting that differs from `other_run`, including changed defaults."""
        return self._describe_changes(other_run, self.settings.keys() | other_run.settings.keys())

    def restore_recipe(self, recipe: Recipe) -> Recipe:
        """Return a recipe of `settings`, with the paths and `OPERATIONAL_KEYS` of `recipe`."""
        current_values = flatten_settings(recipe.model_dump(mode="json"))
        learning_keys = dump_learning_settings(recipe).keys()
        operational_values = {
            key: value for key, value in current_values.items() if key not in learning_keys
        }
        restored_values = {
            key: current_values[key] if _is_digest(value) else value
            for key, value in self.settings.items()
        }
        return Recipe.from_dict(nest_settings(restored_values | operational_values), RecipeError)

    def _list_compared_keys(self) -> set[str]:
        """List `model.family`, `user_keys` and the keys of local models.

        Local models are compared because a default `models:/NAME/latest` can vary.
        """
        local_model_keys = (key for key, value in self.settings.items() if _is_digest(value))
        return {"model.family", *self.user_keys, *local_model_keys}

    def _describe_changes(self, other_run: "RunIdentity", keys: set[str]) -> list[str]:
        return [
            f"{key} was {old_value} and is now {new_value}"
            for key in sorted(keys)
            if (old_value := other_run.settings.get(key, UNSET))
            != (new_value := self.settings.get(key, UNSET))
        ]


def dump_learning_settings(recipe: Recipe) -> dict[str, Any]:
    """Return, by dotted key, the settings of `recipe` that affect the trained weights."""
    return flatten_settings(recipe.model_dump(mode="json", exclude=OPERATIONAL_KEYS))


def compute_data_digests(
    training_tasks: Sequence[Task], validation_task: Task, val_limit: int | None
) -> dict[str, str]:
    """Digest the samples of `training_tasks`, and up to `val_limit` of `validation_task`.

    Training order is included, because the schedule uses row indices.
    """
    digest = RowDigest()
    for task in training_tasks:
        samples = task.load_samples()
        digest.add_rows(pa.table({"sample_count": [len(samples)]}))
        digest.add_rows(_select_content(task.store, samples))
    examples = validation_task.select_validation_examples(val_limit)
    return {
        "training": digest.to_hex(),
        "validation": compute_unordered_digest(validation_task.store, examples),
    }


def compute_unordered_digest(store: Store, samples: pa.Table) -> str:
    """Digest the labels and frames of `samples`, independently of their order."""
    rows = pa.table({"row": serialize_rows(_select_content(store, samples))})
    return RowDigest().add_rows(rows.sort_by("row")).to_hex()


def _select_content(store: Store, samples: pa.Table) -> pa.Table:
    """Select labels and frames of `samples`, not ids, which an inserted manifest row renumbers."""
    frame_checksums = look_up_values(samples["clip"], store.clips(), "id", "checksum")
    labels = samples.select(["text", "answers", "options", "benchmark"])
    return labels.append_column("frames", frame_checksums)


def _is_digest(value: object) -> bool:
    return isinstance(value, str) and value.startswith(CONTENT_PREFIX)
