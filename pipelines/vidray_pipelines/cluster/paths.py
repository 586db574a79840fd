"""Rejecting paths that some nodes cannot access, or that Ray deletes after the job."""

import os
import tempfile
from pathlib import Path

from vidray.errors import VidrayError
from vidray.storage.locations import get_scheme, resolve_location
from vidray_pipelines.cluster.connection import connect_to_cluster, is_ray_available

SHARED_STORAGE_HINT = (
    "Use a bucket (s3://bucket/key), or a directory that every node mounts at that path."
)
RAY_WORKING_DIRECTORY = "working_dir_files"
"""The directory in which Ray unpacks a job's `--working-dir`."""


def require_shared_directory(
    location: str | os.PathLike[str], description: str, error_hint: str = SHARED_STORAGE_HINT
) -> None:
    """Raise unless all nodes share the output directory `location`, which need not exist yet."""
    if not (path := _get_path_to_check(location)):
        return None
    if RAY_WORKING_DIRECTORY in path.parts:
        raise VidrayError(
            f"{description} would be in the job's copy of the working directory, which Ray deletes "
            f"afterwards ({path}). {error_hint}"
        )
    directory = next(ancestor for ancestor in (path, *path.parents) if ancestor.is_dir())
    path_description = f"{description}, {path},"
    if not os.access(directory, os.W_OK):
        return _require_path_on_all_nodes(directory, path_description, error_hint)
    with tempfile.NamedTemporaryFile(prefix=".vidray-probe-", dir=directory) as probe_file:
        return _require_path_on_all_nodes(Path(probe_file.name), path_description, error_hint)


def require_readable_path(
    location: str | os.PathLike[str], description: str, error_hint: str = SHARED_STORAGE_HINT
) -> None:
    """Raise unless all nodes can open the input `location`. A copy on each node is sufficient."""
    if (path := _get_path_to_check(location)) and path.exists():
        _require_path_on_all_nodes(path, f"{description}, {path},", error_hint)


def require_readable_model(path: Path, description: str = "The model") -> None:
    """Raise unless all nodes can open the model at `path`."""
    error_hint = "Copy it to every node or, if an MLflow server has it, use models:/NAME@ALIAS."
    require_readable_path(path, description, error_hint)


def _get_path_to_check(location: str | os.PathLike[str]) -> Path | None:
    """Return `location` as a path, or None if it is a URI or no cluster is in use."""
    location = resolve_location(os.fspath(location))
    return Path(location) if is_ray_available() and not get_scheme(location) else None


def _require_path_on_all_nodes(probe_path: Path, path_description: str, error_hint: str) -> None:
    from vidray_pipelines.cluster.nodes import run_on_other_nodes

    def can_open_probe() -> bool:
        # Unlike `exists`, `open` bypasses a network file system's attribute cache.
        try:
            os.close(os.open(probe_path, os.O_RDONLY))
        except OSError:
            return False
        return True

    connect_to_cluster()
    for address, has_access in run_on_other_nodes(can_open_probe):
        if not has_access:
            raise VidrayError(
                f"{path_description} is not shared with the node {address}. {error_hint}"
            )
