"""A model directory's content at one moment, and its verified copy on each node."""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vidray.errors import ModelError
from vidray.runtime.home import get_home_directory
from vidray.storage.directory_copies import (
    ChecksumMismatchError,
    copy_verified_directory,
    is_directory_intact,
)
from vidray.storage.locks import acquire_file_lock
from vidray_serving.library.pruning import LEASE_SECONDS

LOCK_NAME = ".lock"
CHUNK_BYTES = 32 * 2**20

FileState = tuple[int, int, int]
"""A file's size, and its modification and change times in nanoseconds."""
FileCopier = Callable[[str, Path], object]
"""Copies the file with a relative path to a destination."""


def get_snapshot_root() -> Path:
    return get_home_directory("serving", "models")


@dataclass(frozen=True)
class ModelSnapshot:
    """The files of the directory `source`, which each node copies to a directory under `root`."""

    source: Path
    root: Path
    checksums: dict[str, str]
    """The XXH3-64 of each file, by relative path."""
    source_file_states: dict[str, FileState]

    @property
    def directory(self) -> Path:
        """The copy's directory. Its name is a hash of `checksums`, so its files never change."""
        hash_input = repr(sorted(self.checksums.items())).encode()
        return self.root / hashlib.sha256(hash_input).hexdigest()[:16]

    def fetch_files(self) -> None:
        """Copy the files from `source` or another node, unless this node has an intact copy."""
        try:
            if not is_directory_intact(self.directory, self.checksums):
                self.root.mkdir(parents=True, exist_ok=True)
                with acquire_file_lock(self.root / LOCK_NAME):
                    if not is_directory_intact(self.directory, self.checksums):
                        self._copy_files()
            os.utime(self.directory)
        except OSError as error:
            raise ModelError(
                f"Cannot copy the model {self.source} to {self.root}: {error}. "
                "Free some disk space, or set VIDRAY_HOME to another directory."
            ) from error

    def _copy_files(self) -> None:
        def copy_all_files(copy_file: FileCopier, staging_directory: Path) -> None:
            for relative_path in self.checksums:
                (staging_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    copy_file(relative_path, staging_directory / relative_path)

        for file_copier in self._iterate_copiers():
            copy_files = partial(copy_all_files, file_copier)
            try:
                copy_verified_directory(copy_files, self.directory, self.checksums)
                return
            except ChecksumMismatchError as error:
                changed_path = self.source / error.relative_path
        raise ModelError(
            f"{changed_path} has changed since this version was read, "
            "and no node has a copy of the version."
        )

    def _iterate_copiers(self) -> Iterator[FileCopier]:
        yield lambda relative_path, destination_path: shutil.copyfile(
            self.source / relative_path, destination_path
        )
        for node_id in find_nodes_with_directory(self.directory):
            yield partial(copy_from_node, node_id, self.directory)


def prune_snapshots(active_snapshots: Collection[ModelSnapshot]) -> None:
    """Renew the leases of `active_snapshots`, and delete this node's expired snapshots.

    A lease is the modification time of a snapshot's `directory`, and lasts `LEASE_SECONDS`. Leases
    are needed because other services may share the snapshot's `root`.
    """
    for snapshot in active_snapshots:
        with suppress(FileNotFoundError):
            os.utime(snapshot.directory)
    active_directories = {snapshot.directory for snapshot in active_snapshots}
    for snapshot_root in {get_snapshot_root(), *(snapshot.root for snapshot in active_snapshots)}:
        lock_path = snapshot_root / LOCK_NAME
        with suppress(FileNotFoundError), acquire_file_lock(lock_path, blocking=False) as is_locked:
            if not is_locked:
                continue
            # Read the file system's clock from `lock_path`, since the nodes' clocks may differ.
            os.utime(lock_path)
            expiry_time = lock_path.stat().st_mtime - LEASE_SECONDS
            for directory in set(snapshot_root.glob("[!.]*")) - active_directories:
                if directory.stat().st_mtime < expiry_time:
                    shutil.rmtree(directory, ignore_errors=True)


def find_nodes_with_directory(directory: Path) -> list[str]:
    """Return the ids of the other nodes that have `directory`."""
    import ray

    from vidray_pipelines.cluster.nodes import run_on_other_nodes

    def get_node_id() -> str | None:
        return ray.get_runtime_context().get_node_id() if directory.is_dir() else None

    node_results = run_on_other_nodes(get_node_id) if ray.is_initialized() else []
    return [node_id for _, node_id in node_results if node_id]


def copy_from_node(
    node_id: str, directory: Path, relative_path: str, destination_path: Path
) -> None:
    """Copy `directory / relative_path` from `node_id` to `destination_path`.

    Raise `FileNotFoundError` if that node fails.
    """
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def read_chunk(offset: int) -> bytes:
        with (directory / relative_path).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    scheduling_strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    read_chunk_task = ray.remote(
        num_cpus=0, max_retries=0, scheduling_strategy=scheduling_strategy
    )(read_chunk)
    try:
        with destination_path.open("wb") as file:
            while chunk := ray.get(read_chunk_task.remote(file.tell())):
                file.write(chunk)
    except RayError as error:
        raise FileNotFoundError(
            f"Node {node_id} cannot provide {directory / relative_path}"
        ) from error
