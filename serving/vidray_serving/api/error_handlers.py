"""Converting every exception to a JSON response in OpenAI's error format."""

import errno
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from vidray.errors import StoreError, VidrayError
from vidray.runtime.terminal import escape_control_characters
from vidray.storage.locations import redact_credentials
from vidray_serving.errors import ServiceError

MAX_LISTED_FIELDS = 5
HANDLED_ERRORS = (VidrayError, OSError, HTTPException, RequestValidationError, Exception)

logger = logging.getLogger(__name__)


class ErrorDetail(BaseModel):
    message: str
    type: str


class ErrorResponse(BaseModel):
    error: ErrorDetail


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The request is invalid; see the message."},
    503: {"model": ErrorResponse, "description": "Overloaded or restarting; see Retry-After."},
}


def create_error_response(
    status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    # `message` may quote control characters, or lone surrogates that UTF-8 cannot encode.
    escaped_message = escape_control_characters(redact_credentials(message), keep_layout=True)
    error_detail = ErrorDetail(message=escaped_message, type=HTTPStatus(status_code).name.lower())
    return JSONResponse(ErrorResponse(error=error_detail).model_dump(), status_code, headers)


async def handle_error(request: Request, error: Exception) -> JSONResponse:
    is_json = "json" in request.headers.get("content-type", "")
    match error:
        # FastAPI wraps in `HTTPException` any exception that is raised while it spools an upload.
        case HTTPException(__cause__=OSError(errno=errno.ENOSPC | errno.EDQUOT) as cause):
            return await handle_error(request, cause)
        case HTTPException(__cause__=RecursionError()):
            return create_error_response(422, "The body's JSON is nested too deeply. See /docs.")
        case HTTPException(__cause__=ValueError() as cause) if is_json:
            return create_error_response(422, f"The body is not JSON: {cause}.")
        case HTTPException():
            return create_error_response(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            messages = map(_format_field_error, error.errors()[:MAX_LISTED_FIELDS])
            return create_error_response(422, " ".join(messages))
        case ServiceError(retry_after_seconds=retry_seconds):
            headers = {"Retry-After": str(retry_seconds)} if retry_seconds else None
            return create_error_response(error.status, str(error), headers)
        case VidrayError() if not isinstance(error, StoreError):
            return create_error_response(400, str(error))
        case FileNotFoundError() if "video" in request.path_params:
            return create_error_response(404, "The video has just been deleted.")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return create_error_response(507, "The server's disk is full. Delete some videos.")
    logger.error("A request failed", exc_info=error)
    return create_error_response(500, f"{type(error).__name__}; see the server's log.")


def _format_field_error(field_error: Mapping[str, Any]) -> str:
    if field_error["type"] == "json_invalid":
        return f"The body is not JSON: {field_error['ctx']['error']}."
    field_path = ".".join(map(str, field_error["loc"][1:] or field_error["loc"]))
    return f"{field_path[:100]}: {field_error['msg']}."
