"""Downloaded copies of models under `VIDRAY_HOME/models`, which are verified before each use."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vidray.errors import ModelError, VidrayError
from vidray.models.export_checksums import DESCRIPTION_FILE, verify_export
from vidray.runtime.home import get_home_directory
from vidray.runtime.settings import find_absolute_paths
from vidray.storage.atomic_writes import write_file_atomically
from vidray.storage.checksums import compute_file_checksum
from vidray.storage.directory_copies import (
    ChecksumMismatchError,
    copy_verified_directory,
    is_directory_intact,
)
from vidray.storage.json_parsing import parse_json
from vidray.storage.locations import redact_credentials
from vidray_pipelines.tracking.client import (
    create_client,
    get_registry_uri,
    get_tracking_uri,
    translate_mlflow_errors,
)
from vidray_pipelines.tracking.model_sources import ModelSource, find_model_source

DIRECTORY_NAME_LENGTH = 32

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelCopy:
    """A downloaded model. Its record is `{directory}.json`, so `directory` has model files only."""

    directory: Path
    pinned_uri: str
    checksums: dict[str, str] = field(compare=False)
    """The checksum of each file, by relative path."""

    @classmethod
    def read_record(cls, directory: Path) -> "ModelCopy | None":
        """Read the record `{directory}.json`, or return None if it is missing or corrupt."""
        try:
            record = parse_json(Path(f"{directory}.json").read_bytes())
            return cls(directory, str(record["uri"]), dict(record["checksums"]))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write_record(self) -> None:
        record = {"uri": self.pinned_uri, "checksums": self.checksums}
        write_file_atomically(Path(f"{self.directory}.json"), json.dumps(record).encode())

    def is_intact(self) -> bool:
        return bool(self.checksums) and is_directory_intact(self.directory, self.checksums)


@dataclass(frozen=True)
class ModelCopies:
    """This node's downloaded models, which other nodes can download to the same paths."""

    copies: frozenset[ModelCopy] = frozenset()
    tracking_uri: str | None = field(default=None, repr=False)
    registry_uri: str | None = field(default=None, repr=False)

    @classmethod
    def from_settings(cls, *settings: object) -> "ModelCopies":
        """Select the downloads that contain any of the absolute paths in `settings`."""
        download_root = get_home_directory("models")
        ancestors = {
            ancestor for path in find_absolute_paths(settings) for ancestor in (path, *path.parents)
        }
        model_copies = (
            ModelCopy.read_record(path) for path in ancestors if path.parent == download_root
        )
        return cls(frozenset(filter(None, model_copies)), get_tracking_uri(), get_registry_uri())

    def contains_path(self, path: Path) -> bool:
        return any(path.is_relative_to(model_copy.directory) for model_copy in self.copies)

    def strip_download_root(self, text: str) -> str:
        """Strip the downloads' parent directory, which may differ between nodes, from `text`."""
        for model_copy in self.copies:
            text = text.replace(str(model_copy.directory), model_copy.directory.name)
        return text

    def download_missing_copies(self) -> None:
        """Download each copy that is missing or corrupt on this node."""
        for model_copy in self.copies:
            if not model_copy.is_intact():
                with translate_mlflow_errors(f"resolve {model_copy.pinned_uri}", ModelError):
                    client = create_client(self.tracking_uri, self.registry_uri)
                    source = find_model_source(client, model_copy.pinned_uri)
                remote_model = RemoteModel(source, client.tracking_uri)
                remote_model.download_model(model_copy.directory, model_copy.checksums)


class RemoteModel:
    """The files of a `ModelSource` that is not a local path."""

    def __init__(self, source: ModelSource, server_uri: str) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        self.source, self.server_uri = source, server_uri
        with self._translate_errors():
            self._repository = get_artifact_repository(source.artifact_uri, server_uri)
            self._file_sizes = dict(sorted(self._list_files(None)))
            if not self._file_sizes:
                raise ModelError("The artifact is not a non-empty directory.")

    def ensure_copy(self) -> Path:
        """Return an intact copy of the current files, and download them if there is none."""
        directory = get_home_directory("models") / self._compute_directory_name()
        model_copy = ModelCopy.read_record(directory)
        if not (model_copy and model_copy.is_intact()):
            self.download_model(directory)
        elif model_copy.pinned_uri != self.source.pinned_uri:
            # Other nodes download by the recorded `pinned_uri`, whose version may no longer exist.
            with self._translate_errors():
                ModelCopy(directory, self.source.pinned_uri, model_copy.checksums).write_record()
        return directory

    def download_model(
        self, directory: Path, expected_checksums: dict[str, str] | None = None
    ) -> None:
        """Replace the files in `directory` after the complete download has been verified."""
        logger.info("Downloading %s to %s", self.source.pinned_uri, directory)
        with self._translate_errors():
            try:
                checksums = copy_verified_directory(
                    self._download_files, directory, expected_checksums
                )
            except ChecksumMismatchError:
                raise ModelError("Its files changed since another node downloaded them.") from None
            ModelCopy(directory, self.source.pinned_uri, checksums).write_record()

    def _compute_directory_name(self) -> str:
        """Hash the URIs, the file sizes and `DESCRIPTION_FILE`, which has an export's checksums.

        `server_uri` is included, since an `mlflow-artifacts:/` URI is relative to it.
        """
        description_checksum = None
        if DESCRIPTION_FILE in self._file_sizes:
            with self._translate_errors(), tempfile.TemporaryDirectory() as directory:
                description_path = self._repository.download_artifacts(DESCRIPTION_FILE, directory)
                description_checksum = compute_file_checksum(Path(description_path))
        location = list(map(redact_credentials, (self.server_uri, self.source.artifact_uri)))
        identity_json = json.dumps([location, self._file_sizes, description_checksum])
        return hashlib.sha256(identity_json.encode()).hexdigest()[:DIRECTORY_NAME_LENGTH]

    def _list_files(self, subdirectory: str | None) -> Iterator[tuple[str, int | None]]:
        for entry in self._repository.list_artifacts(subdirectory):
            if entry.is_dir:
                yield from self._list_files(entry.path)
            else:
                yield entry.path, entry.file_size

    def _download_files(self, directory: Path) -> dict[str, str]:
        """Download the files to `directory`, verify them, and return the computed checksums."""
        self._repository.download_artifacts("", str(directory))
        for file_name, listed_size in self._file_sizes.items():
            actual_size = (directory / file_name).stat().st_size
            if listed_size not in (None, actual_size):
                raise ModelError(
                    f"Received {actual_size} of the {listed_size} bytes of {file_name}."
                )
        try:
            description = verify_export(directory) if DESCRIPTION_FILE in self._file_sizes else {}
        except ModelError as error:
            message = str(error).replace(str(directory.resolve()), self.source.artifact_uri)
            raise ModelError(message) from error
        file_records = description.get("files", {})
        return {file_name: record["xxh3"] for file_name, record in file_records.items() if record}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        # Each kind of artifact storage raises the exceptions of its own client library.
        except Exception as error:
            error_text = str(error) if isinstance(error, VidrayError) else repr(error)
            uri, artifact_uri = self.source.pinned_uri, self.source.artifact_uri
            message = f"Cannot download {uri} from {artifact_uri}: {error_text}"
            raise ModelError(redact_credentials(message)) from error
