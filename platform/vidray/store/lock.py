"""The single-writer lock: a file lock in a local directory, a lease in a bucket."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vidray.errors import StoreError
from vidray.storage.atomic_writes import create_write_error, generate_unique_name
from vidray.storage.locks import acquire_file_lock
from vidray.store.files import StoreFiles
from vidray.store.tables import compute_key

LOCK_DIRECTORY = "locks"
RENEWAL_SECONDS = 10
LEASE_SECONDS = 60


@contextmanager
def acquire_write_lock(
    files: StoreFiles, operation_name: str = "ingest or maintenance command"
) -> Iterator[Callable[[], None]]:
    """Hold the lock of `files`, and yield a function that raises `StoreError` if it is lost."""
    busy_message = (
        f"Another {operation_name} is writing to {files}. Run this one when it has finished."
    )
    acquire_lock = _acquire_local_lock if files.is_local else acquire_lease
    with ExitStack() as stack:
        try:
            check_lock = stack.enter_context(acquire_lock(files, busy_message))
        except OSError as error:
            raise create_write_error(str(files), error) from error
        yield check_lock


@contextmanager
def _acquire_local_lock(files: StoreFiles, busy_message: str) -> Iterator[Callable[[], None]]:
    path = Path(files.get_path(LOCK_DIRECTORY), "writer")
    path.parent.mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(path, blocking=False) as is_acquired:
        if not is_acquired:
            raise StoreError(busy_message)
        yield lambda: None


@contextmanager
def acquire_lease(files: StoreFiles, busy_message: str) -> Iterator[Callable[[], None]]:
    """Hold a lease on `files`, or raise `StoreError` with `busy_message` if another writer has one.

    The lease file is created before all leases are listed, so concurrent writers cannot both
    succeed. It is empty while the lease is requested, and holds the host name once it is acquired.
    """
    lease_name = f"{LOCK_DIRECTORY}/{_compute_host_id()}-{os.getpid()}-{generate_unique_name()}"
    lease_content = f"{socket.gethostname()}\n"
    release_event = threading.Event()

    def write_lease(content: str) -> None:
        with files.filesystem.open_output_stream(files.get_path(lease_name)) as stream:
            stream.write(content.encode())

    def renew_lease() -> None:
        while not release_event.wait(RENEWAL_SECONDS):
            # Ignore a failed renewal, because `LEASE_SECONDS` is several times `RENEWAL_SECONDS`.
            with suppress(OSError, StoreError):
                if files.has_file(lease_name):
                    write_lease(lease_content)

    def check_lease() -> None:
        # A delayed renewal can recreate a deleted lease, so require that no other lease exists.
        leases = files.list_files(LOCK_DIRECTORY)
        if {lease_file for lease_file, lease in leases.items() if lease.size} != {lease_name}:
            raise StoreError(busy_message)

    write_lease("")
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    try:
        leases = files.list_files(LOCK_DIRECTORY)
        # Compute lease ages from the server's timestamps only, since client clocks may differ.
        server_time = max(lease.mtime for lease in leases.values())
        competing_leases = {
            lease_file: lease for lease_file, lease in leases.items() if lease_file != lease_name
        }
        for lease in competing_leases.values():
            is_expired = (server_time - lease.mtime).total_seconds() > LEASE_SECONDS
            if not (is_expired or _is_dead_local_holder(lease.base_name)):
                raise StoreError(
                    f"{busy_message} If it was killed, its lease expires within {LEASE_SECONDS} s."
                )
        write_lease(lease_content)
        renewal_thread.start()
        for lease_file in competing_leases:
            files.delete_file(lease_file)
        yield check_lease
    finally:
        release_event.set()
        if renewal_thread.is_alive():
            renewal_thread.join()
        with suppress(OSError):
            files.delete_file(lease_name)


def _compute_host_id() -> str:
    """Hash the host name and the PID namespace, since containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{compute_key(socket.gethostname(), namespace.exists() and namespace.stat().st_ino):x}"


def _is_dead_local_holder(lease_name: str) -> bool:
    host_id, _, suffix = lease_name.partition("-")
    if host_id != _compute_host_id():
        return False
    try:
        os.kill(int(suffix.partition("-")[0]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
