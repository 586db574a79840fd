"""The health check: failing components, and timeouts with and without load."""

import asyncio
from types import SimpleNamespace

import pytest

from vidray_serving.errors import UnavailableError
from vidray_serving.metrics import Metrics
from vidray_serving.service import backend, health
from vidray_serving.service.health import MAX_UNRESPONSIVE_SECONDS, HealthCheck
from vidray_serving.workers.jobs import JobResult


class StubStage:
    """A stage whose calls return immediately, except for the methods in `blocked_methods`."""

    def __init__(self):
        self.blocked_methods = {"slow_job"}

    async def call_replica(self, method_name, *arguments):
        if method_name in self.blocked_methods:
            await asyncio.Event().wait()
        return JobResult([])


@pytest.fixture(autouse=True)
def disabled_health_cache(monkeypatch):
    monkeypatch.setattr(health, "RESULT_TTL_SECONDS", -1)


@pytest.fixture
def fake_clock(monkeypatch):
    fake_clock = SimpleNamespace(seconds=1.0, monotonic=lambda: fake_clock.seconds)
    monkeypatch.setattr(health, "time", fake_clock)
    monkeypatch.setattr(backend, "time", fake_clock)
    monkeypatch.setattr(health, "PROBE_TIMEOUT_SECONDS", 0.01)
    return fake_clock


@pytest.fixture
def stub_service(release):
    stages = {"retriever": StubStage(), "generator": StubStage()}
    return SimpleNamespace(
        release=release,
        backend=SimpleNamespace(indexer=None, **stages),
        **{
            stage_name: backend.StageQueue(stage_name, stage, 8, Metrics())
            for stage_name, stage in stages.items()
        },
    )


@pytest.mark.parametrize("stage_name", ["retriever", "generator"])
def test_healthz_names_failing_stage(client, monkeypatch, stage_name):
    assert client.get("/healthz").status_code == 200
    monkeypatch.setattr(getattr(client.backend, stage_name).worker, "get_model", None)
    response = client.get("/healthz")
    assert (response.status_code, stage_name in response.text) == (503, True)


def test_health_check_fails_on_timeout_without_load(stub_service, fake_clock):
    stub_service.backend.generator.blocked_methods.add("generate_answers")
    with pytest.raises(UnavailableError, match="generator"):
        asyncio.run(HealthCheck(stub_service).check_components())


@pytest.mark.parametrize(
    ("stage_name", "probe_method"),
    [("retriever", "retrieve_hits"), ("generator", "generate_answers")],
)
def test_health_check_tolerates_timeouts_under_load_while_stage_replies(
    stub_service, fake_clock, stage_name, probe_method
):
    health_check, stage = HealthCheck(stub_service), getattr(stub_service.backend, stage_name)

    async def check_health_after_delay():
        fake_clock.seconds += 0.6 * MAX_UNRESPONSIVE_SECONDS
        await health_check.check_components()

    async def run_health_checks():
        pending_job = asyncio.create_task(stub_service.generator.call_stage("slow_job"))
        stage.blocked_methods.add(probe_method)
        await check_health_after_delay()
        await check_health_after_delay()
        # A successful probe resets the `MAX_UNRESPONSIVE_SECONDS` timer.
        stage.blocked_methods.remove(probe_method)
        await check_health_after_delay()
        stage.blocked_methods.add(probe_method)
        await check_health_after_delay()
        await check_health_after_delay()
        # A completed job also resets the `MAX_UNRESPONSIVE_SECONDS` timer.
        await getattr(stub_service, stage_name).call_stage("fast_job")
        await check_health_after_delay()
        with pytest.raises(UnavailableError, match=stage_name):
            await check_health_after_delay()
        pending_job.cancel()

    asyncio.run(run_health_checks())
