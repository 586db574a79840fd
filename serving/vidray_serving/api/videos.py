"""The routes that upload, list and delete videos, and that return their frames and files."""

import re
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response, UploadFile
from pydantic import BaseModel

from vidray.errors import DecodeError, VidrayError
from vidray_serving.api.dependencies import ServiceDependency
from vidray_serving.api_key import MEDIA_COOKIE, compute_media_token
from vidray_serving.releases.catalog import VideoInfo

MAX_PAGE_SIZE = 1000
MAX_NAME_CHARACTERS = 255
MAX_PART_BYTES = 8 * 2**20
"""The maximum body size of `get_file`, as Serve's proxy buffers each whole response in memory."""
RANGE_PATTERN = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")

router = APIRouter(tags=["videos"])
media_router = APIRouter(tags=["media"])


class VideoList(BaseModel):
    videos: list[VideoInfo]
    total: int


@router.post("/videos", status_code=202)
async def upload_video(file: UploadFile, service: ServiceDependency) -> VideoInfo:
    """Store a video and schedule its indexing. After the response, it survives any restart."""
    if not file.size:
        raise DecodeError("The file is empty.")
    file_name = file.filename or "video"
    if len(file_name) > MAX_NAME_CHARACTERS:
        raise VidrayError(
            f"The file name has {len(file_name)} characters; the limit is {MAX_NAME_CHARACTERS}."
        )
    return await service.add_video(file.file, file_name)


@router.get("/videos")
def list_videos(
    service: ServiceDependency,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = MAX_PAGE_SIZE,
) -> VideoList:
    """List the uploads, newest first, followed by the store's clips."""
    videos, total_count = service.catalog.list_videos(offset, limit)
    return VideoList(videos=videos, total=total_count)


@router.get("/videos/{video:path}")
def get_video(video: str, service: ServiceDependency) -> VideoInfo:
    return service.catalog.get_info(video)


@router.delete("/videos/{video:path}", status_code=204)
async def delete_video(video: str, service: ServiceDependency) -> None:
    """Delete an upload, with its frames, vectors and cached features."""
    await service.delete_video(video)


@media_router.get(
    "/frames/{video:path}",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
)
def get_frame(
    video: str,
    service: ServiceDependency,
    seconds: Annotated[float, Query(allow_inf_nan=False)] = 0,
) -> Response:
    """Return the stored frame that is nearest to `seconds`, such as an evidence frame."""
    return Response(service.catalog.read_nearest_frame(video, seconds), media_type="image/jpeg")


@media_router.get(
    "/files/{video}",
    response_class=Response,
    responses={status_code: {"content": {"video/mp4": {}}} for status_code in (200, 206)},
)
def get_file(
    video: str,
    service: ServiceDependency,
    range_header: Annotated[str | None, Header(alias="range")] = None,
) -> Response:
    """Return an upload's source file. A file over 8 MB needs Range requests of at most 8 MB."""
    source_file = service.catalog.get_upload(video).source_file
    source_file.validate_metadata()
    file_size = source_file.path.stat().st_size
    start_offset, end_offset = _parse_range(range_header, file_size)
    content = source_file.read_range(start_offset, end_offset)
    headers = {"Accept-Ranges": "bytes"}
    if range_header:
        headers["Content-Range"] = f"bytes {start_offset}-{end_offset - 1}/{file_size}"
    # Players detect the format. A fixed `video/mp4` prevents serving an upload as HTML or a script.
    return Response(content, 206 if range_header else 200, headers, "video/mp4")


@media_router.post("/session", status_code=204)
async def open_session(request: Request, response: Response) -> None:
    """Set a cookie that authorizes only requests for frames and files."""
    if key_digest := request.app.state.key_digest:
        media_token, is_tls = compute_media_token(key_digest), request.url.scheme == "https"
        response.set_cookie(
            MEDIA_COOKIE, media_token, secure=is_tls, httponly=True, samesite="strict"
        )


def _parse_range(range_header: str | None, file_size: int) -> tuple[int, int]:
    if not range_header and file_size <= MAX_PART_BYTES:
        return 0, file_size
    range_match = RANGE_PATTERN.fullmatch(range_header or "")
    start_text, end_text = range_match.groups() if range_match else ("", "")
    start_offset = int(start_text) if start_text else max(0, file_size - int(end_text or 0))
    end_offset = min(
        file_size,
        start_offset + MAX_PART_BYTES,
        int(end_text) + 1 if start_text and end_text else file_size,
    )
    if start_offset >= end_offset:
        message = f"Request one range of the file's {file_size} bytes, as in: Range: bytes=0-"
        raise HTTPException(416, message, {"Content-Range": f"bytes */{file_size}"})
    return start_offset, end_offset
