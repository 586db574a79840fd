"""File access for a store in a local directory or an object store."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar, Self

import pyarrow as pa
from pyarrow import fs
from xxhash import xxh3_64_hexdigest

from vidray.errors import StoreError
from vidray.storage.locations import redact_credentials, resolve_filesystem, resolve_location
from vidray.storage.streams import open_atomic_stream

REMOTE_THREAD_COUNT = 16


class MissingFileError(StoreError):
    """A file that the store references does not exist."""


@dataclass(frozen=True)
class StoreFiles:
    """The files under a store's `root`. Each `file_name` is a path relative to `root`."""

    description: ClassVar[str] = "store"
    error_hint: ClassVar[str] = "run `vidray verify STORE --repair`"
    """Appended to the error for a missing or corrupt file."""

    location: str
    filesystem: fs.FileSystem
    root: str

    @classmethod
    def from_location(cls, location: str | os.PathLike[str]) -> Self:
        """Resolve `location`, a local path or storage URI, without checking that it exists."""
        location = resolve_location(os.fspath(location))
        filesystem, root = resolve_filesystem(location)
        return cls(location, filesystem, root.rstrip("/"))

    def __str__(self) -> str:
        return redact_credentials(self.location)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def read_thread_count(self) -> int:
        """The thread count for small reads. In a bucket, concurrency reduces total latency."""
        return 1 if self.is_local else REMOTE_THREAD_COUNT

    def get_path(self, file_name: str) -> str:
        return f"{self.root}/{file_name}"

    def has_file(self, file_name: str) -> bool:
        with self.translate_read_errors(file_name):
            return (
                self.filesystem.get_file_info(self.get_path(file_name)).type != fs.FileType.NotFound
            )

    def list_files(self, directory: str, *, recursive: bool = True) -> dict[str, fs.FileInfo]:
        """Return the files under `directory`, or all its direct entries unless `recursive`."""
        selector = fs.FileSelector(
            self.get_path(directory), allow_not_found=True, recursive=recursive
        )
        with self.translate_read_errors(directory):
            file_infos = self.filesystem.get_file_info(selector)
        return {
            posixpath.relpath(file_info.path, self.root): file_info
            for file_info in file_infos
            if file_info.is_file or not recursive
        }

    def open(self, file_name: str) -> pa.NativeFile:
        """Open `file_name` for random access; a local file is memory-mapped."""
        if self.is_local:
            return pa.memory_map(self.get_path(file_name))
        return self.filesystem.open_input_file(self.get_path(file_name))

    def read_mutable_file(self, file_name: str) -> bytes:
        """Read the small file `file_name`, which a writer may replace concurrently."""
        with self.translate_read_errors(file_name):
            while True:
                with self.open(file_name) as file:
                    content = file.read()
                # A bucket read requests the size and then that many bytes, so a replacement
                # between the two requests returns truncated content.
                if len(content) == self.filesystem.get_file_info(self.get_path(file_name)).size:
                    return content

    def read_buffer(self, file_name: str, checksum: str | None = None) -> pa.Buffer:
        """Return the content of `file_name`, verified against the XXH3 `checksum` if given."""
        with self.translate_read_errors(file_name), self.open(file_name) as file:
            content = file.read_buffer()
            if checksum is not None and xxh3_64_hexdigest(content) != checksum:
                raise ValueError("checksum mismatch")
        return content

    def read_table(self, file_name: str, checksum: str | None = None) -> pa.Table:
        content = self.read_buffer(file_name, checksum)
        with self.translate_read_errors(file_name):
            return pa.ipc.open_file(content).read_all()

    def read_unmapped_table(self, file_name: str) -> pa.Table:
        """Read `file_name` without mmap, since a process is limited to about 65,000 mappings."""
        with (
            self.translate_read_errors(file_name),
            self.filesystem.open_input_file(self.get_path(file_name)) as file,
        ):
            return pa.ipc.open_file(file.read_buffer()).read_all()

    def open_output_stream(self, file_name: str) -> AbstractContextManager[pa.NativeFile]:
        """Return a stream that replaces `file_name` atomically, as all writes of this class do."""
        return open_atomic_stream(self.filesystem, self.get_path(file_name))

    def write_buffer(self, file_name: str, content: pa.Buffer | bytes) -> None:
        with self.open_output_stream(file_name) as stream:
            stream.write(content)

    @contextmanager
    def open_table_writer(
        self, file_name: str, schema: pa.Schema
    ) -> Iterator[pa.RecordBatchFileWriter]:
        with (
            self.open_output_stream(file_name) as stream,
            pa.ipc.new_file(stream, schema) as writer,
        ):
            yield writer

    def write_table(self, file_name: str, table: pa.Table) -> None:
        with self.open_table_writer(file_name, table.schema) as writer:
            writer.write_table(table)

    def delete_file(self, file_name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.get_path(file_name))

    def delete_directory(self, directory: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.get_path(directory))

    def create_corruption_error(self, file_name: str, cause: object) -> StoreError:
        return StoreError(
            f"The file {file_name} of the {self.description} {self} is corrupt ({cause}). "
            f"Restore it or {self.error_hint}."
        )

    @contextmanager
    def translate_read_errors(self, file_name: str) -> Iterator[None]:
        """Translate a failure to read `file_name` into a `StoreError`.

        The message ends with `error_hint` if the file is missing or corrupt.
        """
        try:
            yield
        except FileNotFoundError as error:
            raise MissingFileError(
                f"The file {file_name} of the {self.description} {self} is missing. If the "
                f"{self.description} has changed, open it again; otherwise restore the file or "
                f"{self.error_hint}."
            ) from error
        except (pa.ArrowException, ValueError, LookupError) as error:
            raise self.create_corruption_error(file_name, error) from error
        except OSError as error:
            raise StoreError(
                f"Cannot read {file_name} of the {self.description} {self}: {error}"
            ) from error
