"""The feature cache's keys. This module imports no torch, so any process can evict entries."""

import hashlib
from collections.abc import Iterable

from vidray.storage.disk_cache import DiskCache


def build_feature_key(tower_checksum: str, jpeg: bytes) -> str:
    return f"features-{tower_checksum}-{_hash_jpeg(jpeg)}"


def evict_cached_features(jpegs: Iterable[bytes]) -> None:
    """Delete the cached features of `jpegs` for every vision tower."""
    jpeg_hashes = set(map(_hash_jpeg, jpegs))
    for path in DiskCache().directory.glob("features-*"):
        if path.name.rpartition("-")[2] in jpeg_hashes:
            path.unlink(missing_ok=True)


def _hash_jpeg(jpeg: bytes) -> str:
    return hashlib.sha256(jpeg).hexdigest()[:32]
