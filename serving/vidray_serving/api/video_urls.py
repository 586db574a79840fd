"""Resolving a chat message's `video_url`: a video id, a data URL or, if allowed, an HTTP URL."""

import asyncio
import base64
import re
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

from vidray.errors import DecodeError
from vidray.storage.locations import get_scheme
from vidray_pipelines.ingest.download import Downloader
from vidray_pipelines.ingest.hosts import HostLimiter
from vidray_pipelines.ingest.options import DownloadPolicy
from vidray_serving.api.limits import MB
from vidray_serving.errors import UPLOADS_DISABLED_MESSAGE, ForbiddenError
from vidray_serving.library import Upload
from vidray_serving.releases.catalog import Catalog, Video
from vidray_serving.releases.release import Release
from vidray_serving.service.service import Service
from vidray_serving.settings import ServeSettings

DATA_URL_PATTERN = re.compile(r"data:[^,]{0,200};base64,")


@asynccontextmanager
async def open_video_url(url: str, service: Service, release: Release) -> AsyncIterator[Video]:
    """Yield the video at `url`. A video from a data or HTTP URL is deleted after the block."""
    if not service.settings.uploads and (url.startswith("data:") or get_scheme(url)):
        raise ForbiddenError(UPLOADS_DISABLED_MESSAGE)
    if url.startswith("data:"):
        write_source = partial(_write_data_url, url)
    elif get_scheme(url) in ("http", "https"):
        if not service.settings.allow_urls:
            raise ForbiddenError("URLs are disabled. Upload the video, or use --allow-urls.")
        write_source = partial(_download_video, url, service.settings)
    elif get_scheme(url):
        raise DecodeError("A video_url must be a video's id, a data URL or an http(s) URL.")
    else:
        yield Catalog(release).get_ready_video(url)
        return
    async with service.index_transient_video(release, write_source) as video:
        yield video


async def _write_data_url(url: str, upload: Upload) -> None:
    if not (header_match := DATA_URL_PATTERN.match(url)):
        raise DecodeError("A data URL must begin like data:video/mp4;base64,")
    try:
        video_bytes = await asyncio.to_thread(
            base64.b64decode, url[header_match.end() :], validate=True
        )
    except ValueError as error:
        raise DecodeError(f"The data URL is not valid base64: {error}.") from None
    await asyncio.to_thread(upload.source_file.path.write_bytes, video_bytes)


async def _download_video(url: str, settings: ServeSettings, upload: Upload) -> None:
    download_policy = DownloadPolicy(
        allow_private=settings.allow_private,
        max_bytes=settings.max_upload_mb * MB,
        deadline_seconds=300,
        retries=0,
    )
    stop_event = threading.Event()

    def run_download() -> None:
        with closing(
            Downloader(download_policy, HostLimiter(download_policy), stop_event)
        ) as downloader:
            downloader.download_file(url, upload.source_file.path)

    try:
        await asyncio.to_thread(run_download)
    finally:
        stop_event.set()
