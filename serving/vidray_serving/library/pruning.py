"""Deleting the uploads' derived files for library keys that no service uses any more."""

import time
from collections.abc import Collection
from contextlib import suppress

from vidray_serving.library.directory import Library

LEASE_SECONDS = 900
"""The lease duration. It exceeds `REQUEST_TIMEOUT_SECONDS`, as a request uses a single release."""


class LibraryPruner:
    """Each API replica leases its library keys, because other services may share `library`."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._lease_directory = library.get_path("keys")
        self._observation_times: dict[tuple[str, int | None], float] = {}
        """Maps (library key, lease mtime) to the monotonic time of its first observation."""

    def prune_expired_keys(self, current_key: str, active_keys: Collection[str]) -> None:
        """Renew the leases of `active_keys`, and delete the files of keys whose lease expired."""
        self._lease_directory.mkdir(exist_ok=True)
        for library_key in active_keys:
            (self._lease_directory / library_key).touch()
        keys_by_upload = {}
        for upload in self._library.list_uploads():
            with suppress(FileNotFoundError):
                keys_by_upload[upload] = upload.list_keys()
        stored_keys = {key for library_keys in keys_by_upload.values() for key in library_keys}
        leased_keys = {path.name for path in self._lease_directory.iterdir()}
        expired_keys = self._find_expired_keys((leased_keys | stored_keys) - set(active_keys))
        for upload, library_keys in keys_by_upload.items():
            for library_key in library_keys & expired_keys:
                with suppress(FileNotFoundError):
                    upload.delete_derived_files(library_key, current_key)
        for library_key in expired_keys - stored_keys:
            (self._lease_directory / library_key).unlink(missing_ok=True)

    def _find_expired_keys(self, library_keys: set[str]) -> set[str]:
        """Return the `library_keys` whose lease mtime has not changed for `LEASE_SECONDS`.

        The interval is measured with `time.monotonic`, to tolerate clock skew.
        """
        now = time.monotonic()
        leases = [(key, self._read_lease_mtime(key)) for key in library_keys]
        observation_times = {lease: self._observation_times.get(lease, now) for lease in leases}
        self._observation_times = observation_times
        return {
            library_key
            for (library_key, _), start_time in observation_times.items()
            if now - start_time > LEASE_SECONDS
        }

    def _read_lease_mtime(self, library_key: str) -> int | None:
        try:
            return (self._lease_directory / library_key).stat().st_mtime_ns
        except FileNotFoundError:
            return None
