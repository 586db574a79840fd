"""The health check, which sends a real search and a real question through the stages."""

import asyncio
import logging
import time
from contextlib import suppress

from vidray.errors import ModelError
from vidray.inference.search import SearchRequest
from vidray.models.interfaces import AnswerRequest
from vidray.schema import Prompt
from vidray_serving.errors import UnavailableError
from vidray_serving.service.service import Service
from vidray_serving.workers.jobs import AnswerJob, SearchJob

PROBE_TEXT = "what is shown?"
PROBE_TIMEOUT_SECONDS = 20
RESULT_TTL_SECONDS = 1
MAX_UNRESPONSIVE_SECONDS = 180
"""How long consecutive probe timeouts are tolerated under load if a component completes no job."""

logger = logging.getLogger(__name__)


class HealthCheck:
    """Callers share one probe, cached for `RESULT_TTL_SECONDS`, as `/healthz` needs no API key."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lock = asyncio.Lock()
        self._expiry_time = 0.0
        self._failed_component: str | None = None
        self._first_timeout_times: dict[str, float] = {}
        """Maps the component that last timed out to the time of its first consecutive timeout."""

    async def check_components(self) -> None:
        """Raise `UnavailableError` that names the first component that fails."""
        async with self._lock:
            if time.monotonic() > self._expiry_time:
                self._failed_component = await self._find_failed_component()
                self._expiry_time = time.monotonic() + RESULT_TTL_SECONDS
        if self._failed_component:
            raise UnavailableError(
                f"The health check failed at the {self._failed_component}; see the server's log."
            )

    async def _find_failed_component(self) -> str | None:
        backend, release = self._service.backend, self._service.release
        component_name, start_time = "library", time.monotonic()
        previous_timeout_times, self._first_timeout_times = self._first_timeout_times, {}
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                if backend.indexer:
                    await asyncio.to_thread(self._write_probe_file)
                    component_name = "indexer"
                    # Count replicas instead of sending a job, which would queue behind uploads.
                    if not (await backend.count_replicas()).get("Indexer"):
                        return component_name
                component_name = "retriever"
                config = release.model.question_config
                search_job = SearchJob(release, SearchRequest.from_options(PROBE_TEXT, 1, config))
                (await backend.retriever.call_replica("retrieve_hits", search_job)).get_value()
                component_name = "generator"
                answer_job = AnswerJob(release, AnswerRequest(Prompt(PROBE_TEXT), "", config), None)
                result = await backend.generator.call_replica("generate_answers", answer_job)
                # A model that was trained only for search rejects every question.
                with suppress(ModelError):
                    result.get_value()
        except Exception as error:
            if isinstance(error, TimeoutError):
                first_timeout_time = previous_timeout_times.get(component_name, start_time)
                self._first_timeout_times[component_name] = first_timeout_time
                if self._is_timeout_due_to_load(component_name, start_time):
                    return None
            logger.exception("The health check failed at the %s", component_name)
            return component_name
        return None

    def _is_timeout_due_to_load(self, component_name: str, start_time: float) -> bool:
        """Return whether queueing or CPU contention may have made `component_name` time out."""
        queues = {"retriever": self._service.retriever, "generator": self._service.generator}
        has_load = any(queue.depth or queue.reply_time > start_time for queue in queues.values())
        reply_time = queues[component_name].reply_time if component_name in queues else 0.0
        stall_start_time = max(self._first_timeout_times[component_name], reply_time)
        return has_load and time.monotonic() - stall_start_time < MAX_UNRESPONSIVE_SECONDS

    def _write_probe_file(self) -> None:
        with self._service.release.library.create_scratch_upload() as upload:
            upload.source_file.path.write_bytes(b"health")
