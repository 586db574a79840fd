"""Beam search over a mixture, compared with exhaustive search."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vidray.models.generators.beam_search import BeamSearchConfig, run_beam_search
from vidray.models.generators.mixture import Mixture

END_TOKEN, VOCABULARY_SIZE, MAX_TOKENS = 0, 3, 4


def create_logits(seed, row_index, prefix_tokens):
    random_generator = torch.Generator().manual_seed(
        hash((seed, row_index, *prefix_tokens)) % 2**31
    )
    return 2 * torch.randn(VOCABULARY_SIZE, generator=random_generator)


class RandomDecoder:
    def __init__(self, seed, row_count):
        self.seed, self.rows = seed, [(row_index, ()) for row_index in range(row_count)]

    @property
    def logits(self):
        return torch.stack([create_logits(self.seed, *row) for row in self.rows])

    def append_tokens(self, rows, tokens):
        selected_rows = zip([self.rows[row] for row in rows], tokens.tolist(), strict=True)
        self.rows = [(row_index, (*prefix, token)) for (row_index, prefix), token in selected_rows]


def run_exhaustive_search(seed, weight_by_row, ngram_size, length_penalty):
    def compute_score(tokens):
        ngrams = [tokens[i : i + ngram_size] for i in range(len(tokens) - ngram_size + 1)]
        if ngram_size and len(set(ngrams)) < len(ngrams):
            return -math.inf
        probabilities = [
            sum(
                weight * create_logits(seed, row_index, tokens[:i]).softmax(0)[token]
                for row_index, weight in weight_by_row.items()
            )
            for i, token in enumerate(tokens)
        ]
        return sum(map(math.log, probabilities)) / len(tokens) ** length_penalty

    token_sequences = [
        sequence
        for length in range(MAX_TOKENS + 1)
        for sequence in itertools.product((1, 2), repeat=length)
    ]
    return max(token_sequences, key=lambda tokens: compute_score((*tokens, END_TOKEN)[:MAX_TOKENS]))


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
@settings(max_examples=15)
@given(
    seed=st.integers(0, 10**6),
    row_counts=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    ngram_size=st.integers(0, 3),
)
def test_beam_search_with_wide_beam_matches_exhaustive_search(
    length_penalty, seed, row_counts, ngram_size
):
    torch.manual_seed(seed)
    log_weights = torch.cat([torch.randn(row_count).log_softmax(0) for row_count in row_counts])
    config = BeamSearchConfig(
        VOCABULARY_SIZE**MAX_TOKENS, MAX_TOKENS, ngram_size, length_penalty, [END_TOKEN]
    )
    hypotheses = run_beam_search(
        RandomDecoder(seed, sum(row_counts)), Mixture(row_counts, log_weights), config
    )
    for row_indices, hypothesis in zip(
        torch.arange(sum(row_counts)).split(row_counts), hypotheses, strict=True
    ):
        weight_by_row = {
            row_index: log_weights[row_index].exp() for row_index in row_indices.tolist()
        }
        assert hypothesis.tokens == run_exhaustive_search(
            seed, weight_by_row, ngram_size, length_penalty
        )
