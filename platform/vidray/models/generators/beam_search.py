"""Beam search over a mixture of decoder rows that share each output prefix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor

from vidray.models.generators.mixture import Mixture
from vidray.runtime.devices import to_device


class IncrementalDecoder(Protocol):
    """A decoder with a key/value cache of the tokens generated so far."""

    logits: Tensor
    """The next token's logits [rows, vocabulary]."""

    def append_tokens(self, rows: Tensor, tokens: Tensor) -> None:
        """Select the row indices `rows`, which may repeat or omit rows; append `tokens` [rows]."""


@dataclass(frozen=True)
class BeamSearchConfig:
    beam_count: int
    max_tokens: int
    no_repeat_ngram: int
    length_penalty: float
    end_tokens: Sequence[int]


@dataclass(frozen=True)
class Hypothesis:
    sample_index: int
    tokens: tuple[int, ...]
    log_prob: float
    contributions: Tensor
    """Each mixture row's fraction of the token probability, summed over `tokens`; shape [rows]."""


def run_beam_search(
    decoder: IncrementalDecoder, mixture: Mixture, config: BeamSearchConfig
) -> list[Hypothesis]:
    """Return the highest-scoring hypothesis of each sample in `mixture`, without its end token."""
    beams = [
        Hypothesis(i, (), 0.0, torch.zeros(row_count))
        for i, row_count in enumerate(mixture.row_counts)
    ]
    best_hypotheses, best_scores = list(beams), [-math.inf] * len(beams)
    for output_length in range(1, config.max_tokens + 1):
        candidates = _expand_beams(beams, decoder.logits, mixture, config)
        parent_indices, next_beams = [], []
        for sample_index, sample_candidates in groupby(
            candidates, key=lambda indexed_candidate: indexed_candidate[1].sample_index
        ):
            unfinished_candidates = []
            ranked_candidates = sorted(
                sample_candidates, key=lambda indexed_candidate: -indexed_candidate[1].log_prob
            )
            for rank, (parent_index, candidate) in enumerate(ranked_candidates):
                has_ended = candidate.tokens[-1] in config.end_tokens
                if not has_ended and output_length < config.max_tokens:
                    unfinished_candidates.append((parent_index, candidate))
                    continue
                score = candidate.log_prob / output_length**config.length_penalty
                if rank < config.beam_count and score > best_scores[sample_index]:
                    best_scores[sample_index] = score
                    best_hypotheses[sample_index] = beams[parent_index] if has_ended else candidate
            for parent_index, candidate in unfinished_candidates[: config.beam_count]:
                # `log_prob` never increases, so `max_score` is an upper bound on the final score.
                max_score = candidate.log_prob / config.max_tokens**config.length_penalty
                if max_score > best_scores[sample_index]:
                    parent_indices.append(parent_index)
                    next_beams.append(candidate)
        if not (beams := next_beams):
            break
        mixture, row_indices = mixture.select_samples(parent_indices)
        tokens = to_device(torch.tensor([beam.tokens[-1] for beam in beams]), row_indices.device)
        decoder.append_tokens(row_indices, mixture.repeat_per_row(tokens))
    return best_hypotheses


def _expand_beams(
    beams: Sequence[Hypothesis], logits: Tensor, mixture: Mixture, config: BeamSearchConfig
) -> list[tuple[int, Hypothesis]]:
    """Return each beam's most probable continuations, paired with its index in `beams`."""
    joint_log_probs = mixture.compute_joint_log_probs(logits)
    log_probs = mixture.marginalize_rows(joint_log_probs).clone()
    if banned_indices := [
        (beam_index, token)
        for beam_index, beam in enumerate(beams)
        for token in _find_repeating_tokens(beam.tokens, config.no_repeat_ngram)
    ]:
        log_probs[to_device(torch.tensor(banned_indices), logits.device).unbind(dim=1)] = -math.inf
    candidate_count = min(config.beam_count + len(config.end_tokens), log_probs.shape[1])
    log_probs, tokens = log_probs.topk(candidate_count)
    joint_log_probs = joint_log_probs.gather(1, mixture.repeat_per_row(tokens))
    probability_fractions = (joint_log_probs - mixture.repeat_per_row(log_probs)).exp().cpu()
    contributions = (
        torch.cat([beam.contributions for beam in beams])[:, None] + probability_fractions
    )
    beam_contributions = [
        contribution_rows.T for contribution_rows in contributions.split(list(mixture.row_counts))
    ]
    expansions = zip(tokens.tolist(), log_probs.tolist(), beam_contributions, strict=True)
    return [
        (
            i,
            Hypothesis(
                beam.sample_index,
                (*beam.tokens, token),
                beam.log_prob + log_prob,
                row_contributions,
            ),
        )
        for i, (beam, expansion) in enumerate(zip(beams, expansions, strict=True))
        for token, log_prob, row_contributions in zip(*expansion, strict=True)
    ]


def _find_repeating_tokens(tokens: tuple[int, ...], ngram_size: int) -> list[int]:
    """Return the tokens that would repeat an n-gram of length `ngram_size` in `tokens`."""
    if not ngram_size:
        return []
    prefix = tokens[len(tokens) - ngram_size + 1 :]
    ngrams = (tokens[i : i + ngram_size] for i in range(len(tokens) - ngram_size + 1))
    return [ngram[-1] for ngram in ngrams if ngram[:-1] == prefix]
