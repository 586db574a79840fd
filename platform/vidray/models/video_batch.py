"""The video inputs of one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vidray.models.inputs.crops import CroppedFrames
    from vidray.retrieval.frame_index import FrameIndex
    from vidray.store.frame_source import FrameSource


@dataclass(frozen=True)
class VideoBatch:
    """The clip id of each sample, and the sources of the clips' vectors and frames."""

    clip_ids: Sequence[str]
    index: "FrameIndex | None"
    """The index of the frame vectors, or None for a model without a retriever."""
    frame_source: "FrameSource"
    crops: "CroppedFrames | None" = None
    """The input of a model without a retriever, if a data worker has already decoded it."""
