"""A grey frame, for the baseline without video and for health checks."""

import io
from collections.abc import Sequence
from functools import cache

from PIL import Image

from vidray.schema import JpegFrames, View


@cache
def create_placeholder_frames() -> JpegFrames:
    """Return one grey 224x224 frame at timestamp 0."""
    buffer = io.BytesIO()
    Image.new("RGB", (224, 224), "grey").save(buffer, "JPEG")
    return JpegFrames([buffer.getvalue()], [0.0])


class PlaceholderFrameSource:
    """A frame source in which every clip consists of `create_placeholder_frames()`."""

    def frames(self, clip: str, view: View, positions: Sequence[int] | None = None) -> JpegFrames:
        return create_placeholder_frames().select_frames(positions)

    def frame_count(self, clip: str, view: View) -> int:
        return 1
