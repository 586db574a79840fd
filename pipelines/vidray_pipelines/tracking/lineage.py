"""Tags and digests that identify a run's source code, settings and parent models."""

import hashlib
import json
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import vidray
import vidray_pipelines
from vidray.models.export import MLFLOW_SCHEMES
from vidray.runtime.settings import find_absolute_paths
from vidray_pipelines.tracking.client import create_client, translate_mlflow_errors
from vidray_pipelines.tracking.model_sources import find_model_source

KEY_LENGTH = 16
SAMPLED_BLOCK_COUNT, SAMPLED_BLOCK_BYTES = 1024, 4096
"""The count and size of the blocks hashed per model file, which sample every trainable layer."""


@cache
def compute_version_tags() -> dict[str, str]:
    """Return version tags. `vidray.source_digest` identifies code without git, as in a Ray job."""
    package_directories = [Path(package.__path__[0]) for package in (vidray, vidray_pipelines)]
    digest = hashlib.sha256()
    for directory in package_directories:
        for path in sorted(directory.rglob("*.py")):
            digest.update(path.read_bytes())
    tags = {"vidray": vidray.__version__, "vidray.source_digest": digest.hexdigest()[:KEY_LENGTH]}
    if (git_directory := package_directories[0].parents[1] / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", f"--git-dir={git_directory}", "rev-parse", "HEAD"]
            commit_hash = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            tags["mlflow.source.git.commit"] = commit_hash.strip()
    return tags


def build_parent_tags(parents: Mapping[str, str]) -> dict[str, str]:
    """Return tags for each component's model in `parents`. An alias is pinned to its version."""
    tags = {
        f"vidray.parent.{component}": parent_model for component, parent_model in parents.items()
    }
    for component, parent_model in parents.items():
        if parent_model.startswith(MLFLOW_SCHEMES):
            with translate_mlflow_errors(f"resolve {parent_model}"):
                model_source = find_model_source(create_client(), parent_model)
            tags[f"vidray.parent.{component}.uri"] = model_source.pinned_uri
            if model_source.run_id:
                tags[f"vidray.parent.{component}.run"] = model_source.run_id
    return tags


def compute_run_key(settings: Mapping[str, object]) -> str:
    """Hash `settings`, with each absolute path replaced by a digest of its content."""
    settings_json = json.dumps(settings, sort_keys=True)
    for path in set(find_absolute_paths(settings)):
        settings_json = settings_json.replace(json.dumps(str(path)), compute_sampled_digest(path))
    return hashlib.sha256(settings_json.encode()).hexdigest()[:KEY_LENGTH]


def compute_sampled_digest(path: Path) -> str:
    """Hash the relative names, sizes and sampled blocks of the model file or directory `path`."""
    digest = hashlib.sha256()
    for file_path in filter(Path.is_file, (path, *sorted(path.rglob("*")))):
        size_bytes = file_path.stat().st_size
        digest.update(f"{file_path.relative_to(path)} {size_bytes}".encode())
        with file_path.open("rb") as stream:
            for offset in range(
                0, size_bytes, max(SAMPLED_BLOCK_BYTES, size_bytes // SAMPLED_BLOCK_COUNT)
            ):
                stream.seek(offset)
                digest.update(stream.read(SAMPLED_BLOCK_BYTES))
    return digest.hexdigest()
