"""The generator worker, which answers questions and reranks search hits."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from vidray.errors import ModelError
from vidray.inference.search import rerank_hits
from vidray.models.generators import CacheStatistics
from vidray.models.interfaces import AnswerModel, Reranker
from vidray.models.placeholder_frames import PlaceholderFrameSource
from vidray.models.registry import load_answer_model
from vidray.retrieval.frame_index import Hit
from vidray.schema import Answer
from vidray_serving.errors import CorruptFramesError, EndpointError
from vidray_serving.releases.catalog import Video
from vidray_serving.releases.release import ServedModel
from vidray_serving.workers.base import ModelWorker, release_freed_memory
from vidray_serving.workers.frame_source import BatchFrameSource
from vidray_serving.workers.jobs import AnswerJob, JobResult, SearchJob, run_in_batches


class GeneratorWorker(ModelWorker[AnswerModel]):
    """Runs the answer model. Not thread-safe, as loading one changes torch's global defaults."""

    def __init__(self) -> None:
        super().__init__()
        self._reranked_uploads: set[Video] = set()

    def retain_models(self, served_models: Collection[ServedModel], grace_seconds: float) -> None:
        """Evict versions not in `served_models`, and deleted uploads' cached reranker tokens."""
        super().retain_models(served_models, grace_seconds)
        if deleted_videos := set(filter(Video.is_deleted, self._reranked_uploads)):
            self._reranked_uploads -= deleted_videos
            for model in self.list_models():
                if isinstance(model, Reranker):
                    model.evict_clips({video.id for video in deleted_videos})
            release_freed_memory()

    def generate_answers(self, jobs: Sequence[AnswerJob]) -> list[JobResult]:
        """Return an `Answer` for each of `jobs`; only the first result has `cache_statistics`."""
        results = run_in_batches(jobs, self._answer_batch)
        model_statistics = [model.pop_cache_statistics() for model in self.list_models()]
        total_statistics = CacheStatistics(*map(sum, zip(*model_statistics, strict=True)))
        return [replace(results[0], cache_statistics=total_statistics), *results[1:]]

    def rerank_hits(self, job: SearchJob, hits: list[Hit], videos: Sequence[Video]) -> JobResult:
        """Return the `job.request.top` of `hits` that the model scores highest.

        `videos` holds each hit's video.
        """
        model = self.get_model(job.release.model)
        frame_source = BatchFrameSource(job.release, videos)
        self._reranked_uploads.update(video for video in videos if video.upload)
        while hits := [hit for hit in hits if frame_source.is_readable(hit.clip)]:
            # `is_readable` turns False for a corrupt video, so the next iteration omits its hit.
            with suppress(CorruptFramesError):
                return JobResult(rerank_hits(model, job.request, hits, frame_source))
        return JobResult([])

    def _answer_batch(self, jobs: list[AnswerJob]) -> Sequence[Answer | Exception]:
        served_model, config = jobs[0].release.model, jobs[0].request.config
        is_captioner = jobs[0].request.prompt.is_caption and (
            config.get_source_models() != served_model.question_config.get_source_models()
        )
        model = self.get_model(served_model, is_captioner=is_captioner)
        model.validate_config(config)
        if not model.is_remote:
            return _call_model(model, jobs)
        # Endpoint calls may be billed, so run jobs separately: a failed batch would be retried.
        run_jobs = partial(run_in_batches, process_batch=partial(_call_model, model))
        with ThreadPoolExecutor(len(jobs)) as executor:
            return [result.value for [result] in executor.map(run_jobs, ([job] for job in jobs))]

    def _create_model(self, served_model: ServedModel, is_captioner: bool) -> AnswerModel:
        config = served_model.caption_config if is_captioner else served_model.question_config
        return load_answer_model(config)


def _call_model(model: AnswerModel, jobs: list[AnswerJob]) -> list[Answer]:
    videos = [job.video for job in jobs if job.video]
    frame_source = BatchFrameSource(jobs[0].release, videos)
    readable_source = frame_source if videos else PlaceholderFrameSource()
    try:
        return model.generate_answers([job.request for job in jobs], readable_source)
    except ModelError as error:
        if model.is_remote:
            raise EndpointError(str(error)) from error
        raise
    finally:
        frame_source.evict_deleted_features()
