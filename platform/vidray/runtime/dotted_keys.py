"""Converting between nested settings and dotted keys, such as `model.lora.rank`."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return each leaf value of `settings` by its dotted key. An empty section is a leaf."""
    leaves: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            leaves |= flatten_settings(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def nest_settings(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Nest `leaves` by dotted key. If a key is both a leaf and a section, the later one wins."""
    settings: dict[str, Any] = {}
    for dotted_key, value in leaves.items():
        *parent_keys, leaf_key = dotted_key.split(".")
        section = settings
        for parent_key in parent_keys:
            child = section.get(parent_key)
            section[parent_key] = dict(child) if isinstance(child, dict) else {}
            section = section[parent_key]
        section[leaf_key] = value
    return settings


def is_within_section(key: str, section: str) -> bool:
    """Return whether the dotted `key` equals `section` or is nested in it."""
    return key == section or key.startswith(f"{section}.")


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested `base` with `overrides` applied. Sections are merged key by key."""
    merged_settings = dict(base)
    for key, value in overrides.items():
        are_both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged_settings[key] = merge_settings(base[key], value) if are_both_sections else value
    return merged_settings


def fill_missing_settings(
    settings: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the nested `settings` with each dotted key of `defaults` that its section lacks.

    A section that is absent or None is left unchanged.
    """
    filled_settings = deepcopy(dict(settings))
    for dotted_key, value in defaults.items():
        *parent_keys, leaf_key = dotted_key.split(".")
        section: Any = filled_settings
        for parent_key in parent_keys:
            section = section.get(parent_key) if isinstance(section, dict) else None
        if isinstance(section, dict):
            section.setdefault(leaf_key, deepcopy(value))
    return filled_settings
