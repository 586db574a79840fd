"""Checksums of files and JSON values, and memoization keyed by a file's state."""

import hashlib
import json
import time
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import xxhash

MAX_TIMESTAMP_GRANULARITY_NS = 2 * 10**9

Result = TypeVar("Result")


def compute_file_checksum(path: Path) -> str:
    """Return the XXH3-64 of the content of the file at `path`, in hexadecimal."""
    # With mmap, a concurrent truncation would terminate the process with SIGBUS.
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def compute_json_checksum(value: object) -> str:
    """Return the XXH3-64 of `value` as JSON with sorted keys; other types are converted by `str`.

    Stores and exports record the result, so the serialization must not change.
    """
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def call_memoized_by_file_state(function: Callable[[Path], Result], path: Path) -> Result:
    """Return `function(path)`, memoized by the file's inode, size and timestamps."""
    file_status = path.stat()
    # A second write within `MAX_TIMESTAMP_GRANULARITY_NS` may leave the timestamps unchanged.
    if abs(time.time_ns() - file_status.st_ctime_ns) < MAX_TIMESTAMP_GRANULARITY_NS:
        return function(path)
    file_state = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")(file_status)
    return _call_cached_function(function, path, file_state)


@lru_cache(1024)
def _call_cached_function(function: Callable[[Path], Any], path: Path, file_state: object) -> Any:
    return function(path)
