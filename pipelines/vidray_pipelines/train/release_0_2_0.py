"""Recognizing the runs of vidray 0.2.0, which stored a key and no `RunIdentity`."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from vidray.runtime.dotted_keys import fill_missing_settings, merge_settings, nest_settings
from vidray_pipelines.tracking.lineage import compute_run_key
from vidray_pipelines.train.identity import ADDED_KEYS, dump_learning_settings
from vidray_pipelines.train.recipe import Recipe

RELEASE_FILE = Path(__file__).with_suffix(".yaml")
TEACHERS_PREFIX = "model.pretraining.teachers."


def resolve_released_recipe(requested_recipe: Recipe) -> Recipe:
    """Return the recipe that 0.2.0 resolved from the file and overrides of `requested_recipe`."""
    settings = merge_settings(
        _read_shipped_recipe(requested_recipe.get_origin().shipped_recipe),
        nest_settings(requested_recipe.get_user_settings()),
    )
    family = requested_recipe.model.family
    settings = fill_missing_settings(settings, read_released_defaults(family))
    if settings["task"] == "pretrain" and not settings["model"]["pretraining"]:
        settings["model"]["pretraining"] = {}
    return Recipe.from_dict(
        fill_missing_settings(settings, read_released_defaults(family) | ADDED_KEYS[family])
    )


def compute_released_key(resolved_recipe: Recipe, store_fingerprints: Sequence[str]) -> str:
    """Return 0.2.0's run key: a digest of its keys in `resolved_recipe`, and of whole stores."""
    settings = select_released_settings(dump_learning_settings(resolved_recipe))
    return compute_run_key(nest_settings(settings) | {"data": list(store_fingerprints)})


def select_released_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted `settings` whose keys existed in 0.2.0."""
    released_keys = read_released_defaults(settings["model.family"])
    return {
        key: value
        for key, value in settings.items()
        if key in released_keys or key.startswith(TEACHERS_PREFIX)
    }


def read_released_defaults(family: str) -> dict[str, Any]:
    """Return 0.2.0's default for each dotted key in the run key of the model `family`."""
    defaults = _read_release_file()["defaults"]
    return defaults["common"] | defaults[family]


def _read_shipped_recipe(name: str | None) -> dict[str, Any]:
    """Return the settings of 0.2.0's recipe `name`, or `{}` if it had no such recipe."""
    settings = dict(_read_release_file()["recipes"].get(name, {}))
    parent_name = settings.pop("extends", None)
    return merge_settings(_read_shipped_recipe(parent_name), settings) if parent_name else settings


@cache
def _read_release_file() -> dict[str, Any]:
    return yaml.safe_load(RELEASE_FILE.read_text())
