"""An upload's source file, and the record of its name, size and checksums."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_hexdigest

from vidray.storage.atomic_writes import sync_path, write_file_atomically
from vidray_serving.errors import CorruptUploadError
from vidray_serving.library.records import read_record, write_record

SOURCE_NAME = "source"
RECORD_NAME = "video.json"
CORRUPTION_MARKER_NAME = "source.corrupt"
BLOCK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class SourceRecord:
    name: str
    size: int | None = None
    """None for an upload of version 0.2.0, which has no `block_checksums` either."""
    block_checksums: list[str] = field(default_factory=list)
    """The XXH3-64 of each block of `BLOCK_BYTES`, so that byte ranges are verified separately."""


@dataclass(frozen=True)
class SourceFile:
    """An uploaded file. Reads raise `CorruptUploadError` if it differs from its `SourceRecord`."""

    upload_directory: Path

    @property
    def path(self) -> Path:
        return self.upload_directory / SOURCE_NAME

    def write_content(self, content: BinaryIO, file_name: str) -> None:
        block_checksums, byte_count = [], 0
        with self.path.open("wb") as file:
            while block := content.read(BLOCK_BYTES):
                block_checksums.append(xxh3_64_hexdigest(block))
                byte_count += file.write(block)
        sync_path(self.path)
        write_record(
            self.upload_directory / RECORD_NAME,
            SourceRecord(file_name, byte_count, block_checksums),
        )

    def read_record(self) -> SourceRecord:
        try:
            return read_record(self.upload_directory / RECORD_NAME, SourceRecord)
        except (OSError, ValueError) as error:
            raise self._create_error(RECORD_NAME, getattr(error, "strerror", error)) from error

    def validate_metadata(self) -> SourceRecord:
        """Return the record; raise `CorruptUploadError` for a wrong size or a corruption marker."""
        record = self.read_record()
        try:
            stat_result = self.path.stat()
        except OSError as error:
            raise self._create_error(SOURCE_NAME, error.strerror) from error
        if record.size not in (None, stat_result.st_size):
            corruption_reason = (
                f"it has {stat_result.st_size} bytes, and {record.size} were uploaded"
            )
            raise self._create_error(SOURCE_NAME, corruption_reason)
        with suppress(OSError):
            corruption_marker = (self.upload_directory / CORRUPTION_MARKER_NAME).read_bytes()
            if corruption_marker == self._get_corruption_marker():
                raise self._create_error(SOURCE_NAME, "its checksum does not match")
        return record

    def verify_content(self) -> None:
        record = self.validate_metadata()
        for _ in self._read_blocks(record, range(len(record.block_checksums))):
            pass

    def read_range(self, start_offset: int, end_offset: int) -> bytes:
        """Return the verified bytes from `start_offset` up to, but excluding, `end_offset`."""
        block_indices = range(start_offset // BLOCK_BYTES, (end_offset - 1) // BLOCK_BYTES + 1)
        content = b"".join(self._read_blocks(self.validate_metadata(), block_indices))
        return content[start_offset % BLOCK_BYTES :][: end_offset - start_offset]

    def _read_blocks(self, record: SourceRecord, block_indices: range) -> Iterator[bytes]:
        corruption_marker, checksums = self._get_corruption_marker(), record.block_checksums
        with self.path.open("rb") as file:
            file.seek(block_indices.start * BLOCK_BYTES)
            for block_index in block_indices:
                block = file.read(BLOCK_BYTES)
                if checksums and xxh3_64_hexdigest(block) != checksums[block_index]:
                    with suppress(OSError):
                        write_file_atomically(
                            self.upload_directory / CORRUPTION_MARKER_NAME, corruption_marker
                        )
                    raise self._create_error(SOURCE_NAME, "its checksum does not match")
                yield block

    def _get_corruption_marker(self) -> bytes:
        """Return the `st_ctime_ns` of `path`, so that restoring the file invalidates a marker."""
        return str(self.path.stat().st_ctime_ns).encode()

    def _create_error(self, file_name: str, reason: object) -> Exception:
        if not self.upload_directory.is_dir():
            return FileNotFoundError(f"{self.upload_directory} has been deleted")
        return CorruptUploadError(
            f"The library's file {self.upload_directory.name}/{file_name} is corrupt: {reason}. "
            "Restore the file, or delete the video and upload it again."
        )
