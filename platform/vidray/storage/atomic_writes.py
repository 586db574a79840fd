"""Atomic writes of local files. For Arrow file systems, see `vidray.storage.streams`."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vidray.errors import StoreError

PARTIAL_SUFFIX = ".partial"


def generate_unique_name() -> str:
    """Return 16 random hexadecimal digits."""
    return secrets.token_hex(8)


def generate_partial_path(path: str | Path) -> str:
    """Return a unique temporary sibling of `path`: `PATH.RANDOM.partial`."""
    return f"{path}.{generate_unique_name()}{PARTIAL_SUFFIX}"


def sync_path(path: str | Path) -> None:
    """Flush the file or the directory entries at `path` to disk with `fsync`."""
    file_descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file_descriptor)
    finally:
        os.close(file_descriptor)


@contextmanager
def stage_file(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path`, or deleted if the block raises.

    The parent directory is not created, so a write cannot restore a deleted directory.
    With `durable`, the file and its directory entry are flushed to disk.
    """
    partial_path = Path(generate_partial_path(path))
    try:
        yield partial_path
        if durable:
            sync_path(partial_path)
        partial_path.replace(path)
    finally:
        with suppress(OSError):
            partial_path.unlink()
    if durable:
        sync_path(path.parent)


def write_file_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` with `content` through `stage_file`, or raise `OSError`."""
    with stage_file(path, durable=durable) as partial_path:
        partial_path.write_bytes(content)


def create_write_error(path: str | Path, error: OSError) -> StoreError:
    """Return the user-facing error for a failed write of `path`."""
    return StoreError(
        f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}. "
        "Check the free space and permissions, then run the command again; finished work is kept."
    )
