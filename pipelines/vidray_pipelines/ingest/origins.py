"""Reading the origins of clips' bytes (local files, bucket objects and URLs), with prefetching."""

import hashlib
import os
import stat
import tempfile
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from pyarrow import fs

from vidray.errors import DecodeError, VidrayError
from vidray.storage.atomic_writes import create_write_error
from vidray.storage.locations import (
    get_scheme,
    redact_credentials,
    resolve_filesystem,
    resolve_location,
)
from vidray_pipelines.ingest.hosts import Limiter
from vidray_pipelines.ingest.options import DownloadPolicy

REMOTE_THREAD_COUNT = 16
LOCAL_THREAD_COUNT = 2
POLL_SECONDS = 0.5
CHUNK_BYTES = 8 * 2**20


class FileState(NamedTuple):
    """A file's `size` and `modified_ns` (both 0 for a URL), or the `reason` for rejecting it."""

    size: int = 0
    modified_ns: int = 0
    reason: str | None = None


def is_web_url(uri: str) -> bool:
    return get_scheme(uri) in ("http", "https")


def get_local_path(uri: str) -> str | None:
    """Return the local path of `uri`, or None if it is a bucket URI or an HTTP(S) URL."""
    if get_scheme(uri) == "file":
        return resolve_location(uri)
    return None if get_scheme(uri) else uri


def resolve_origin(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the file system and path of `uri`, with one client per bucket, not per file."""
    if get_scheme(uri) in ("", "file"):
        return resolve_filesystem(uri)
    uri_parts = urlsplit(uri)
    filesystem, bucket_root = _resolve_bucket(uri_parts._replace(path="").geturl())
    return filesystem, bucket_root.rstrip("/") + unquote(uri_parts.path)


_resolve_bucket = lru_cache(64)(resolve_filesystem)


def read_file_state(uri: str) -> FileState:
    """Return the state of the file at `uri`. A URL is assumed constant, and not requested."""
    if is_web_url(uri):
        return FileState()
    try:
        if (path := get_local_path(uri)) is None:
            filesystem, path = resolve_origin(uri)
            file_info = filesystem.get_file_info(path)
            if file_info.type == fs.FileType.NotFound:
                raise FileNotFoundError
            is_file = file_info.is_file
            file_state = FileState(file_info.size or 0, file_info.mtime_ns or 0)
        else:
            file_status = os.stat(path)  # noqa: PTH116
            is_file = stat.S_ISREG(file_status.st_mode)
            file_state = FileState(file_status.st_size, file_status.st_mtime_ns)
    except (OSError, ValueError, VidrayError) as error:
        return FileState(reason=redact_credentials(str(create_read_error(uri, error))))
    # Opening a named pipe would block indefinitely.
    return (
        file_state
        if is_file
        else FileState(reason=redact_credentials(f"not a regular file: {uri}"))
    )


def create_read_error(uri: str, error: Exception) -> DecodeError:
    """Return the rejection reason for an `error` while reading `uri`."""
    if isinstance(error, FileNotFoundError):
        return DecodeError(f"file not found: {uri}")
    return DecodeError(f"cannot read file: {error}")


class Origin(NamedTuple):
    """The file at `uri`, or `size` bytes at `offset` in the archive at `uri`."""

    uri: str
    offset: int | None
    size: int | None


class FetchResult(NamedTuple):
    """The local `path` and SHA-256 `digest` of an origin, or the `reason` for its rejection."""

    origin: Origin
    path: str = ""
    digest: bytes = b""
    reason: str | None = None


def fetch_origins(
    origins: list[Origin], policy: DownloadPolicy, limiter: Limiter, cancel_event: threading.Event
) -> Generator[FetchResult, None, None]:
    """Yield a result per item of `origins`, in completion order.

    Each result's temporary file is deleted on the next iteration.
    """
    has_uris = any(get_scheme(origin.uri) for origin in origins)
    thread_count = REMOTE_THREAD_COUNT if has_uris else LOCAL_THREAD_COUNT
    stop_event = threading.Event()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vidray-ingest-")))
        if any(is_web_url(origin.uri) for origin in origins):
            from vidray_pipelines.ingest.download import Downloader

            downloader = Downloader(policy, limiter, stop_event)
            stack.callback(downloader.close)
        pool = stack.enter_context(ThreadPoolExecutor(thread_count))
        stack.callback(stop_event.set)

        def fetch_origin(origin: Origin, copy_path: Path) -> FetchResult:
            try:
                path = str(copy_path)
                if is_web_url(origin.uri):
                    downloader.download_file(origin.uri, copy_path)
                elif origin.offset is None and (local_path := get_local_path(origin.uri)):
                    path = local_path
                else:
                    with copy_path.open("wb") as file:
                        file.writelines(_read_chunks(origin))
                return FetchResult(origin, path, _compute_file_digest(path, origin.uri))
            except DecodeError as error:
                return FetchResult(origin, reason=str(error))
            except OSError as error:
                # A full temporary directory fails the ingest instead of rejecting the clip.
                raise create_write_error(str(copy_path), error) from error

        queued_origins = ((origin, directory / str(index)) for index, origin in enumerate(origins))
        active_fetches: dict[Future[FetchResult], Path] = {}
        while True:
            for origin, copy_path in islice(queued_origins, thread_count - len(active_fetches)):
                active_fetches[pool.submit(fetch_origin, origin, copy_path)] = copy_path
            if not active_fetches:
                return
            wait(active_fetches, POLL_SECONDS, FIRST_COMPLETED)
            if cancel_event.is_set():
                raise InterruptedError
            if future := next((future for future in active_fetches if future.done()), None):
                yield future.result()
                active_fetches.pop(future).unlink(missing_ok=True)


def _compute_file_digest(path: str, uri: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise create_read_error(uri, error) from error


def _read_chunks(origin: Origin) -> Iterable[bytes]:
    try:
        filesystem, path = resolve_origin(origin.uri)
        with filesystem.open_input_file(path) as file:
            start_offset, file_size = origin.offset or 0, file.size()
            end_offset = file_size if origin.size is None else start_offset + origin.size
            if end_offset <= file_size:
                for offset in range(start_offset, end_offset, CHUNK_BYTES):
                    yield file.read_at(min(CHUNK_BYTES, end_offset - offset), offset)
                return
    except (OSError, VidrayError) as error:
        raise create_read_error(origin.uri, error) from error
    raise DecodeError(f"truncated archive: {origin.uri} ends before byte {end_offset}")
