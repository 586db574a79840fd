"""The size limits and the read timeout of request bodies."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vidray_serving.api.error_handlers import create_error_response
from vidray_serving.errors import UPLOADS_DISABLED_MESSAGE
from vidray_serving.settings import ServeSettings

MB = 2**20
MAX_CHAT_MB = 64
"""The body limit of `/v1/chat/completions`. It is low because decoding a data URL makes several
copies in memory."""
BODY_OVERHEAD_BYTES = 16 * 1024
READ_TIMEOUT_SECONDS = 60


class BodyLimitMiddleware:
    def __init__(self, app: ASGIApp, settings: ServeSettings) -> None:
        self._app = app
        self._uploads_enabled = settings.uploads
        self._limits_mb = {
            "/v1/videos": settings.max_upload_mb,
            "/v1/chat/completions": min(MAX_CHAT_MB, settings.max_upload_mb),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Reject here, because `upload_video` runs only after the whole file has been received.
        if not self._uploads_enabled and (scope["method"], scope["path"]) == ("POST", "/v1/videos"):
            return await create_error_response(403, UPLOADS_DISABLED_MESSAGE)(scope, receive, send)
        limit_mb = self._limits_mb.get(scope["path"], 1)
        content_length = int(Headers(scope=scope).get("content-length", 0))
        received_bytes, is_complete = 0, False

        def check_body_size(byte_count: int) -> None:
            if byte_count > limit_mb * MB + BODY_OVERHEAD_BYTES:
                raise HTTPException(413, f"The request is too large: the limit is {limit_mb} MB.")

        async def receive_limited_body() -> Message:
            nonlocal received_bytes, is_complete
            if is_complete:
                return await receive()
            check_body_size(content_length)
            try:
                async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"No data for {READ_TIMEOUT_SECONDS} s.") from None
            received_bytes += len(message.get("body", b""))
            is_complete = not message.get("more_body")
            check_body_size(received_bytes)
            return message

        return await self._app(scope, receive_limited_body, send)
