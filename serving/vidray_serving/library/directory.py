"""The library's directory. A video is added or deleted by one atomic rename."""

import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from vidray.errors import StoreError
from vidray.storage.atomic_writes import sync_path, write_file_atomically
from vidray.storage.json_parsing import parse_json, validate_format_version
from vidray.storage.locks import acquire_file_lock
from vidray.store.vectors import ClipVectors
from vidray_serving.errors import UPLOADS_DISABLED_MESSAGE, CorruptFramesError, ForbiddenError
from vidray_serving.library.upload import SCRATCH_DIRECTORY, VIDEOS_DIRECTORY, Upload
from vidray_serving.settings import ServeSettings

FORMAT_VERSION = 1
DESCRIPTION_NAME = "library.json"
ID_PATTERN = re.compile(r"[0-9a-f]{28}")
SCRATCH_LOCK_NAME = "receiving.lock"
MIN_ABANDONED_AGE_SECONDS = 5
OWNERS_DIRECTORY = "owners"


@dataclass(frozen=True)
class Library:
    """The uploads under `directory`. If uploads are disabled, `directory` is None."""

    directory: Path | None

    @classmethod
    def from_settings(cls, settings: ServeSettings) -> "Library":
        return cls.open(settings.library_directory) if settings.uploads else cls(None)

    @classmethod
    def open(cls, directory: Path) -> "Library":
        """Create the library if `directory` is new or empty; rewrite a corrupt `library.json`."""
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # List the files first, since another process may be creating the library.
            paths = set(directory.iterdir()) - {directory / "lost+found"}
            has_files = any(not path.match(f"{DESCRIPTION_NAME}.*.partial") for path in paths)
            if (format_version := _read_format_version(directory)) is None:
                # `delete_abandoned_uploads` must never delete a user's own files.
                if has_files and not _has_library_layout(directory):
                    raise StoreError(f"{directory} contains other files. Use an empty directory.")
                description_json = json.dumps({"format": FORMAT_VERSION}).encode()
                write_file_atomically(directory / DESCRIPTION_NAME, description_json)
            else:
                validate_format_version(format_version, FORMAT_VERSION, f"The library {directory}")
            for subdirectory_name in (VIDEOS_DIRECTORY, SCRATCH_DIRECTORY):
                (directory / subdirectory_name).mkdir(exist_ok=True)
        except OSError as error:
            raise StoreError(f"Cannot use {directory} as the library: {error!r}.") from error
        return cls(directory)

    def get_path(self, *path_parts: str) -> Path:
        """Join `path_parts` to `directory`, or raise `ForbiddenError` if uploads are disabled."""
        if self.directory is None:
            raise ForbiddenError(UPLOADS_DISABLED_MESSAGE)
        return self.directory.joinpath(*path_parts)

    def list_uploads(self) -> list[Upload]:
        """Return the uploads, newest first."""
        paths = sorted(self.get_path(VIDEOS_DIRECTORY).iterdir()) if self.directory else []
        return [Upload(path) for path in paths[::-1] if ID_PATTERN.fullmatch(path.name)]

    def find_upload(self, video_id: str) -> Upload | None:
        upload = Upload(self.directory / VIDEOS_DIRECTORY / video_id) if self.directory else None
        return upload if upload and ID_PATTERN.fullmatch(video_id) and upload.exists() else None

    def list_pending_uploads(self, library_key: str) -> list[Upload]:
        """Return the intact uploads that are not yet indexed under `library_key`, oldest first."""
        uploads = (
            upload for upload in self.list_uploads()[::-1] if not upload.read_outcome(library_key)
        )
        return [upload for upload in uploads if not upload.find_corruption()]

    def count_frames(self, library_key: str) -> int:
        outcomes = (upload.read_outcome(library_key) for upload in self.list_uploads())
        return sum(outcome.frames or 0 for outcome in outcomes if outcome)

    def claim_legacy_key(self, library_key: str, encoder_checksum: str) -> bool:
        """Return whether `encoder_checksum` owns version 0.2.0's derived files under `library_key`.

        Those files record no encoder checksum, so they are assigned to the first served encoder.
        """
        if self.directory is None:
            return False
        owners_directory = self.directory / OWNERS_DIRECTORY
        marker_path = owners_directory / f"{library_key}.{encoder_checksum}"
        if marker_path.exists():
            return True
        if not any(upload.read_outcome(library_key) for upload in self.list_uploads()):
            return False
        # A full disk must not stop the service. The next refresh retries writing `marker_path`.
        with suppress(OSError):
            owners_directory.mkdir(exist_ok=True)
            with acquire_file_lock(owners_directory / "lock"):
                if not any(owners_directory.glob(f"{library_key}.*")):
                    marker_path.touch()
                    sync_path(owners_directory)
        return marker_path.exists() or not any(owners_directory.glob(f"{library_key}.*"))

    @contextmanager
    def create_scratch_upload(self) -> Iterator[Upload]:
        """Yield an empty upload, which is locked during the block and deleted after it."""
        video_id = f"{time.time_ns() // 10**6:012x}{secrets.token_hex(8)}"
        upload = Upload(self.get_path(SCRATCH_DIRECTORY, video_id))
        upload.directory.mkdir()
        try:
            with acquire_file_lock(upload.directory / SCRATCH_LOCK_NAME, blocking=False):
                yield upload
        finally:
            upload.delete_files()

    def add_upload(self, content: BinaryIO, file_name: str) -> Upload:
        """Store `content` under `file_name`, and return once it is flushed to disk."""
        with self.create_scratch_upload() as upload:
            upload.source_file.write_content(content, file_name)
            return self._move_upload(upload, VIDEOS_DIRECTORY)

    def delete_upload(self, upload: Upload) -> None:
        self._move_upload(upload, SCRATCH_DIRECTORY).delete_files()

    def delete_abandoned_uploads(self) -> None:
        """Delete crashed processes' unlocked scratch uploads after `MIN_ABANDONED_AGE_SECONDS`."""
        for path in self.get_path(SCRATCH_DIRECTORY).iterdir():
            # `path` may already be deleted, be a regular file, or belong to another user.
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if time.time() - path.stat().st_mtime > MIN_ABANDONED_AGE_SECONDS:
                    with acquire_file_lock(path / SCRATCH_LOCK_NAME, blocking=False) as is_locked:
                        if is_locked:
                            Upload(path).delete_files()

    def _move_upload(self, upload: Upload, subdirectory_name: str) -> Upload:
        destination = upload.directory.rename(self.get_path(subdirectory_name, upload.id))
        sync_path(self.get_path(VIDEOS_DIRECTORY))
        return Upload(destination)


@dataclass(frozen=True)
class UploadedVectors:
    """Reads the uploads' vectors for the library key `key`, as input to the index."""

    library: Library
    key: str

    def list_clip_ids(self) -> list[str]:
        uploads = self.library.list_uploads()
        return [upload.id for upload in uploads if upload.get_frames_path(self.key).exists()]

    def read_clip_vectors(self, clip: str) -> ClipVectors | None:
        upload = self.library.find_upload(clip)
        if upload and not upload.find_corruption():
            with suppress(FileNotFoundError, CorruptFramesError):
                return upload.open_frames_file(self.key).read_vectors(clip)
        return None


def _read_format_version(directory: Path) -> int | None:
    """Return the format version in `directory`; None if `library.json` is missing or corrupt."""
    try:
        return int(parse_json((directory / DESCRIPTION_NAME).read_bytes())["format"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, OverflowError):
        return None


def _has_library_layout(directory: Path) -> bool:
    """Return whether `directory` has `videos/` and `scratch/`, and both contain only uploads."""
    return all(
        subdirectory.is_dir()
        and all(ID_PATTERN.fullmatch(path.name) for path in subdirectory.glob("[!.]*"))
        for subdirectory in (directory / VIDEOS_DIRECTORY, directory / SCRATCH_DIRECTORY)
    )
