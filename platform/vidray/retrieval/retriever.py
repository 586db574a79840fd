"""The retriever interface. Queries and results are picklable and do not require torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from vidray.schema import ScoredSegment

if TYPE_CHECKING:
    from vidray.retrieval.frame_index import RelevanceScores


@dataclass(frozen=True)
class RetrievalConfig:
    """Retrieve `k` segments. `selector` is a key of `SELECTORS`, and applies within a clip."""

    k: int
    selector: str = "topk"
    generic_discount: float = 0.0
    """The fraction of the mean vector of `GENERIC_QUESTIONS` to subtract from the query vector."""


@dataclass(frozen=True)
class RetrievalQuery:
    """A query on `clip_id` or, if it is None, for the best segment of the top `config.k` clips."""

    text: str
    clip_id: str | None
    config: RetrievalConfig


@dataclass(frozen=True)
class RetrievalResult:
    """Segments sorted by time within one clip, or by descending score across clips."""

    segments: Sequence[ScoredSegment]
    relevance: "RelevanceScores | None" = None
    """The score of every frame, for a query on one clip."""


class Retriever(Protocol):
    """Finds the segments that match text queries."""

    def retrieve_segments(self, queries: Sequence[RetrievalQuery]) -> list[RetrievalResult]:
        """Return one result for each of `queries`, in order."""
