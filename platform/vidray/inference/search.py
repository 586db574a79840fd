"""The two stages of search, retrieval and reranking, which may run in different processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from vidray.models.config import ModelConfig
from vidray.models.encoders import load_encoder
from vidray.models.export import read_search_spec
from vidray.models.interfaces import AnswerModel, CacheableFrameSource, Reranker
from vidray.models.registry import load_answer_model
from vidray.retrieval.frame_index import FaissIndex, FrameIndex, Hit
from vidray.retrieval.retriever import RetrievalConfig, RetrievalQuery, Retriever
from vidray.runtime.limits import MAX_SEARCH_RESULTS, validate_integer
from vidray.runtime.text_validation import validate_text
from vidray.store import Store
from vidray.store.vectors import StoredVectors

IndexOpener = Callable[[StoredVectors], AbstractContextManager[FrameIndex]]
UNRANKED_SCORE_OFFSET = -1e6
"""Added to the scores of clips outside the shortlist, to rank them below shortlisted clips."""


@dataclass(frozen=True)
class SearchRequest:
    """A search for the `top` clips that best match `text`. `config` holds its options."""

    text: str
    top: int
    config: ModelConfig

    @classmethod
    def from_options(
        cls, text: str, top: int, config: ModelConfig, shortlist: int | None = None
    ) -> Self:
        """Validate a user's options, and apply `shortlist` to `config`."""
        text = validate_text(text, "search text")
        validate_integer("top", top, 1, MAX_SEARCH_RESULTS)
        return cls(text, top, config.apply_request_options(shortlist=shortlist))


def retrieve_hits(retriever: Retriever, requests: Sequence[SearchRequest]) -> list[list[Hit]]:
    """Return the hits of each of `requests`, best first.

    A request gets its `top` hits, or its shortlist if `config.is_reranker` is set.
    """
    queries = []
    for request in requests:
        clip_count = request.config.compute_search_depth(request.top)
        queries.append(RetrievalQuery(request.text, None, RetrievalConfig(clip_count)))
    return [
        [Hit(hit.segment.clip_id, hit.segment.start_seconds, hit.score) for hit in result.segments]
        for result in retriever.retrieve_segments(queries)
    ]


def rerank_hits(
    model: AnswerModel,
    request: SearchRequest,
    hits: Sequence[Hit],
    frame_source: CacheableFrameSource,
) -> list[Hit]:
    """Return the `request.top` best `hits` by `model`'s scores. Ties keep their order."""
    assert isinstance(model, Reranker)
    clip_ids, scores = [hit.clip for hit in hits], np.array([[hit.score for hit in hits]])
    [scores] = rerank_scores(model, [request.text], clip_ids, scores, frame_source, request.config)
    hits = [replace(hit, score=score) for hit, score in zip(hits, scores.tolist(), strict=True)]
    return sorted(hits, key=lambda hit: -hit.score)[: request.top]


def rerank_scores(
    model: Reranker,
    texts: Sequence[str],
    clip_ids: Sequence[str],
    scores: np.ndarray,
    frame_source: CacheableFrameSource,
    config: ModelConfig,
    shortlist: int | None = None,
) -> np.ndarray:
    """Return `scores` [texts, clips] with each text's top `shortlist` clips rescored by `model`.

    If `shortlist` is None, all clips are rescored.
    """
    ranked_indices = np.argsort(-scores, axis=1, kind="stable")
    pair_mask = np.zeros(scores.shape, bool)
    np.put_along_axis(pair_mask, ranked_indices[:, :shortlist], True, axis=1)
    model_scores = model.score_clips(texts, frame_source, clip_ids, pair_mask, config)
    return np.where(pair_mask, model_scores, UNRANKED_SCORE_OFFSET + scores)


def open_local_index(vectors: StoredVectors) -> AbstractContextManager[FrameIndex]:
    """Load `vectors` into an index in this process."""
    return nullcontext(FaissIndex(vectors.read_vectors()))


def search(
    store: str | Path,
    text: str,
    *,
    top: int = 10,
    model: str | Path | None = None,
    shortlist: int | None = None,
    open_index: IndexOpener = open_local_index,
) -> list[Hit]:
    """Return the best frame of each of the `top` clips that best match `text`, best first.

    A VIOLETv2 `model` reranks CLIP's `shortlist` best clips, and its scores replace CLIP's.
    """
    config = read_search_spec(model).config
    request = SearchRequest.from_options(text, top, config, shortlist)
    frame_store = Store.open(store)
    # These modules import torch, so they are imported only after the arguments are validated.
    from vidray.models.encoders.vector_migration import find_legacy_vectors
    from vidray.models.frame_retriever import FrameRetriever

    encoder = load_encoder(config.search_encoder)
    stored_vectors = StoredVectors(frame_store, encoder.encoder_id)
    stored_vectors = find_legacy_vectors(stored_vectors) or stored_vectors
    stored_vectors.check_completeness()
    with open_index(stored_vectors) as frame_index:
        [hits] = retrieve_hits(FrameRetriever(encoder, frame_index), [request])
    if config.is_reranker:
        return rerank_hits(load_answer_model(config), request, hits, frame_store)
    return hits
