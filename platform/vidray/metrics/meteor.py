"""METEOR 1.5 for English (Denkowski and Lavie, 2014), without Java."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from vidray.metrics.lexicon import Lexicon

_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_MATCH_WEIGHTS = {"exact": 1.0, "stem": 0.6, "synonym": 0.8, "paraphrase": 0.6}
_MATCH_PRIORITY = list(_MATCH_WEIGHTS)
_BEAM_WIDTH = 40
_MAX_PHRASE_WORDS = 7
_SCORE_TOLERANCE = 1e-9  # This exceeds the rounding error of a score.
# Meteor tokenizes its input again, and splits hyphenated words.
_WORD_PATTERN = re.compile(r"-[lr][rsc]b-|\d+(?:[.,]\d+)+|(?<=\w)'\w+|\w+|[^\s.-]")


class _Match(NamedTuple):
    hypothesis: range  # The matched word indices in the hypothesis.
    reference: range
    kind: str


class _Statistics(NamedTuple):
    """The sufficient statistics of a METEOR score. Corpus statistics are sums over captions."""

    hypothesis_match_weight: float
    hypothesis_weight: float
    reference_match_weight: float
    reference_weight: float
    chunk_count: float
    match_count: float

    def compute_score(self) -> float:
        if not self.match_count:
            return 0.0
        precision = self.hypothesis_match_weight / self.hypothesis_weight
        recall = self.reference_match_weight / self.reference_weight
        f_mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
        return f_mean * (1 - _GAMMA * (self.chunk_count / self.match_count) ** _BETA)


def compute_meteor(examples: Sequence[tuple[Sequence[str], Sequence[Sequence[str]]]]) -> float:
    """Return the corpus score, from 0 to 1, of tokenized (hypothesis, references) `examples`."""
    hypotheses = [_split_words(tokens) for tokens, _ in examples]
    lexicon = Lexicon(_index_phrases(hypotheses))
    statistics = [
        _score_best_reference(hypothesis, list(map(_split_words, references)), lexicon)
        for hypothesis, (_, references) in zip(hypotheses, examples, strict=True)
    ]
    return _Statistics(*map(sum, zip(*statistics, strict=True))).compute_score()


def _split_words(tokens: Sequence[str]) -> list[str]:
    return _WORD_PATTERN.findall(" ".join(tokens))


def _index_phrases(
    sentences: list[list[str]], prefixes: Container[str] | None = None
) -> dict[str, list[tuple[int, range]]]:
    """Map each word, and each longer phrase in `prefixes`, to its sentence indices and spans."""
    occurrences = defaultdict(list)
    for sentence_index, words in enumerate(sentences):
        for start, phrase in enumerate(words):
            occurrences[phrase].append((sentence_index, range(start, start + 1)))
            for stop, word in enumerate(words[start + 1 : start + _MAX_PHRASE_WORDS], start + 2):
                phrase = f"{phrase} {word}"
                if prefixes is not None and phrase not in prefixes:
                    break
                occurrences[phrase].append((sentence_index, range(start, stop)))
    return occurrences


def _score_best_reference(
    hypothesis: list[str], references: list[list[str]], lexicon: Lexicon
) -> _Statistics:
    """Return the statistics of the first of `references` that has the highest score."""
    hypothesis_weights, *reference_weights = (
        [1 - _DELTA if word in lexicon.function_words else _DELTA for word in words]
        for words in (hypothesis, *references)
    )
    candidates = _find_candidate_matches(hypothesis, references, lexicon)
    # Alignment is slow, so it is skipped for references whose upper bound is below `max_score`.
    # `upper_bounds` assume one chunk, in which each word has its highest-weighted candidate match.
    upper_bounds = [
        _compute_match_statistics(
            hypothesis_weights, weights, sorted(matches, key=_get_match_weight), 1
        )
        for weights, matches in zip(reference_weights, candidates, strict=True)
    ]
    bound_scores = [statistics.compute_score() for statistics in upper_bounds]
    statistics, max_score = {}, 0.0
    for i in sorted(range(len(references)), key=bound_scores.__getitem__, reverse=True):
        if bound_scores[i] < max_score - _SCORE_TOLERANCE:
            break
        _, chunk_count, _, _, matches = _search_alignment(candidates[i], len(references[i]))
        word_weights = hypothesis_weights, reference_weights[i]
        statistics[i] = _compute_match_statistics(*word_weights, matches, chunk_count)
        max_score = max(max_score, statistics[i].compute_score())
    return max((statistics[i] for i in sorted(statistics)), key=_Statistics.compute_score)


def _compute_match_statistics(
    hypothesis_weights: list[float],
    reference_weights: list[float],
    matches: Sequence[_Match],
    chunk_count: int,
) -> _Statistics:
    """Sum the word weights. A word in several `matches` is weighted by the last of them only."""
    hypothesis_scores, reference_scores = {}, {}
    for hypothesis_span, reference_span, kind in matches:
        for i in hypothesis_span:
            hypothesis_scores[i] = _MATCH_WEIGHTS[kind] * hypothesis_weights[i]
        for j in reference_span:
            reference_scores[j] = _MATCH_WEIGHTS[kind] * reference_weights[j]
    matched_word_count = len(hypothesis_scores) + len(reference_scores)
    is_full_match = matched_word_count == len(hypothesis_weights) + len(reference_weights)
    return _Statistics(
        sum(hypothesis_scores.values()),
        sum(hypothesis_weights),
        sum(reference_scores.values()),
        sum(reference_weights),
        0 if is_full_match and chunk_count == 1 else chunk_count,
        matched_word_count / 2,
    )


def _find_candidate_matches(
    hypothesis: list[str], references: list[list[str]], lexicon: Lexicon
) -> list[list[_Match]]:
    """Return the possible matches of `hypothesis` with each of `references`."""
    candidates: list[list[_Match]] = [[] for _ in references]
    reference_phrases = _index_phrases(references, lexicon.paraphrase_prefixes)

    def add_matches(span: range, reference_phrase: str, kind: str) -> None:
        for reference_index, reference_span in reference_phrases[reference_phrase]:
            candidates[reference_index].append(_Match(span, reference_span, kind))

    word_features = [
        (x, lexicon.stem_word(x), lexicon.get_synsets(x)) for x in set().union(*references)
    ]
    for i, word in enumerate(hypothesis):
        stem, synsets = lexicon.stem_word(word), lexicon.get_synsets(word)
        for reference_word, reference_stem, reference_synsets in word_features:
            is_exact = word == reference_word
            if stem == reference_stem:
                add_matches(range(i, i + 1), reference_word, "exact" if is_exact else "stem")
            if not is_exact and not synsets.isdisjoint(reference_synsets):
                add_matches(range(i, i + 1), reference_word, "synonym")
    for phrase, occurrences in _index_phrases([hypothesis]).items():
        if paraphrases := lexicon.paraphrases.get(phrase):
            for paraphrase in sorted(paraphrases.keys() & reference_phrases.keys()):
                for _, span in occurrences * paraphrases[paraphrase]:
                    add_matches(span, paraphrase, "paraphrase")
    return candidates


# An alignment of a prefix of the reference. Its first three items are its sort key: the negative
# coverage, the chunk count, and the total displacement of skipped candidates, as in Meteor.
# Its last two items are the bit mask of the matched hypothesis words, and the matches.
_Alignment = tuple[int, int, int, int, tuple[_Match, ...]]


def _search_alignment(candidates: list[_Match], reference_length: int) -> _Alignment:
    """Beam-search `candidates` for the alignment with the most words in the fewest chunks."""
    hypothesis_counts = Counter(i for match in candidates for i in match.hypothesis)
    reference_counts = Counter(j for match in candidates for j in match.reference)
    matches_by_start: dict[int, list[_Match]] = defaultdict(list)
    for match in sorted(candidates, key=lambda match: _MATCH_PRIORITY.index(match.kind)):
        matches_by_start[match.reference.start].append(match)
    beam: list[_Alignment] = [(0, 0, 0, 0, ())]
    for index in range(reference_length + 1):
        matches = matches_by_start[index]
        # A match that overlaps no other candidate is always selected.
        is_forced = any(
            all(hypothesis_counts[i] == 1 for i in match.hypothesis)
            and all(reference_counts[j] == 1 for j in match.reference)
            for match in matches
        )
        beam = [x for prefix in beam for x in _extend_alignment(prefix, index, matches, is_forced)]
        beam = sorted(beam, key=itemgetter(0, 1, 2))[:_BEAM_WIDTH]
    return beam[0]


def _extend_alignment(
    prefix: _Alignment, index: int, candidates: list[_Match], is_forced: bool
) -> Iterator[_Alignment]:
    """Yield the extensions of `prefix` at reference word `index`. A chunk is counted at its end."""
    negative_coverage, chunk_count, distance, word_mask, matches = prefix
    if matches and matches[-1].reference.stop > index:
        yield prefix
        return
    is_in_chunk = bool(matches) and matches[-1].reference.stop == index
    for match in candidates:
        match_mask = (1 << match.hypothesis.stop) - (1 << match.hypothesis.start)
        if not word_mask & match_mask:
            ends_chunk = is_in_chunk and matches[-1].hypothesis.stop != match.hypothesis.start
            sort_key = negative_coverage - _get_coverage(match), chunk_count + ends_chunk, distance
            yield *sort_key, word_mask | match_mask, (*matches, match)
            distance += abs(index - match.hypothesis.start)
    if not is_forced:
        yield negative_coverage, chunk_count + is_in_chunk, distance, word_mask, matches


def _get_match_weight(match: _Match) -> float:
    return _MATCH_WEIGHTS[match.kind]


def _get_coverage(match: _Match) -> int:
    # The reference implementation halves the lengths of inexact matches with integer division.
    return 2 if match.kind == "exact" else len(match.hypothesis) // 2 + len(match.reference) // 2
