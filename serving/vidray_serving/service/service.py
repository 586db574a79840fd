"""The operations of the service, and its periodic background tasks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from vidray.errors import DecodeError
from vidray.inference.search import SearchRequest
from vidray.models.interfaces import AnswerRequest
from vidray.retrieval.frame_index import Hit, RelevanceScores
from vidray.runtime.terminal import escape_control_characters
from vidray.schema import Answer, Prompt
from vidray_serving.errors import NotFoundError, UnavailableError
from vidray_serving.library import Upload
from vidray_serving.library.pruning import LibraryPruner
from vidray_serving.metrics import Metrics
from vidray_serving.releases.catalog import Catalog, Video, VideoInfo
from vidray_serving.releases.release import Release
from vidray_serving.service.backend import Backend, Stage, StageQueue
from vidray_serving.service.indexing_scheduler import IndexingScheduler
from vidray_serving.service.rollout import Rollout
from vidray_serving.settings import ServeSettings
from vidray_serving.snapshots import prune_snapshots
from vidray_serving.workers.base import release_freed_memory
from vidray_serving.workers.jobs import AnswerJob, SearchJob

REQUEST_TIMEOUT_SECONDS = 600
BACKOFF_FACTOR = 6
GRACE_FACTOR = 6
"""The multiple of `refresh_seconds` for which a replica retains a model that no API uses."""

logger = logging.getLogger(__name__)


class Service:
    """The state of one API replica. Await `start_serving` before any other method."""

    def __init__(self, settings: ServeSettings, backend: Backend) -> None:
        self.settings = settings
        self.backend = backend
        self.metrics = Metrics()
        self.indexer, self.retriever, self.generator = (
            StageQueue(stage_name, getattr(backend, stage_name), settings.max_pending, self.metrics)
            for stage_name in ("indexer", "retriever", "generator")
        )
        self._scheduler = IndexingScheduler(self.indexer)
        self.rollout = Rollout(settings, backend, self._scheduler)

    @property
    def release(self) -> Release:
        return self.rollout.release

    @property
    def catalog(self) -> Catalog:
        return Catalog(self.release)

    async def start_serving(self) -> None:
        """Load the first release, and start the tasks that run every `refresh_seconds`."""
        await self.rollout.load_initial_release()
        operations: list[Callable[[], Awaitable[object]]] = [
            self._refresh_release,
            self._sync_index,
            self._prune_snapshots,
        ]
        stages = self.backend.indexer, self.backend.retriever, self.backend.generator
        operations += (partial(self._retain_models, stage) for stage in stages if stage)
        if self.settings.uploads:
            operations += (
                lambda: self._scheduler.index_backlog(self.release),
                partial(asyncio.to_thread, self.release.library.delete_abandoned_uploads),
                partial(self._prune_library, LibraryPruner(self.release.library)),
            )
        coroutines = map(self._repeat_operation, operations)
        self._background_tasks = list(map(asyncio.create_task, coroutines))

    async def add_video(self, content: BinaryIO, file_name: str) -> VideoInfo:
        """Store `content` durably under `file_name`, and schedule its indexing."""
        self.indexer.check_capacity()
        upload = await asyncio.to_thread(self.release.library.add_upload, content, file_name)
        self._scheduler.submit_upload(self.release, upload)
        file_name = escape_control_characters(file_name)
        return VideoInfo(upload.id, "indexing", file_name, "upload", progress=0)

    @asynccontextmanager
    async def index_transient_video(
        self, release: Release, write_source: Callable[[Upload], Awaitable[None]]
    ) -> AsyncIterator[Video]:
        """Index the file that `write_source` writes, and yield it as a video of `release`.

        The video exists only during the block, and is never listed or searched.
        """
        self.indexer.check_capacity()
        exit_stack = ExitStack()
        upload = exit_stack.enter_context(release.library.create_scratch_upload())
        try:
            await write_source(upload)
            await self.indexer.call_stage("index_upload", release, upload)
            if (outcome := upload.get_outcome(release.library_key)) and outcome.reason:
                raise DecodeError(f"The video cannot be read: {outcome.reason}")
            yield Video(upload.id, upload.id, upload)
        finally:
            # Deletion hashes every frame, so run it in a thread, shielded from cancellation.
            await asyncio.shield(asyncio.to_thread(exit_stack.close))

    async def delete_video(self, video_id: str) -> None:
        release = self.release

        def delete_and_sync_index() -> None:
            release.library.delete_upload(Catalog(release).get_upload(video_id))
            self.backend.open_index(release).sync_clip(video_id)

        await asyncio.to_thread(delete_and_sync_index)

    async def answer_prompt(
        self, release: Release, video: Video, prompt: Prompt, **options: Any
    ) -> tuple[Answer, RelevanceScores | None]:
        """Answer `prompt` about `video`, and return the answer and any relevance scores.

        `options` override the config of `release.model`.
        """
        model = release.model
        config = model.caption_config if prompt.is_caption else model.question_config
        request = AnswerRequest(prompt, video.id, config.apply_request_options(**options))
        self.generator.check_capacity()
        try:
            async with _enforce_request_timeout():
                if request.config.retrieval_config:
                    job = AnswerJob(release, request, video)
                    request = await self.retriever.run_job("retrieve_evidence", job)
                job = AnswerJob(release, request, video)
                answer = await self.generator.run_job("generate_answers", job)
        except Exception:
            if video.is_deleted():
                raise NotFoundError.from_video_id(video.id) from None
            if video.upload and video.upload.is_persistent:
                # If a stage found the upload corrupt, `get_ready_video` raises a specific error.
                await asyncio.to_thread(Catalog(release).get_ready_video, video.id)
            raise
        return answer, request.retrieval.relevance if request.retrieval else None

    async def search_videos(
        self, query_text: str, hit_count: int, shortlist_size: int | None
    ) -> list[tuple[Hit, Video]]:
        """Return up to `hit_count` hits for `query_text` with their videos, best first."""
        release, config = self.release, self.release.model.question_config
        job = SearchJob(
            release, SearchRequest.from_options(query_text, hit_count, config, shortlist_size)
        )
        async with _enforce_request_timeout():
            hits, videos_by_id = await self._search_index(job)
            # The index may still contain videos that were just deleted or found corrupt.
            if stale_ids := {hit.clip for hit in hits} - videos_by_id.keys():
                frame_index = await asyncio.to_thread(self.backend.open_index, release)
                for video_id in stale_ids:
                    await asyncio.to_thread(frame_index.sync_clip, video_id)
                hits, videos_by_id = await self._search_index(job)
            hits = [hit for hit in hits if hit.clip in videos_by_id]
            if config.is_reranker:
                hits = await self.generator.run_job(
                    "rerank_hits", job, hits, [*videos_by_id.values()]
                )
        return [(hit, videos_by_id[hit.clip]) for hit in hits]

    async def _search_index(self, job: SearchJob) -> tuple[list[Hit], dict[str, Video]]:
        """Return the hits of `job`, and a mapping by id of their videos that are ready."""
        hits: list[Hit] = await self.retriever.run_job("retrieve_hits", job)
        video_ids = [hit.clip for hit in hits]
        return hits, await asyncio.to_thread(Catalog(job.release).find_ready_videos, video_ids)

    async def _refresh_release(self) -> None:
        await self.rollout.refresh_release()
        if self.rollout.error_message:
            # Back off, because each attempt may block the generator while it loads the model.
            await asyncio.sleep(BACKOFF_FACTOR * self.settings.refresh_seconds)

    async def _sync_index(self) -> None:
        await asyncio.to_thread(lambda: self.backend.open_index(self.release).sync_all_clips())
        await asyncio.to_thread(release_freed_memory)

    async def _prune_library(self, pruner: LibraryPruner) -> None:
        current_key, active_keys = self.release.library_key, self.rollout.active_keys
        await asyncio.to_thread(pruner.prune_expired_keys, current_key, active_keys)

    async def _prune_snapshots(self) -> None:
        snapshots = [snapshot for model in self.rollout.models for snapshot in model.snapshots]
        await asyncio.to_thread(prune_snapshots, snapshots)

    async def _retain_models(self, stage: Stage) -> None:
        grace_seconds = GRACE_FACTOR * self.settings.refresh_seconds
        # A stage that is still starting has no models to evict.
        with suppress(UnavailableError):
            await stage.call_all_replicas("retain_models", self.rollout.models, grace_seconds)

    async def _repeat_operation(self, operation: Callable[[], Awaitable[object]]) -> None:
        while True:
            try:
                await operation()
            except Exception:
                logger.exception("A background task failed, and will be retried")
            await asyncio.sleep(self.settings.refresh_seconds)


@asynccontextmanager
async def _enforce_request_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise UnavailableError(f"No response within {REQUEST_TIMEOUT_SECONDS} s.") from None
