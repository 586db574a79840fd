"""The last release that was served: the fallback for an API whose settings cannot be served."""

import logging
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from vidray import __version__
from vidray.errors import VidrayError
from vidray.runtime.home import get_home_directory
from vidray_serving.library.records import read_record, write_record
from vidray_serving.releases.release import Release, ServedModel, StoreSnapshot, compute_digest
from vidray_serving.settings import ServeSettings
from vidray_serving.snapshots import ModelSnapshot, create_snapshot, get_snapshot_root

logger = logging.getLogger(__name__)


class KeyValueStore(Protocol):
    """A key-value store that all nodes of a cluster share. `dict` implements this protocol."""

    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, value: bytes, /) -> None: ...


@dataclass(frozen=True)
class LastGoodRelease:
    """The last served release. `store_snapshot` is None without a store or if read from disk."""

    model: ServedModel
    library_key: str
    store_snapshot: StoreSnapshot | None = None


@dataclass(frozen=True)
class ServedRecord:
    """The content of `served-NAME.json`."""

    source: str | None
    key: str
    snapshots: tuple[ModelSnapshot, ...] = ()


class LastGoodStore:
    """Saves the served release to `cluster_store` for other nodes, and to a file for restarts."""

    def __init__(self, settings: ServeSettings, cluster_store: KeyValueStore) -> None:
        self._settings = settings
        self._cluster_store = cluster_store
        self._record_name = f"served-{compute_digest(settings.model, settings.retriever)}"
        self._cluster_key = f"{self._record_name}-{compute_digest(__version__, settings.store)}"

    def save_release(self, release: Release) -> None:
        self.save_to_cluster(release)
        record = ServedRecord(release.model.source, release.library_key, release.model.snapshots)
        try:
            write_record(self._get_record_path(), record)
        except OSError:
            # A full disk must not stop the service from answering questions.
            logger.exception("Failed to record the served version in %s.json", self._record_name)

    def save_to_cluster(self, release: Release) -> None:
        last_good_release = LastGoodRelease(
            release.model, release.library_key, release.store_snapshot
        )
        self._cluster_store[self._cluster_key] = pickle.dumps(last_good_release)

    def load_release(self) -> LastGoodRelease | None:
        return self.load_from_cluster() or self._load_from_file()

    def load_from_cluster(self) -> LastGoodRelease | None:
        pickled_release = self._cluster_store.get(self._cluster_key)
        return pickle.loads(pickled_release) if pickled_release else None

    def _load_from_file(self) -> LastGoodRelease | None:
        """Return None if the `ServedRecord` is missing or corrupt, or its model is deleted."""
        try:
            record = read_record(self._get_record_path(), ServedRecord)
            root_directory = get_snapshot_root()
            snapshots = {
                stored_snapshot.source: replace(stored_snapshot, root=root_directory)
                for stored_snapshot in record.snapshots
            }

            def restore_snapshot(source_path: Path) -> ModelSnapshot:
                snapshot = snapshots.get(source_path) or create_snapshot(source_path, None)
                snapshot.fetch_files()
                return snapshot

            model = ServedModel.from_source(
                record.source, self._settings, restore_snapshot, snapshots
            )
        except (OSError, ValueError, VidrayError):
            return None
        return LastGoodRelease(model, record.key)

    def _get_record_path(self) -> Path:
        settings = self._settings
        root_directory = (
            settings.library_directory if settings.uploads else get_home_directory("serving")
        )
        return root_directory / f"{self._record_name}.json"
