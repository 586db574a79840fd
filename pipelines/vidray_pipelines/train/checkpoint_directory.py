"""An unfinished run's checkpoint and best model, in a local directory or a bucket.

Files are written under unique names and are valid only once `METADATA_FILE` refers to them, so a
partially written checkpoint is never loaded.
"""

import json
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pyarrow import fs

from vidray.errors import RecipeError
from vidray.storage.atomic_writes import create_write_error, sync_path
from vidray.storage.json_parsing import parse_json, validate_format_version
from vidray.storage.locations import join_location
from vidray.store.files import StoreFiles
from vidray_pipelines.tracking.lineage import KEY_LENGTH

FORMAT_VERSION = 2
METADATA_FILE = "progress.json"
STOP_FILE = "stop"
"""If this file exists, the workers save a checkpoint and exit."""
STATE_PREFIX, MODEL_PREFIX = "state-", "model-"


@dataclass(frozen=True)
class CheckpointMetadata:
    """The content of `METADATA_FILE`, whose keys are these field names."""

    run_id: str
    micro_batch_size: int
    """Fixed across worker counts, because in-batch negatives and random numbers depend on it."""
    precision: str | None = None
    """The resolved `engine.precision`, which is fixed when the hardware changes."""
    step: int = 0
    loss: float = 0.0
    state: str | None = None
    """The subdirectory of the DeepSpeed checkpoint."""
    workers: int = 0
    """The number of workers that wrote `state`."""
    model: str | None = None
    """The subdirectory of the export with the highest validation `score`."""
    score: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    unsent: list[tuple[str, float, int, int]] = field(default_factory=list)
    """The `MetricPoint`s that could not be logged to MLflow when training ended."""
    identity: dict[str, Any] | None = None
    """The result of `RunIdentity.to_record`, or None in format version 1."""
    is_validation_pending: bool = False
    """Whether `step` ends an epoch that has not been validated."""

    def is_complete(self, step_count: int) -> bool:
        return self.step >= step_count and not self.is_validation_pending


class CheckpointDirectory(StoreFiles):
    """The checkpoint directory of one run, `checkpoint_folder/NAME-KEY`."""

    description = "checkpoint directory"
    error_hint = "restart with resume=false"

    @classmethod
    def list_runs(cls, root: str, run_name: str) -> dict[str, Self]:
        """Return the directories under `root` of the runs called `run_name`, by run key."""
        pattern = re.compile(rf"{re.escape(run_name)}-([0-9a-f]{{{KEY_LENGTH}}})")
        return {
            match[1]: cls.from_location(join_location(root, directory_name))
            for directory_name in sorted(cls.from_location(root).list_files("", recursive=False))
            if (match := pattern.fullmatch(directory_name))
        }

    def read_metadata(self) -> CheckpointMetadata | None:
        """Return the committed metadata, or None if the run has not started."""
        if not self.has_file(METADATA_FILE):
            return None
        path = self.get_path(METADATA_FILE)
        try:
            record = parse_json(self.read_mutable_file(METADATA_FILE))
            validate_format_version(record.pop("format"), FORMAT_VERSION, path, RecipeError)
            return CheckpointMetadata(**record)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            message = f"{path} is corrupt ({error!r}). To restart, add resume=false."
            raise RecipeError(message) from error

    def require_metadata(self) -> CheckpointMetadata:
        if not (metadata := self.read_metadata()):
            raise RecipeError(f"{METADATA_FILE} was deleted from {self} during the run.")
        return metadata

    def commit_metadata(self, metadata: CheckpointMetadata) -> None:
        """Write `metadata` atomically, and delete the subdirectories that it supersedes."""
        record = {"format": FORMAT_VERSION, **asdict(metadata)}
        self.write_buffer(METADATA_FILE, json.dumps(record).encode())
        self.delete_unreferenced_files()

    def delete_unreferenced_files(self, retained_name: str | None = None) -> None:
        """Delete the checkpoints and models that are neither committed nor `retained_name`."""
        metadata = self.read_metadata()
        retained_names = {retained_name, *((metadata.state, metadata.model) if metadata else ())}
        for name in self.list_files("", recursive=False):
            if name.startswith((STATE_PREFIX, MODEL_PREFIX)) and name not in retained_names:
                self.delete_directory(name)

    def request_stop(self) -> None:
        self.write_buffer(STOP_FILE, b"")

    def is_stop_requested(self) -> bool:
        return self.has_file(STOP_FILE)

    def clear_stop_request(self) -> None:
        if self.is_stop_requested():
            self.delete_file(STOP_FILE)

    @contextmanager
    def write_subdirectory(self, name: str) -> Iterator[Path]:
        """Yield a local directory whose files are durably in `name` on exit. Ranks may share it."""
        target_path = self.get_path(name)
        try:
            if self.is_local:
                Path(target_path).mkdir(parents=True, exist_ok=True)
                yield Path(target_path)
                for path in (*Path(target_path).rglob("*"), Path(target_path)):
                    sync_path(path)
                return
            with tempfile.TemporaryDirectory(prefix="vidray-upload-") as local_path:
                yield Path(local_path)
                _copy_tree(fs.LocalFileSystem(), local_path, self.filesystem, target_path)
        except OSError as error:
            raise create_write_error(target_path, error) from error

    @contextmanager
    def read_subdirectory(self, name: str) -> Iterator[Path]:
        """Yield the subdirectory `name` as a local path, downloading it from a bucket."""
        source_path = self.get_path(name)
        if self.is_local:
            yield Path(source_path)
            return
        with tempfile.TemporaryDirectory(prefix="vidray-download-") as local_path:
            with self.translate_read_errors(name):
                _copy_tree(self.filesystem, source_path, fs.LocalFileSystem(), local_path)
            yield Path(local_path)

    def delete_all_files(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.root)


def _copy_tree(
    source_fs: fs.FileSystem, source_root: str, target_fs: fs.FileSystem, target_root: str
) -> None:
    for entry in source_fs.get_file_info(fs.FileSelector(source_root, recursive=True)):
        if entry.is_file:
            path = posixpath.join(target_root, posixpath.relpath(entry.path, source_root))
            if isinstance(target_fs, fs.LocalFileSystem):
                target_fs.create_dir(posixpath.dirname(path))
            fs.copy_files(entry.path, path, source_fs, target_fs)
