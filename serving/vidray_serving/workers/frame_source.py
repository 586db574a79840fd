"""One frame source for all videos of a batch."""

from collections.abc import Sequence

from vidray.models.generators.feature_keys import evict_cached_features
from vidray.schema import JpegFrames, View
from vidray.store.frame_source import FrameSource
from vidray_serving.errors import CorruptFramesError, NotFoundError, ServiceError
from vidray_serving.releases.catalog import Video
from vidray_serving.releases.release import Release


class BatchFrameSource:
    """Reads uploads and store clips by id, and records which are deleted or corrupt."""

    def __init__(self, release: Release, videos: Sequence[Video]) -> None:
        self.fingerprint = release.index_name
        self._videos = videos
        self._sources: dict[str, FrameSource] = {}
        self._errors: dict[str, ServiceError] = {}
        self._accessed_jpegs: dict[str, list[bytes]] = {video.id: [] for video in videos}
        for video in videos:
            try:
                self._sources[video.id] = video.open_frame_source(release)
            except FileNotFoundError:
                self._errors[video.id] = NotFoundError.from_video_id(video.id)
            except CorruptFramesError as error:
                self._errors[video.id] = error

    def is_readable(self, clip_id: str) -> bool:
        """Return False if `clip_id` was deleted before the batch began, or was found corrupt."""
        return clip_id not in self._errors

    def frames(self, clip: str, view: View, positions: Sequence[int] | None = None) -> JpegFrames:
        try:
            frames = self._get_source(clip).frames(clip, view, positions)
        except CorruptFramesError as error:
            self._errors[clip] = error
            raise
        self._accessed_jpegs[clip] += frames.jpegs
        return frames

    def frame_count(self, clip: str, view: View) -> int:
        return self._get_source(clip).frame_count(clip, view)

    def evict_deleted_features(self) -> None:
        """Evict the features that the batch cached for videos that were deleted while it ran."""
        for video in self._videos:
            if video.is_deleted():
                evict_cached_features(self._accessed_jpegs[video.id])

    def _get_source(self, clip_id: str) -> FrameSource:
        if clip_id in self._errors:
            raise self._errors[clip_id]
        return self._sources[clip_id]
