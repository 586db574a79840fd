"""The service in the test process, without Ray."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import cycle, product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from support.client import Client
from support.processes import wait_until
from vidray.frames.decode import read_jpegs
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.models.interfaces import AnswerRequest
from vidray.retrieval.live_index import LiveIndex
from vidray.schema import CAPTION_PROMPT, Prompt
from vidray_serving.api.app import create_app
from vidray_serving.api_key import read_api_key_digest
from vidray_serving.library import UploadedVectors
from vidray_serving.service.backend import Backend
from vidray_serving.service.service import Service
from vidray_serving.settings import ServeSettings
from vidray_serving.workers.jobs import AnswerJob

BATCHED_METHODS = ("retrieve_evidence", "retrieve_hits", "generate_answers")


class LocalStage:
    """A `Stage` whose `worker` runs on threads of this process."""

    def __init__(self, worker, thread_count=1):
        self.worker = worker
        self._executor = ThreadPoolExecutor(thread_count)
        self._resume_event = threading.Event()
        self._resume_event.set()

    @contextmanager
    def block_calls(self):
        """Block every call until the context manager exits."""
        self._resume_event.clear()
        try:
            yield
        finally:
            self._resume_event.set()

    async def call_replica(self, method_name, *arguments):
        def call_worker():
            self._resume_event.wait(60)
            method = getattr(self.worker, method_name)
            return method(arguments)[0] if method_name in BATCHED_METHODS else method(*arguments)

        return await asyncio.wrap_future(self._executor.submit(call_worker))

    async def call_all_replicas(self, method_name, *arguments):
        return [await self.call_replica(method_name, *arguments)]


class InProcessDecoder(IsolatedDecoder):
    """Decodes on the calling thread, which avoids the startup time of a subprocess."""

    def decode_clip(self, path, settings):
        return read_jpegs(path, settings)


class PortalTransport(httpx.BaseTransport):
    """Sends each request to the ASGI `app` on the event loop of `portal`, without a socket."""

    def __init__(self, app, portal, client_host="127.0.0.1"):
        self._portal = portal
        self._transport = httpx.ASGITransport(app, False, client=(client_host, 1))

    def handle_request(self, request):
        request.read()
        response = self._portal.call(self._transport.handle_async_request, request)
        content = self._portal.call(response.aread)
        return httpx.Response(response.status_code, headers=response.headers, content=content)


def create_local_backend(key_value_store=None):
    """Return new workers. Backends with the same `key_value_store` act as one cluster."""
    from vidray_serving.workers.generator import GeneratorWorker
    from vidray_serving.workers.indexer import IndexerWorker
    from vidray_serving.workers.retriever import RetrieverWorker

    @cache
    def open_index(release):
        stored_vectors = release.stored_vectors
        uploaded_vectors = UploadedVectors(release.library, release.library_key)
        return LiveIndex(stored_vectors.read_vectors() if stored_vectors else (), uploaded_vectors)

    async def count_replicas():
        return {"Indexer": 1}

    return Backend(
        indexer=LocalStage(IndexerWorker(open_index), 2),
        retriever=LocalStage(RetrieverWorker(open_index)),
        generator=LocalStage(GeneratorWorker()),
        api=LocalStage(None),
        open_index=open_index,
        count_replicas=count_replicas,
        key_value_store={} if key_value_store is None else key_value_store,
    )


@contextmanager
def run_local_service(backend=None, *, use_socket=False, decoder_class=InProcessDecoder, **options):
    """Run a service with the `ServeSettings` in `options`, and yield its `Client`.

    The client also has the attributes `service`, `backend`, `app` and `portal`.
    With `use_socket`, a uvicorn server listens on loopback.
    """
    options = {
        key: str(value) if isinstance(value, Path) else value for key, value in options.items()
    }
    settings = ServeSettings(**{"refresh_seconds": 0.1} | options)
    backend = backend or create_local_backend()
    with ExitStack() as stack:
        stack.enter_context(patch("vidray_serving.workers.indexer.IsolatedDecoder", decoder_class))
        stack.callback(backend.indexer.worker.close)
        backend = backend if settings.uploads else replace(backend, indexer=None)
        service = Service(settings, backend)
        backend.api.worker = SimpleNamespace(collect_metrics=service.metrics.collect_families)
        app = create_app(service, read_api_key_digest())
        portal = stack.enter_context(start_blocking_portal())
        portal.call(service.start_serving)
        if use_socket:
            client = Client(stack.enter_context(_run_server(app, portal)))
        else:
            client = Client("http://localhost", transport=PortalTransport(app, portal))
        client.service, client.backend, client.app, client.portal = service, backend, app, portal
        yield stack.enter_context(client)


@contextmanager
def _run_server(app, portal):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        future = portal.start_task_soon(server.serve, [listener])
        try:
            wait_until(lambda: server.started or (future.done() and future.result()))
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            future.result()


def create_answer_job(client, video_id, prompt, **options):
    release, video = client.service.release, client.service.catalog.get_ready_video(video_id)
    config = release.model.question_config.apply_request_options(**options)
    return AnswerJob(release, AnswerRequest(prompt, video_id, config), video)


def run_answer_jobs(backend, jobs):
    """Send `jobs` through the retriever and the generator as one batch; return the results."""
    if jobs[0].request.config.retrieval_config:
        results = backend.retriever.worker.retrieve_evidence(jobs)
        jobs = [
            replace(job, request=result.value) for job, result in zip(jobs, results, strict=True)
        ]
    return backend.generator.worker.generate_answers(jobs)


def assert_batch_equals_single_requests(client, video_ids, option_sets):
    """Batch open questions, multiple-choice questions and captions, with each of `option_sets`."""
    prompts = [
        Prompt("what is shown?"),
        Prompt("which colour is it?", ["red", "a green screen"]),
        CAPTION_PROMPT,
        Prompt("what is on the screen in this clip?", ["blue", "green", "a red screen"]),
        Prompt("is this red?"),
    ]
    jobs = [
        create_answer_job(client, video_id, prompt, **options)
        for (options, prompt), video_id in zip(product(option_sets, prompts), cycle(video_ids))
    ]
    results = run_answer_jobs(client.backend, jobs)
    assert max(result.batch_size for result in results) > 1
    for job, result in zip(jobs, results, strict=True):
        expected_answer = run_answer_jobs(client.backend, [job])[0].value
        assert result.value.text == expected_answer.text
        assert list(map(vars, result.value.evidence)) == [
            pytest.approx(vars(frame), abs=1e-4) for frame in expected_answer.evidence
        ]
        assert result.value.text in (job.request.prompt.options or [expected_answer.text])
