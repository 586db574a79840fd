"""The FastAPI application: routes, middleware and the web page."""

from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from vidray import __version__
from vidray_serving.api import answers, chat, error_handlers, operations, videos
from vidray_serving.api.access_control import AccessControlMiddleware
from vidray_serving.api.limits import BodyLimitMiddleware
from vidray_serving.metrics import TimingMiddleware
from vidray_serving.service.health import HealthCheck
from vidray_serving.service.service import Service

PAGE_DIRECTORY = Path(__file__).parents[1] / "page"


def create_app(service: Service, key_digest: str | None) -> FastAPI:
    """Return the ASGI app for `service`. Without `key_digest`, it serves only loopback clients."""
    app: FastAPI = FastAPIOffline(
        title="vidray",
        summary="Ask about videos, and get the frames that support each answer.",
        version=__version__,
        redoc_url=None,
        responses=error_handlers.ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.state.health = HealthCheck(service)
    app.state.key_digest = key_digest
    for error_type in error_handlers.HANDLED_ERRORS:
        app.add_exception_handler(error_type, error_handlers.handle_error)

    # `AccessControlMiddleware` checks the API key; `HTTPBearer` only declares it for OpenAPI.
    v1_router = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))])
    for router in (answers.router, videos.router, videos.media_router, chat.router):
        v1_router.include_router(router)
    app.include_router(v1_router)
    app.include_router(operations.router)

    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    undocumented_router = APIRouter(include_in_schema=False)
    undocumented_router.get("/")(lambda: FileResponse(PAGE_DIRECTORY / "index.html"))
    undocumented_router.get("/v1/docs")(lambda: RedirectResponse("/docs"))
    undocumented_router.get("/v1/openapi.json")(lambda: app.openapi())
    app.include_router(undocumented_router)

    app.add_middleware(BodyLimitMiddleware, settings=service.settings)
    app.add_middleware(AccessControlMiddleware, key_digest=key_digest)
    app.add_middleware(TimingMiddleware, metrics=service.metrics)
    return app
