"""One upload's directory.

The names of its derived files begin with a release's library key, which is a hash of the frame
settings and the encoder that produced them.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from vidray.models.generators.feature_keys import evict_cached_features
from vidray.storage.atomic_writes import write_file_atomically
from vidray.storage.locks import acquire_file_lock
from vidray_serving.errors import CorruptFramesError, CorruptUploadError
from vidray_serving.library.frames_file import FramesFile
from vidray_serving.library.records import read_record
from vidray_serving.library.source_file import SourceFile

VIDEOS_DIRECTORY = "videos"
SCRATCH_DIRECTORY = "scratch"
DERIVED_FILE_PATTERN = re.compile(r"([0-9a-f]{16})\.")


@dataclass(frozen=True)
class IndexingOutcome:
    """The content of `KEY.json`: a failure's `reason`, or `duration` (seconds) and `frames`."""

    reason: str | None = None
    duration: float | None = None
    frames: int | None = None


@dataclass(frozen=True)
class Upload:
    """An uploaded video. After its deletion, every write raises `FileNotFoundError`."""

    directory: Path

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def is_persistent(self) -> bool:
        """False for a video in a chat message, which exists for one request."""
        return self.directory.parent.name == VIDEOS_DIRECTORY

    @property
    def source_file(self) -> SourceFile:
        return SourceFile(self.directory)

    def exists(self) -> bool:
        return self.directory.is_dir()

    def read_name(self) -> str:
        """Return the uploaded file's name or, if its `SourceRecord` is corrupt, `id`."""
        try:
            return self.source_file.read_record().name
        except CorruptUploadError:
            return self.id

    def find_corruption(self) -> str | None:
        """Return the error message for any known corruption of the source file or its record."""
        try:
            if self.is_persistent:
                self.source_file.validate_metadata()
        except CorruptUploadError as error:
            return str(error)
        except FileNotFoundError:
            pass
        return None

    @contextmanager
    def lock_for_indexing(self, library_key: str) -> Iterator[bool]:
        """Yield whether the lock for `library_key` was acquired and indexing is still needed."""
        with acquire_file_lock(self.directory / f"{library_key}.lock", blocking=False) as is_locked:
            for stale_path in self.directory.glob(f"{library_key}.*.partial") if is_locked else ():
                stale_path.unlink()
            yield is_locked and self.get_outcome(library_key) is None

    def write_progress(self, library_key: str, progress: float) -> None:
        progress_path = self.directory / f"{library_key}.progress"
        write_file_atomically(progress_path, str(progress).encode(), durable=False)

    def read_progress(self, library_key: str) -> float:
        """Return the fraction of frames embedded for `library_key`, or 0 if missing or corrupt."""
        try:
            progress = float((self.directory / f"{library_key}.progress").read_bytes())
        except (OSError, ValueError):
            return 0.0
        return progress if 0 <= progress <= 1 else 0.0

    def get_frames_path(self, library_key: str) -> Path:
        return self.directory / f"{library_key}.frames"

    def open_frames_file(self, library_key: str) -> FramesFile:
        return FramesFile(self.get_frames_path(library_key))

    def write_outcome(self, library_key: str, outcome: IndexingOutcome) -> None:
        write_file_atomically(
            self.directory / f"{library_key}.json", json.dumps(asdict(outcome)).encode()
        )

    def delete_outcome(self, library_key: str) -> None:
        (self.directory / f"{library_key}.json").unlink(missing_ok=True)

    def get_outcome(self, library_key: str) -> IndexingOutcome | None:
        """Return a failure if the source file is corrupt, else the outcome for `library_key`."""
        corruption_message = self.find_corruption()
        return (
            IndexingOutcome(reason=corruption_message)
            if corruption_message
            else self.read_outcome(library_key)
        )

    def read_outcome(self, library_key: str) -> IndexingOutcome | None:
        """Return the outcome for `library_key`; None if it is unreadable or frames are missing."""
        try:
            outcome = read_record(self.directory / f"{library_key}.json", IndexingOutcome)
        except (OSError, ValueError):
            return None
        is_ready = outcome.frames is not None and self.get_frames_path(library_key).exists()
        return outcome if outcome.reason or is_ready else None

    def verify_frames(self, library_key: str, outcome: IndexingOutcome) -> None:
        """Raise `CorruptFramesError` unless the frames file opens and agrees with `outcome`."""
        frames_path = self.get_frames_path(library_key)
        stat_result = frames_path.stat()
        _verify_frames_file(frames_path, outcome, (stat_result.st_size, stat_result.st_ctime_ns))

    def list_keys(self) -> set[str]:
        """Return the library keys that have derived files in this directory."""
        matches = (DERIVED_FILE_PATTERN.match(path.name) for path in self.directory.iterdir())
        return {match[1] for match in matches if match}

    def delete_derived_files(self, library_key: str, current_key: str) -> None:
        """Delete the files of `library_key`, and cached features that `current_key` lacks."""
        with acquire_file_lock(self.directory / f"{library_key}.lock", blocking=False) as is_locked:
            if not is_locked:
                return
            # Delete the outcome first, so that a crash never leaves a ready video without frames.
            self.delete_outcome(library_key)
            shared_hashes = set(map(hash, self._read_jpegs(current_key)))
            jpegs = self._read_jpegs(library_key)
            evict_cached_features(jpeg for jpeg in jpegs if hash(jpeg) not in shared_hashes)
            for path in self.directory.glob(f"{library_key}.*"):
                path.unlink(missing_ok=True)

    def delete_files(self) -> None:
        """Delete `directory` and its frames' cached features. Concurrent deletion is safe."""
        with suppress(FileNotFoundError):
            for path in self.directory.glob("*.frames"):
                evict_cached_features(self._read_jpegs(path.stem))
        shutil.rmtree(self.directory, ignore_errors=True)

    def _read_jpegs(self, library_key: str) -> Iterator[bytes]:
        with suppress(CorruptFramesError):
            yield from self.open_frames_file(library_key).read_unverified_jpegs()


@lru_cache(4096)
def _verify_frames_file(path: Path, outcome: IndexingOutcome, file_state: object) -> None:
    """Verify `path` once per `file_state`, as the web page lists every upload repeatedly."""
    FramesFile(path).verify_outcome(outcome.frames, outcome.duration)
