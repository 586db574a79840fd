"""The dependency that gives a route its `Service`."""

from typing import Annotated

from fastapi import Depends, Request

from vidray_serving.service.service import Service


async def _get_service(request: Request) -> Service:
    return request.app.state.service


ServiceDependency = Annotated[Service, Depends(_get_service)]
