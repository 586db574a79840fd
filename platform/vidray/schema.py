"""The records that all packages exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import pyarrow as pa

SampleKind = Literal["caption", "qa", "choice"]
View = Literal["count", "fps"]
"""`count`: a fixed number of frames per clip (VIOLETv2). `fps`: a fixed rate (SeViT)."""


@dataclass(frozen=True)
class FrameSettings:
    """Frame sampling and JPEG settings. Inference uses those of the model's training store."""

    count: int = 32
    fps: float = 1.0
    short_side: int = 384
    quality: int = 90

    def is_equivalent_to(self, settings: "FrameSettings", view: View) -> bool:
        """Return whether `settings` produces the same frames for `view`."""
        field_names = view, "short_side", "quality"
        return all(getattr(self, name) == getattr(settings, name) for name in field_names)


@dataclass(frozen=True)
class JpegFrames:
    """The frames of one view of one clip, sorted by their timestamps `seconds`."""

    jpegs: Sequence[bytes]
    seconds: Sequence[float]

    def select_frames(self, indices: Sequence[int] | None) -> "JpegFrames":
        """Return the frames at `indices`, in that order, or all frames if `indices` is None."""
        if indices is None:
            return self
        return JpegFrames([self.jpegs[i] for i in indices], [self.seconds[i] for i in indices])


@dataclass(frozen=True)
class Sample:
    """A caption or question (`text`) about a clip. It contains no image data."""

    id: str
    clip: str
    kind: SampleKind
    split: str
    text: str
    answers: list[str] = field(default_factory=list)
    """One reference answer per annotator, the correct option, or a DiDeMo paragraph's sentences."""
    options: list[str] = field(default_factory=list)
    group: str = ""
    """The question type by which metrics are grouped."""
    benchmark: str = ""
    """Selects the scoring rule; empty for user-provided labels."""


@dataclass(frozen=True)
class Prompt:
    """A model's text input: a question with optional answer `options`, or a caption request."""

    text: str
    options: Sequence[str] = ()
    is_caption: bool = False


CAPTION_PROMPT = Prompt("What does the image describe?", is_caption=True)


@dataclass(frozen=True)
class Segment:
    """A retrievable time interval of a clip. For a frame, `start_seconds == end_seconds`."""

    clip_id: str
    modality: Literal["frame"]
    start_seconds: float
    end_seconds: float
    text: str | None = None


@dataclass(frozen=True)
class ScoredSegment:
    """A `segment` with its retrieval `score` and, if known, its `frame_index` in the `fps` view."""

    segment: Segment
    score: float
    frame_index: int | None = None


@dataclass(frozen=True)
class Evidence:
    """A frame that was input to an answer. `score` is comparable only within one answer."""

    seconds: float
    score: float
    share: float | None = None
    """The frame's posterior weight in the answer, if the fusion computes one."""


@dataclass(frozen=True)
class Answer:
    """A generated `text` and its `evidence`, sorted by descending score."""

    text: str
    evidence: list[Evidence]


@dataclass(frozen=True)
class EncoderId:
    """The identity of a frame encoder. Renamed copies and tuned text towers share its vectors."""

    name: str
    fingerprint: str
    """A hash of sampled vision weights and of the settings that differ from OpenAI's CLIP."""
    checksum: str = field(default="", compare=False)
    """A hash of all vision weights and settings, which resolves `fingerprint` collisions."""


def convert_table_to_samples(table: "pa.Table") -> list[Sample]:
    """Convert each row of `table` to a `Sample`, ignoring additional columns."""
    column_names = [sample_field.name for sample_field in fields(Sample)]
    return [Sample(**row) for row in table.select(column_names).to_pylist()]
