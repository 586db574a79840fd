"""Validation of search requests, and reranking."""

import numpy as np
import pytest

from vidray.errors import VidrayError
from vidray.inference.search import SearchRequest, rerank_hits, rerank_scores
from vidray.models.interfaces import Reranker
from vidray.models.sevit.config import SevitConfig
from vidray.models.violet.config import VioletConfig
from vidray.retrieval.frame_index import Hit


class IdLengthReranker(Reranker):
    """Scores each clip by the length of its id."""

    def score_clips(self, texts, frame_source, clip_ids, pair_mask, config):
        return pair_mask * np.array([len(clip_id) for clip_id in clip_ids], float)


def test_rerank_hits_returns_top_hits_by_model_score():
    hits = [Hit("a", 0, 0.9), Hit("cc", 1, 0.8), Hit("bb", 2, 0.7), Hit("ddd", 3, 0.6)]
    request = SearchRequest("text", 3, VioletConfig())
    expected_hits = [Hit("ddd", 3, 3), Hit("cc", 1, 2), Hit("bb", 2, 2)]
    assert rerank_hits(IdLengthReranker(), request, hits, None) == expected_hits
    assert rerank_hits(IdLengthReranker(), request, [], None) == []


def test_rerank_scores_ranks_shortlist_above_other_clips():
    clip_ids, scores = ["a", "bb", "ccc", "dddd"], np.array([[9, 8, 7, 6], [1, 2, 4, 3]]) / 10
    reranked_scores = rerank_scores(
        IdLengthReranker(), "xy", clip_ids, scores, None, VioletConfig(), 2
    )
    assert (-reranked_scores).argsort().tolist() == [[1, 0, 2, 3], [3, 2, 1, 0]]


def test_search_request_applies_shortlist_only_to_reranker():
    request = SearchRequest.from_options(" a dog ", 5, VioletConfig(), shortlist=7)
    assert (request.text, request.config.compute_search_depth(request.top)) == ("a dog", 7)
    with pytest.raises(VidrayError, match="shortlist does not apply"):
        SearchRequest.from_options("a dog", 5, SevitConfig(), shortlist=7)
