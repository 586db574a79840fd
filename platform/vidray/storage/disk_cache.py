"""A size-limited disk cache that is shared between processes."""

import math
import os
from contextlib import suppress

import xxhash

from vidray.errors import VidrayError
from vidray.runtime.home import get_home_directory
from vidray.storage.atomic_writes import stage_file

DEFAULT_LIMIT_GB = 10.0
CHECKSUM_BYTES = 8


class DiskCache:
    """A key-value cache in `VIDRAY_HOME/cache`, with LRU eviction above `VIDRAY_CACHE_GB`.

    Each file holds a checksum of its key and value, then the value.
    """

    def __init__(self) -> None:
        self.limit_bytes = _read_limit_bytes()
        self.directory = get_home_directory("cache")
        self._free_bytes = 0.0

    @property
    def is_enabled(self) -> bool:
        return self.limit_bytes > 0

    def read_entry(self, key: str) -> bytes | None:
        """Return the value of `key`, or None if it is absent, unreadable or corrupt."""
        if not self.is_enabled:
            return None
        path = self.directory / key
        with suppress(OSError):
            with path.open("rb") as file:
                checksum, value = file.read(CHECKSUM_BYTES), file.read()
            if checksum == _compute_entry_checksum(key, value):
                with suppress(OSError):
                    os.utime(path)
                return value
            self.delete_entry(key)
        return None

    def write_entry(self, key: str, value: bytes) -> None:
        """Store `value` under `key`, unless it exceeds `limit_bytes` or the write fails."""
        entry_bytes = CHECKSUM_BYTES + len(value)
        if entry_bytes > self.limit_bytes:
            return
        # Caching is optional, so a write error such as a full disk must not fail the caller.
        with suppress(OSError):
            if entry_bytes > self._free_bytes:
                self._evict_entries(entry_bytes)
            self._free_bytes -= entry_bytes
            with stage_file(self.directory / key, durable=False) as partial_path:
                partial_path.touch(mode=0o600)
                with partial_path.open("wb") as file:
                    file.writelines([_compute_entry_checksum(key, value), value])

    def delete_entry(self, key: str) -> None:
        with suppress(OSError):
            (self.directory / key).unlink()

    def _evict_entries(self, required_bytes: int) -> None:
        # Scanning the directory is slow, so evict until at least `limit_bytes / 20` bytes are free.
        self._free_bytes = max(required_bytes, self.limit_bytes / 20)
        cache_entries = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):
                file_status = path.stat()
                cache_entries.append((file_status.st_mtime_ns, file_status.st_size, path))
        excess_bytes = (
            sum(size_bytes for _, size_bytes, _ in cache_entries)
            + self._free_bytes
            - self.limit_bytes
        )
        for _, size_bytes, path in sorted(cache_entries):
            if excess_bytes <= 0:
                break
            path.unlink(missing_ok=True)
            excess_bytes -= size_bytes


def _read_limit_bytes() -> float:
    limit_gb = os.environ.get("VIDRAY_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= (limit_bytes := float(limit_gb) * 1e9) < math.inf:
            return limit_bytes
    raise VidrayError(
        f"VIDRAY_CACHE_GB must be a number that is finite and at least 0, not {limit_gb!r}. "
        "0 disables the cache."
    )


def _compute_entry_checksum(key: str, value: bytes) -> bytes:
    digest = xxhash.xxh3_64(key.encode())
    digest.update(value)
    return digest.digest()
