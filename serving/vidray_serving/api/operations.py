"""The routes for the health check, the metrics and the service's description."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from vidray_serving.api.dependencies import ServiceDependency
from vidray_serving.metrics import render_metrics

router = APIRouter(tags=["operations"])


class ServiceDescription(BaseModel):
    model: str
    version: str
    family: str
    selectors: list[str]
    uploads: bool = Field(description="If false, only the store's clips are served.")
    max_upload_mb: int
    shards: int
    rollout_problem: str | None = Field(description="Why a newer model or store is not served.")


@router.get("/healthz")
async def healthz(request: Request) -> dict[str, str]:
    """Check that a search and a question succeed."""
    await request.app.state.health.check_components()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: ServiceDependency) -> Response:
    """Return the metrics of all API replicas, in Prometheus's text format."""
    families_by_replica = await service.backend.api.call_all_replicas("collect_metrics")
    metrics_text = render_metrics(families_by_replica, await service.backend.count_replicas())
    return Response(metrics_text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/service")
async def describe_service(service: ServiceDependency) -> ServiceDescription:
    release = service.release
    config = release.model.question_config
    return ServiceDescription(
        model=release.model.name,
        version=release.model.version,
        family=config.family,
        selectors=list(config.selectors),
        uploads=service.settings.uploads,
        max_upload_mb=service.settings.max_upload_mb,
        shards=release.shard_count,
        rollout_problem=service.rollout.error_message,
    )
