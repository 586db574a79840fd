"""Atomic output streams on Arrow file systems: local directories and object stores."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from vidray.storage.atomic_writes import create_write_error, generate_partial_path, stage_file


@contextmanager
def open_atomic_stream(filesystem: fs.FileSystem, path: str) -> Iterator[pa.NativeFile]:
    """Yield a stream whose content replaces `path` atomically, unless the block raises.

    Parent directories are created, and an `OSError` is raised as a `StoreError`.
    """
    try:
        with (
            _stage_output(filesystem, path) as (staging_filesystem, staging_path),
            staging_filesystem.open_output_stream(staging_path, compression=None) as stream,
        ):
            yield stream
    except OSError as error:
        raise create_write_error(path, error) from error


@contextmanager
def _stage_output(filesystem: fs.FileSystem, path: str) -> Iterator[tuple[fs.FileSystem, str]]:
    """Yield the file system and path of a temporary file that then becomes `path`."""
    if isinstance(filesystem, fs.LocalFileSystem):
        filesystem.create_dir(str(Path(path).parent))
        with stage_file(Path(path)) as staging_path:
            yield filesystem, str(staging_path)
    elif filesystem.type_name == "s3":
        # Buffer locally, because closing an incomplete S3 stream would publish the object.
        local_filesystem = fs.LocalFileSystem()
        with tempfile.NamedTemporaryFile(prefix="vidray-upload-") as buffer_file:
            yield local_filesystem, buffer_file.name
            # Upload in one native call, which no Python exception can interrupt.
            fs.copy_files(buffer_file.name, path, local_filesystem, filesystem, use_threads=False)
    else:
        partial_path = generate_partial_path(path)
        try:
            yield filesystem, partial_path
            filesystem.move(partial_path, path)
        except BaseException:
            with suppress(OSError):
                filesystem.delete_file(partial_path)
            raise
