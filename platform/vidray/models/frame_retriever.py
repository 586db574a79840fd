"""The `Retriever` that scores frame vectors against text embeddings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vidray.models.encoders import TextEncoder
from vidray.retrieval.frame_index import FrameIndex, RetrievedFrames
from vidray.retrieval.retriever import RetrievalQuery, RetrievalResult
from vidray.retrieval.selectors import SelectionConfig
from vidray.runtime.devices import to_device
from vidray.schema import ScoredSegment, Segment


@dataclass(frozen=True)
class FrameRetriever:
    """Retrieves frames from `index`, whose vectors must come from the image tower of `encoder`."""

    encoder: TextEncoder
    index: FrameIndex

    @torch.inference_mode()
    def retrieve_segments(self, queries: Sequence[RetrievalQuery]) -> list[RetrievalResult]:
        query_groups = defaultdict(list)
        for i, query in enumerate(queries):
            query_groups[query.clip_id is None, query.config.generic_discount].append(i)
        results: dict[int, RetrievalResult] = {}
        for (is_search, generic_discount), query_indices in query_groups.items():
            query_batch = [queries[i] for i in query_indices]
            query_vectors = self.encoder.embed_questions(
                [query.text for query in query_batch], generic_discount
            )
            retrieve_batch = self._search_clips if is_search else self._select_frames
            results.update(
                zip(query_indices, retrieve_batch(query_batch, query_vectors), strict=True)
            )
        return [results[i] for i in range(len(queries))]

    def _search_clips(
        self, queries: Sequence[RetrievalQuery], query_vectors: Tensor
    ) -> Iterator[RetrievalResult]:
        for query, query_vector in zip(queries, query_vectors.cpu().numpy(), strict=True):
            hits = self.index.search_clips(query_vector, query.config.k)
            yield RetrievalResult(
                [_create_segment(hit.clip, hit.seconds, hit.score) for hit in hits]
            )

    def _select_frames(
        self, queries: Sequence[RetrievalQuery], query_vectors: Tensor
    ) -> Iterator[RetrievalResult]:
        clip_ids = [query.clip_id for query in queries if query.clip_id is not None]
        selections = [SelectionConfig(query.config.selector, query.config.k) for query in queries]
        for frames, scores in retrieve_frames(query_vectors, clip_ids, self.index, selections):
            columns = frames.seconds.tolist(), scores.tolist(), frames.frame_indices.tolist()
            segments = [_create_segment(frames.clip, *row) for row in zip(*columns, strict=True)]
            yield RetrievalResult(segments, frames.relevance)


def retrieve_frames(
    query_vectors: Tensor,
    clip_ids: Sequence[str],
    index: FrameIndex,
    selections: Sequence[SelectionConfig],
) -> list[tuple[RetrievedFrames, Tensor]]:
    """Select frames of `clip_ids[i]` for `query_vectors[i]`, with differentiable scores [k]."""
    retrieved_frames = index.retrieve_frames(
        clip_ids, query_vectors.detach().cpu().numpy(), selections
    )
    host_vectors = torch.from_numpy(np.concatenate([frames.vectors for frames in retrieved_frames]))
    frame_counts = [len(frames.vectors) for frames in retrieved_frames]
    frame_vectors = to_device(host_vectors, query_vectors.device).split(frame_counts)
    return [
        (frames, vectors @ query_vector)
        for query_vector, frames, vectors in zip(
            query_vectors, retrieved_frames, frame_vectors, strict=True
        )
    ]


def _create_segment(
    clip_id: str, seconds: float, score: float, frame_index: int | None = None
) -> ScoredSegment:
    return ScoredSegment(Segment(clip_id, "frame", seconds, seconds), score, frame_index)
