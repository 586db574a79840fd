"""Scheduling the indexing of uploads, with retries after crashes and restarts."""

import asyncio
import errno
import logging
from collections import Counter
from contextlib import suppress

from vidray_serving.errors import ModelUnavailableError, UnavailableError
from vidray_serving.library import IndexingOutcome, Upload
from vidray_serving.releases.release import Release
from vidray_serving.service.backend import StageQueue

MAX_ATTEMPTS = 3
BACKLOG_CONCURRENCY = 8
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

logger = logging.getLogger(__name__)


class IndexingScheduler:
    """Runs at most one indexing task per upload and library key."""

    def __init__(self, indexer_queue: StageQueue) -> None:
        self._indexer_queue = indexer_queue
        self._tasks: dict[tuple[str, str], asyncio.Task[Exception | None]] = {}
        self._failure_counts: Counter[tuple[str, str]] = Counter()

    def submit_upload(self, release: Release, upload: Upload) -> asyncio.Task[Exception | None]:
        """Return the task that indexes `upload` for `release`.

        Its result is a full disk's `OSError` or a `ModelUnavailableError`, which the video did not
        cause, or else None.
        """
        task_key = upload.id, release.library_key
        if task_key not in self._tasks:
            self._tasks[task_key] = asyncio.create_task(self._index_upload(release, upload))
            self._tasks[task_key].add_done_callback(lambda _: self._tasks.pop(task_key))
        return self._tasks[task_key]

    async def index_backlog(self, release: Release) -> bool:
        """Index the pending uploads of `release`, and return whether there were any.

        If a task of `submit_upload` returns an error, raise `UnavailableError`, because an
        immediate retry would fail too.
        """
        uploads = await asyncio.to_thread(release.library.list_pending_uploads, release.library_key)
        semaphore = asyncio.Semaphore(BACKLOG_CONCURRENCY)

        async def index_upload(upload: Upload) -> Exception | None:
            async with semaphore:
                return await self.submit_upload(release, upload)

        if errors := list(filter(None, await asyncio.gather(*map(index_upload, uploads)))):
            raise UnavailableError(f"{len(errors)} uploads are waiting to be indexed: {errors[0]}")
        return bool(uploads)

    async def _index_upload(self, release: Release, upload: Upload) -> Exception | None:
        task_key = upload.id, release.library_key
        try:
            await self._indexer_queue.call_stage("index_upload", release, upload)
        except Exception as error:
            logger.exception("Failed to index upload %s", upload.id)
            is_disk_full = isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS
            if is_disk_full or isinstance(error, ModelUnavailableError):
                return error
            self._failure_counts[task_key] += 1
            if self._failure_counts[task_key] < MAX_ATTEMPTS:
                return None
            failure_reason = f"indexing failed {MAX_ATTEMPTS} times; see the server's log"
            with suppress(OSError):
                upload.write_outcome(release.library_key, IndexingOutcome(reason=failure_reason))
        del self._failure_counts[task_key]
        return None
