"""The videos of a release: its uploads, followed by its store's clips."""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from vidray.runtime.terminal import escape_control_characters
from vidray.schema import View
from vidray.store.frame_source import FrameSource
from vidray.store.shards import VIEWS
from vidray_serving.errors import ConflictError, CorruptFramesError, NotFoundError, NotReadyError
from vidray_serving.library import Upload
from vidray_serving.releases.release import Release


@dataclass(frozen=True)
class VideoInfo:
    """A video's status. `progress` is from 0 to 1, and `duration` is in seconds."""

    id: str
    status: Literal["indexing", "ready", "failed"]
    name: str
    source: Literal["upload", "store"]
    reason: str | None = None
    progress: float | None = None
    duration: float | None = None
    frames: int | None = None


@dataclass(frozen=True)
class Video:
    """An indexed video. `upload` is None for a clip of the store."""

    id: str
    name: str
    upload: Upload | None

    @property
    def is_transient(self) -> bool:
        return self.upload is not None and not self.upload.is_persistent

    def open_frame_source(self, release: Release) -> FrameSource:
        if self.upload:
            return self.upload.open_frames_file(release.library_key)
        assert release.store
        return release.store

    def is_deleted(self) -> bool:
        return self.upload is not None and not self.upload.exists()


@dataclass(frozen=True)
class Catalog:
    """Looks up the videos of `release`. An unknown `video_id` raises `NotFoundError`."""

    release: Release

    def get_info(self, video_id: str) -> VideoInfo:
        if upload := self.release.library.find_upload(video_id):
            with suppress(FileNotFoundError):
                return self._describe_upload(upload)
        if store := self.release.store:
            row_index = bisect_left(
                store.clips()["id"], video_id, key=lambda clip_id: clip_id.as_py()
            )
            for video_info in self._describe_store_clips(row_index, 1):
                if video_info.id == video_id:
                    return video_info
        raise NotFoundError.from_video_id(video_id)

    def list_videos(self, offset: int, limit: int) -> tuple[list[VideoInfo], int]:
        """Return up to `limit` videos from `offset`, and the total number of videos."""
        uploads, store = self.release.library.list_uploads(), self.release.store
        total_count = len(uploads) + (len(store.clips()) if store else 0)
        page_uploads, videos = uploads[offset : offset + limit], []
        for upload in page_uploads:
            with suppress(FileNotFoundError):
                videos.append(self._describe_upload(upload))
        if store and offset < total_count:
            store_offset = max(0, offset - len(uploads))
            videos += self._describe_store_clips(store_offset, limit - len(page_uploads))
        return videos, total_count

    def get_ready_video(self, video_id: str) -> Video:
        """Return the video `video_id`, or raise `ConflictError` if its status is not `ready`."""
        video_info = self.get_info(video_id)
        if video_info.status == "indexing":
            raise NotReadyError("The video is still being indexed. Retry when it is ready.")
        if video_info.status == "failed":
            raise ConflictError(f"The video cannot be used: {video_info.reason}")
        upload = self.get_upload(video_id) if video_info.source == "upload" else None
        return Video(video_id, video_info.name, upload)

    def find_ready_videos(self, video_ids: Iterable[str]) -> dict[str, Video]:
        videos_by_id = {}
        for video_id in video_ids:
            with suppress(NotFoundError, ConflictError):
                videos_by_id[video_id] = self.get_ready_video(video_id)
        return videos_by_id

    def get_upload(self, video_id: str) -> Upload:
        """Return the upload `video_id`, or raise `ConflictError` if it is a clip of the store."""
        if upload := self.release.library.find_upload(video_id):
            return upload
        self.get_info(video_id)
        raise ConflictError("The video belongs to the store, which is read-only and has no files.")

    def read_nearest_frame(self, video_id: str, seconds: float) -> bytes:
        """Return the JPEG, of either view, whose timestamp is nearest to `seconds`."""
        frame_source = self.get_ready_video(video_id).open_frame_source(self.release)
        candidate_frames = [
            timed_jpeg
            for view in VIEWS
            for timed_jpeg in _read_adjacent_frames(frame_source, video_id, view, seconds)
        ]
        return min(candidate_frames, key=lambda timed_jpeg: abs(timed_jpeg[0] - seconds))[1]

    def _describe_upload(self, upload: Upload) -> VideoInfo:
        library_key = self.release.library_key
        outcome = upload.get_outcome(library_key)
        file_name = escape_control_characters(upload.read_name())
        if outcome and not outcome.reason:
            try:
                upload.verify_frames(library_key, outcome)
            except (CorruptFramesError, FileNotFoundError):
                outcome = None
        if outcome is None:
            progress = upload.read_progress(library_key)
            return VideoInfo(upload.id, "indexing", file_name, "upload", progress=progress)
        if outcome.reason:
            reason = escape_control_characters(outcome.reason)
            return VideoInfo(upload.id, "failed", file_name, "upload", reason=reason)
        return VideoInfo(upload.id, "ready", file_name, "upload", **vars(outcome))

    def _describe_store_clips(self, offset: int, limit: int) -> list[VideoInfo]:
        assert self.release.store
        rows = self.release.store.clips().slice(offset, limit)
        columns = (
            rows[column_name].to_pylist() for column_name in ("id", "duration", "fps_frames")
        )
        return [
            VideoInfo(clip_id, "ready", clip_id, "store", duration=duration, frames=frame_count)
            for clip_id, duration, frame_count in zip(*columns, strict=True)
        ]


def _read_adjacent_frames(
    frame_source: FrameSource, clip_id: str, view: View, seconds: float
) -> Iterable[tuple[float, bytes]]:
    """Return the timestamp and JPEG of the frames directly before and after `seconds`."""
    frame_indices = range(frame_source.frame_count(clip_id, view))
    insertion_index = bisect_left(
        frame_indices, seconds, key=lambda i: frame_source.frames(clip_id, view, [i]).seconds[0]
    )
    frames = frame_source.frames(
        clip_id, view, frame_indices[max(0, insertion_index - 1) : insertion_index + 1]
    )
    return zip(frames.seconds, frames.jpegs, strict=True)
