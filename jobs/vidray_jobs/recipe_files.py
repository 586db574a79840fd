"""Recipe loading: a shipped name or a YAML file, its `extends` chain, and overrides."""

import os
import re
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from vidray.errors import RecipeError
from vidray.runtime.dotted_keys import merge_settings
from vidray.storage.json_parsing import MAX_NESTING_DEPTH, NestingDepthError
from vidray_jobs.yaml_parsing import MAX_YAML_BYTES, parse_yaml
from vidray_pipelines.train.recipe import Recipe

SHIPPED_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
TEXT_KEYS = {
    *("name", "alias", "store", "benchmark", "train_split", "val_split", "checkpoint_folder"),
    *("ingest.source", "ingest.annotations", "ingest.split"),
    *("evaluate.split", "evaluate.benchmark"),
}


def list_shipped_recipes() -> list[str]:
    """Return the sorted names of the recipes in `SHIPPED_RECIPE_DIRECTORY`."""
    return sorted(path.stem for path in SHIPPED_RECIPE_DIRECTORY.glob("*.yaml"))


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Load the shipped name or YAML path `recipe`, and apply `key=value` `overrides` in order."""
    entry_path = _find_recipe_path(str(recipe), Path())
    values_by_path = _read_recipe_chain(entry_path)
    shipped_paths = [
        recipe_path
        for recipe_path in values_by_path
        if recipe_path.parent == SHIPPED_RECIPE_DIRECTORY
    ]
    shipped_layers = [values_by_path.pop(recipe_path) for recipe_path in reversed(shipped_paths)]
    user_layers = [*reversed(values_by_path.values()), *map(_parse_override, overrides)]
    base_values: dict[str, Any] = {"name": "-".join(re.findall(r"[\w.-]+", entry_path.stem))}
    recipe_values = reduce(merge_settings, [*shipped_layers, *user_layers], base_values)
    if "store" not in recipe_values:
        raise RecipeError(f"Name the store to train on: add store=STORE after {recipe}.")
    return Recipe.from_dict(recipe_values, RecipeError).attach_origin(
        shipped_paths[0].stem if shipped_paths else None,
        reduce(merge_settings, user_layers, base_values),
    )


def _find_recipe_path(recipe: str, base_directory: Path) -> Path:
    if recipe in list_shipped_recipes():
        return SHIPPED_RECIPE_DIRECTORY / f"{recipe}.yaml"
    # Unlike `Path`, `os.path` does not raise for an unknown `~user` or an over-long name.
    path = base_directory / os.path.expanduser(recipe)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return path.resolve()
    raise RecipeError(
        f"{recipe!r:.300} is neither a file nor a shipped recipe "
        f"({', '.join(list_shipped_recipes())})."
    )


def _read_recipe_chain(path: Path) -> dict[Path, dict[str, Any]]:
    """Return the values of `path` and of each recipe that it extends, nearest first."""
    values_by_path: dict[Path, dict[str, Any]] = {}
    while path not in values_by_path:
        recipe_values = values_by_path[path] = _read_recipe_file(path)
        if (parent_recipe := recipe_values.pop("extends", None)) is None:
            return values_by_path
        path = _find_recipe_path(str(parent_recipe), path.parent)
    raise RecipeError(f"{path} extends itself.")


def _read_recipe_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            yaml_bytes = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    recipe_values = parse_yaml(yaml_bytes, str(path))
    if not isinstance(recipe_values, dict):
        raise RecipeError(f"{path} must hold `key: value` lines.")
    return recipe_values


def _parse_override(override: str) -> dict[str, Any]:
    key, separator, text = override.partition("=")
    quoted_override = f"{override!r:.200}"
    if not separator:
        raise RecipeError(f"Write overrides as key=value, not {quoted_override}.")
    if key.count(".") >= MAX_NESTING_DEPTH:
        raise RecipeError(f"{quoted_override} is not a valid override: {NestingDepthError()}.")
    # Values of `TEXT_KEYS` stay strings: YAML would parse `store=2024` or `store=no` as non-text.
    value: Any = text if key in TEXT_KEYS and text != "null" else parse_yaml(text, quoted_override)
    for key_part in reversed(key.split(".")):
        value = {key_part: value}
    return value
