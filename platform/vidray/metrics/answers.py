"""Accuracy on open-ended and multiple-choice questions, with each benchmark's matching rule."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from vidray.datasets.catalog import get_required_votes
from vidray.errors import VidrayError
from vidray.schema import Sample

_QUESTION_WORD = re.compile(r"(what|who|how|when|where|why|which)\b")
_DURATION_BUCKETS = ((15, "under_15s"), (30, "15_to_30s"), (60, "30_to_60s"))


def answer_credit(sample: Sample, prediction: str) -> float:
    """Score `prediction` against `sample.answers` from 0 to 1.

    The match is exact, except for a `qa` sample without a `benchmark`, whose text is normalized.
    """
    return _compute_score(sample, prediction, sample.kind == "qa" and not sample.benchmark)


def convert_to_benchmark_format(text: str) -> str:
    """Convert a chat model's answer `text` ("Dog.") to the benchmark label format ("dog")."""
    return text.removesuffix(".").lower()


def score_answers(
    samples: Sequence[Sample],
    predictions: Sequence[str],
    durations: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Return `accuracy` overall, by question type and, given `durations` by clip id, by length.

    A multiple-choice prediction is the option's text. `durations` are in seconds.
    """
    if not samples or len(samples) != len(predictions):
        raise VidrayError(f"Cannot score {len(predictions)} answers to {len(samples)} questions.")
    scores_by_metric: dict[str, list[float]] = defaultdict(list)
    for sample, prediction in zip(samples, predictions, strict=True):
        score = answer_credit(sample, prediction)
        for metric_name in ("accuracy", *_list_breakdown_names(sample, durations or {})):
            scores_by_metric[metric_name].append(score)
        if sample.kind == "qa" and sample.benchmark:
            scores_by_metric["accuracy/normalized"].append(_compute_score(sample, prediction, True))
    return {
        metric_name: 100 * fmean(scores_by_metric[metric_name])
        for metric_name in sorted(scores_by_metric)
    }


def _compute_score(sample: Sample, prediction: str, should_normalize: bool) -> float:
    if should_normalize:
        vote_count = list(map(_normalize_answer, sample.answers)).count(
            _normalize_answer(prediction)
        )
    elif sample.kind == "qa":
        vote_count = sum(
            prediction in (label, convert_to_benchmark_format(label)) for label in sample.answers
        )
    else:
        vote_count = sample.answers.count(prediction)
    return min(vote_count / get_required_votes(sample.benchmark), 1.0)


def _normalize_answer(answer: str) -> str:
    # Uncased tokenizers put spaces around punctuation: "T-shirt" is decoded as "t - shirt".
    answer = unicodedata.normalize("NFKC", answer).casefold().replace("\u2019", "'")
    return " ".join(re.findall(r"\w+|\S", answer)).rstrip(" .!?")


def _list_breakdown_names(sample: Sample, durations: Mapping[str, float]) -> Iterator[str]:
    group = sample.group
    if not group and sample.kind == "qa" and (match := _QUESTION_WORD.match(sample.text.lower())):
        group = match[1]
    if group:
        # A sample in the group `causal.why` is also counted in its parent group `causal`.
        group = re.sub(r"[^\w.-]+", "_", group, flags=re.ASCII)
        yield from (f"accuracy/type/{name}" for name in {group, group.partition(".")[0]})
    if (duration := durations.get(sample.clip)) is not None:
        bucket = next((name for limit, name in _DURATION_BUCKETS if duration < limit), "over_60s")
        yield f"accuracy/length/{bucket}"
