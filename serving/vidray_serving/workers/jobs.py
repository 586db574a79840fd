"""The jobs that the API sends to the workers, and their batched execution, without torch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vidray.errors import VidrayError
from vidray.inference.search import SearchRequest
from vidray.models.generators import CacheStatistics
from vidray.models.interfaces import AnswerRequest
from vidray_serving.errors import ServiceError
from vidray_serving.releases.catalog import Video
from vidray_serving.releases.release import Release

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnswerJob:
    """A question or a caption request. In a health check, `video` is None."""

    release: Release
    request: AnswerRequest
    video: Video | None

    @property
    def batch_key(self) -> object:
        """The key that groups jobs into batches. Transient videos and probes get separate keys."""
        prompt = self.request.prompt
        is_isolated = self.video is None or self.video.is_transient
        prompt_type = prompt.is_caption, bool(prompt.options)
        return self.release, self.request.config, prompt_type, is_isolated and self.request.clip_id


@dataclass(frozen=True)
class SearchJob:
    """A search of all videos of `release`."""

    release: Release
    request: SearchRequest

    @property
    def batch_key(self) -> object:
        return self.release


@dataclass(frozen=True)
class JobResult:
    """One job's return value or exception, with the statistics of its batch."""

    value: Any
    batch_size: int = 1
    cache_statistics: CacheStatistics = field(default_factory=CacheStatistics)

    def get_value(self) -> Any:
        """Return `value`, or raise it if it is an exception."""
        if isinstance(self.value, Exception):
            raise self.value
        return self.value


Job = TypeVar("Job", AnswerJob, SearchJob)


def run_in_batches(
    jobs: Sequence[Job], process_batch: Callable[[list[Job]], Sequence[Any]]
) -> list[JobResult]:
    """Call `process_batch` on the `jobs` of each `batch_key`; retry a failed batch job by job."""
    results: dict[int, JobResult] = {}
    batch_keys = [job.batch_key for job in jobs]
    for first_index, batch_key in enumerate(batch_keys):
        if first_index not in results:
            job_indices = [
                index for index, job_key in enumerate(batch_keys) if job_key == batch_key
            ]
            batch_results = _run_batch([jobs[index] for index in job_indices], process_batch)
            results.update(zip(job_indices, batch_results, strict=True))
    return [results[index] for index in range(len(jobs))]


def _run_batch(
    jobs: list[Job], process_batch: Callable[[list[Job]], Sequence[Any]]
) -> list[JobResult]:
    try:
        return [JobResult(value, len(jobs)) for value in process_batch(jobs)]
    except Exception as error:
        if len(jobs) == 1:
            if isinstance(error, VidrayError):
                return [JobResult(error)]
            logger.exception("A job failed")
            return [JobResult(ServiceError(f"{type(error).__name__}; see the server's log."))]
    return [result for job in jobs for result in _run_batch([job], process_batch)]
