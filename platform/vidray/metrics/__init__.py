"""Scores for every task: in per cent, except the median rank."""

from vidray.metrics.answers import answer_credit, score_answers
from vidray.metrics.captions import score_captions
from vidray.metrics.retrieval import Ranks, rank_of, score_ranks

__all__ = ["Ranks", "answer_credit", "rank_of", "score_answers", "score_captions", "score_ranks"]
