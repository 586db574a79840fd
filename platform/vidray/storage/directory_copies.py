"""Copying a directory so that only verified files reach the destination."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from vidray.storage.atomic_writes import generate_partial_path
from vidray.storage.checksums import call_memoized_by_file_state, compute_file_checksum


class ChecksumMismatchError(ValueError):
    """The copied file `relative_path` is missing, unexpected or has a checksum mismatch."""

    def __init__(self, relative_path: str) -> None:
        super().__init__(relative_path)
        self.relative_path = relative_path


def compute_directory_checksums(directory: Path) -> dict[str, str]:
    """Return the memoized checksum of each file under `directory`, by relative POSIX path."""
    return {
        relative_path: call_memoized_by_file_state(compute_file_checksum, directory / relative_path)
        for relative_path in _list_relative_paths(directory)
    }


def is_directory_intact(directory: Path, expected_checksums: Mapping[str, str]) -> bool:
    """Return whether `directory` exists and has exactly the files of `expected_checksums`."""
    try:
        return directory.is_dir() and compute_directory_checksums(directory) == expected_checksums
    except OSError:
        return False


def copy_verified_directory(
    copy_files: Callable[[Path], Mapping[str, str] | None],
    target_directory: Path,
    expected_checksums: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Call `copy_files(staging_directory)`, move the files to `target_directory`, return checksums.

    `copy_files` may return checksums that it has verified. `target_directory` is unchanged if it
    raises, or if the files differ from `expected_checksums` (`ChecksumMismatchError`).
    """
    staging_directory = Path(generate_partial_path(target_directory))
    staging_directory.mkdir(parents=True)
    try:
        verified_checksums = copy_files(staging_directory) or {}
        checksums = {
            relative_path: verified_checksums.get(relative_path)
            or compute_file_checksum(staging_directory / relative_path)
            for relative_path in _list_relative_paths(staging_directory)
        }
        if expected_checksums is not None and checksums != expected_checksums:
            raise ChecksumMismatchError(min(checksums.items() ^ expected_checksums.items())[0])
        try:
            staging_directory.rename(target_directory)
        except OSError:
            _replace_files(staging_directory, target_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    return checksums


def _list_relative_paths(directory: Path) -> set[str]:
    paths = directory.rglob("*")
    return {path.relative_to(directory).as_posix() for path in paths if path.is_file()}


def _replace_files(source_directory: Path, target_directory: Path) -> None:
    """Move the files of `source_directory` into `target_directory`.

    Each file is replaced atomically, so readers never find one missing.
    """
    source_paths = _list_relative_paths(source_directory)
    for relative_path in source_paths:
        (target_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / relative_path).replace(target_directory / relative_path)
    for relative_path in _list_relative_paths(target_directory) - source_paths:
        (target_directory / relative_path).unlink(missing_ok=True)
