"""CIDEr-D, BLEU-4 and ROUGE-L with the conventions of the COCO caption evaluation."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from vidray.errors import VidrayError

_Ngram = tuple[str, ...]
_NGRAM_ORDERS = range(1, 5)
_CIDER_SIGMA = 6.0
_ROUGE_BETA = 1.2
_ESCAPES = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_ASCII_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_CLITIC_PATTERN = re.compile(r"(?<=\w)(n't|'(?:s|m|d|re|ve|ll))\b")
_CONTRACTION = re.compile(r"\b(can(?=not\b)|(?:gon|wan)(?=na\b)|got(?=ta\b)|(?:lem|gim)(?=me\b))")
_TOKEN_PATTERN = re.compile(
    r"""
      (?:[a-z]\.){2,}(?!\w)                         # u.s.
    | (?:mr|mrs|ms|dr|st|jr|vs|etc|inc)\.
    | n't\b | '(?:s|m|d|re|ve|ll|em|\d0s)\b | 'n'
    | \d+(?:[.,:]\d+)+(?:-\w+)*                     # 1,000.5 and 3:30
    | [dlo]'\w{2,}                                  # o'clock
    | [a-z]\w*(?:\.[a-z]\w*)+                       # example.com
    | \w+(?:[-/]\w+)*                               # t-shirt and and/or
    | [^\s.,;:!?'"`\u2013\u2014\u2026-]
    """,
    re.VERBOSE,
)


def tokenize_caption(caption: str) -> list[str]:
    """Return the lower-case Penn Treebank tokens of `caption`, without punctuation."""
    text = caption.lower().translate(_ASCII_QUOTES)
    text = _CONTRACTION.sub(r"\1 ", _CLITIC_PATTERN.sub(r" \1", text))
    # COCO's punctuation filter matches bracket tokens only in upper case, so they are retained.
    return [_ESCAPES.get(token, token) for token in _TOKEN_PATTERN.findall(text)]


class _Caption:
    def __init__(self, text: str) -> None:
        self.words = words = tokenize_caption(text)
        self.ngrams: list[Counter[_Ngram]] = [
            Counter(zip(*(words[offset:] for offset in range(order)), strict=False))
            for order in _NGRAM_ORDERS
        ]


_Example = tuple[_Caption, list[_Caption]]  # A prediction and its references.


def score_captions(
    references: Sequence[Sequence[str]], predictions: Sequence[str], *, meteor: bool = False
) -> dict[str, float]:
    """Return `cider`, `bleu4` and `rouge_l` of `predictions`, one per clip, against `references`.

    CIDEr computes document frequencies from `references`, so score an entire split in one call.
    `meteor` adds METEOR, which is slow and requires the `vidray[meteor]` extra.
    """
    if not predictions or len(references) != len(predictions) or not all(references):
        raise VidrayError(
            f"Cannot score {len(predictions)} captions against {sum(map(bool, references))} clips "
            "with references: each clip needs one prediction and at least one reference."
        )
    examples = [
        (_Caption(prediction), [_Caption(text) for text in reference_texts])
        for prediction, reference_texts in zip(predictions, references, strict=True)
    ]
    scores = {
        "cider": 100 * _compute_cider(examples),
        "bleu4": 100 * _compute_bleu(examples),
        "rouge_l": 100 * fmean(_compute_rouge_l(*example) for example in examples),
    }
    if meteor:
        from vidray.metrics.meteor import compute_meteor  # Deferred: it imports pyarrow.

        scores["meteor"] = 100 * compute_meteor(
            [(prediction.words, [x.words for x in captions]) for prediction, captions in examples]
        )
    return scores


def _compute_cider(examples: Sequence[_Example]) -> float:
    document_counts: Counter[_Ngram] = Counter()
    for _, references in examples:
        document_counts.update(set().union(*(counts for x in references for counts in x.ngrams)))
    max_idf = math.log(len(examples))
    idf = {ngram: max_idf - math.log(count) for ngram, count in document_counts.items()}

    def compute_norm(ngrams: Counter[_Ngram]) -> float:
        return math.hypot(*[count * idf.get(ngram, max_idf) for ngram, count in ngrams.items()])

    def compute_similarity(prediction: _Caption, reference: _Caption) -> float:
        cosine_sum = 0.0
        for ngrams, reference_ngrams in zip(prediction.ngrams, reference.ngrams, strict=True):
            dot_product = sum(
                min(count, reference_ngrams[ngram]) * reference_ngrams[ngram] * idf[ngram] ** 2
                for ngram, count in ngrams.items()
                if ngram in reference_ngrams
            )
            if dot_product:
                cosine_sum += dot_product / (compute_norm(ngrams) * compute_norm(reference_ngrams))
        length_delta = len(prediction.words) - len(reference.words)
        length_penalty = math.exp(-(length_delta**2) / (2 * _CIDER_SIGMA**2))
        return cosine_sum / len(_NGRAM_ORDERS) * length_penalty

    return 10 * fmean(
        fmean(compute_similarity(prediction, reference) for reference in references)
        for prediction, references in examples
    )


def _compute_bleu(examples: Sequence[_Example]) -> float:
    precision_product = 1.0
    for i in range(len(_NGRAM_ORDERS)):
        match_count = sum(
            min(count, max(reference.ngrams[i].get(ngram, 0) for reference in references))
            for prediction, references in examples
            for ngram, count in prediction.ngrams[i].items()
        )
        if not match_count:
            return 0.0
        precision_product *= match_count / sum(x.ngrams[i].total() for x, _ in examples)
    prediction_length = sum(len(prediction.words) for prediction, _ in examples)
    reference_length = sum(_find_closest_length(*example) for example in examples)
    brevity_penalty = math.exp(min(0, 1 - reference_length / prediction_length))
    return math.pow(precision_product, 1 / len(_NGRAM_ORDERS)) * brevity_penalty


def _find_closest_length(prediction: _Caption, references: list[_Caption]) -> int:
    reference_lengths = sorted(len(reference.words) for reference in references)
    return min(reference_lengths, key=lambda length: abs(length - len(prediction.words)))


def _compute_rouge_l(prediction: _Caption, references: list[_Caption]) -> float:
    lcs_lengths = [
        _compute_lcs_length(prediction.words, reference.words) for reference in references
    ]
    if not max(lcs_lengths):
        return 0.0
    precision = max(lcs_lengths) / len(prediction.words)
    recall = max(
        length / len(x.words) for length, x in zip(lcs_lengths, references, strict=True) if length
    )
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _compute_lcs_length(words: list[str], reference_words: list[str]) -> int:
    """Return the length of the longest common subsequence of `words` and `reference_words`."""
    lengths = [0] * (len(reference_words) + 1)
    for word in filter(set(reference_words).__contains__, words):
        diagonal_length = 0
        for i, reference_word in enumerate(reference_words, 1):
            upper_length, is_match = lengths[i], word == reference_word
            lengths[i] = diagonal_length + 1 if is_match else max(upper_length, lengths[i - 1])
            diagonal_length = upper_length
    return lengths[-1]
