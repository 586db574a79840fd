"""Scores a predictions file against a store, a manifest or a benchmark's official files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

import vidray
from vidray.datasets.catalog import select_benchmark
from vidray.datasets.columns import SOURCE_SCHEMA
from vidray.datasets.entries import normalize_label, normalize_split
from vidray.datasets.files import is_directory
from vidray.datasets.official import find_annotations
from vidray.datasets.source import Source, open_source
from vidray.datasets.splits import AmbiguousSplitError
from vidray.datasets.tables import Row
from vidray.errors import DatasetError
from vidray.metrics import score_answers, score_captions, score_ranks
from vidray.metrics.predictions import get_predicted_text, read_predictions
from vidray.schema import Sample, convert_table_to_samples
from vidray.storage import locations

_TASKS = ("qa", "choice", "caption", "retrieval")

# The samples of each prediction id: one question, one query, or all captions of a clip.
_SamplesById = dict[str, list[Sample]]


@dataclass(frozen=True)
class Grade:
    """The result of `grade`: the `metrics` over `count` scored predictions."""

    task: str
    benchmark: str
    split: str
    count: int
    missing: int  # The number of items in `split` without a prediction. They are not scored.
    unmatched: int  # The number of predictions outside `benchmark` and `split`, also not scored.
    metrics: dict[str, float]


def grade(
    predictions: str,
    labels: str,
    *,
    dataset: str | None = None,
    task: str | None = None,
    split: str | None = None,
    benchmark: str | None = None,
    partial: bool = False,
    meteor: bool = False,
) -> Grade:
    """Score the file `predictions` against `labels`.

    `labels` is a store or a manifest or, with `dataset`, the directory of its official files.
    `task`, `split` and `benchmark` default to those that the prediction ids belong to. An item
    without a prediction is an error unless `partial` is set.
    """
    if task not in (None, *_TASKS):
        raise DatasetError(f"There is no task {task!r}. Choose from {', '.join(_TASKS)}.")
    rows = read_predictions(locations.resolve_location(predictions))
    label_table, durations = _read_labels(locations.resolve_location(labels), dataset, split)
    has_ranks = task == "retrieval" or "above" in next(iter(rows.values())).cells
    all_samples = convert_table_to_samples(label_table.filter(label_table["kind"].is_valid()))
    if not (groups := _group_samples(all_samples, rows, has_ranks)):
        raise DatasetError(
            f"No id in {predictions}, such as {next(iter(rows))!r}, matches a sample in {labels}. "
            "Score against the labels that the predictions were made for."
        )
    task = _resolve_option("task", {key[0] for key in groups}, task)
    tag = select_benchmark(task, {key[1] for key in groups if key[0] == task}, benchmark) or ""
    splits = {key[2] for key in groups if key[:2] == (task, tag)}
    split = _resolve_option("split", splits, split and normalize_split(split))
    samples_by_id = groups[task, tag, split]
    missing_ids = [item_id for item_id in samples_by_id if item_id not in rows]
    if missing_ids and not partial:
        raise DatasetError(
            f"{len(missing_ids)} of the {len(samples_by_id)} items in the {split} split have no "
            f"prediction, such as {missing_ids[0]!r}. Predict them, "
            "or score only the rest with --partial."
        )
    pairs = [
        (rows[item_id], samples) for item_id, samples in samples_by_id.items() if item_id in rows
    ]
    if task != "caption":
        for row, samples in pairs:
            _check_row_matches_sample(row, samples[0])
    metrics = _compute_metrics(task, pairs, durations, meteor)
    return Grade(task, tag, split, len(pairs), len(missing_ids), len(rows) - len(pairs), metrics)


def _read_labels(
    location: str, dataset: str | None, split: str | None
) -> tuple[pa.Table, dict[str, float]]:
    """Return the samples at `location` and, if it is a store, the clip durations in seconds."""
    if dataset:
        files = find_annotations(dataset.lower(), location, is_for_scoring=True)
        source = Source(dataset, lambda: (entry for file in files for entry in file.read_entries()))
        return pa.Table.from_batches(source.batches(), SOURCE_SCHEMA), {}
    if is_directory(location):
        store = vidray.Store.open(location)
        return store.samples(), store.durations()
    try:
        batches = list(open_source(location).batches())
    except AmbiguousSplitError:
        # `split` filters the samples, so it assigns their split only if the path is ambiguous.
        if split is None:
            raise
        batches = list(open_source(location, split=split).batches())
    return pa.Table.from_batches(batches, SOURCE_SCHEMA), {}


def _group_samples(
    samples: Iterable[Sample], rows: Mapping[str, Row], has_ranks: bool
) -> dict[tuple[str, str, str], _SamplesById]:
    """Group `samples` by task, benchmark and split, omitting groups with no id in `rows`."""
    groups: dict[tuple[str, str, str], _SamplesById] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        task = "retrieval" if has_ranks and sample.kind == "caption" else sample.kind
        item_id = sample.clip if task == "caption" else sample.id
        # Published prediction files use the official id, without the benchmark prefix.
        if (official_id := item_id.removeprefix(f"{sample.benchmark}:")) in rows:
            item_id = official_id
        groups[task, sample.benchmark, sample.split][item_id].append(sample)
    return {key: items for key, items in groups.items() if not items.keys().isdisjoint(rows)}


def _resolve_option(option_name: str, candidates: set[str], requested_value: str | None) -> str:
    if requested_value in candidates or (requested_value is None and len(candidates) == 1):
        return requested_value or min(candidates)
    raise DatasetError(
        f"The prediction ids belong to: {', '.join(sorted(candidates))}. "
        f"Name one of those with --{option_name}."
    )


def _check_row_matches_sample(row: Row, sample: Sample) -> None:
    """Reject `row` if its text or clip is not `sample`'s: manifest ids depend on row order."""
    text, clip_id = normalize_label(row.get_text("text")), row.get_text("clip")
    # A store appends a hash to distinguish clips with the same id.
    base_ids = {re.sub(r"~[0-9a-f]{16}$", "", x.strip()) for x in (clip_id, sample.clip)}
    if text and sample.text and text.split() != sample.text.split():
        saved_value, current_value = text, sample.text
    elif clip_id and not sample.benchmark and len(base_ids) > 1:
        saved_value, current_value = clip_id, sample.clip
    else:
        return
    raise row.create_error(
        f"the prediction was made for {saved_value!r}, but {sample.id} now has {current_value!r}. "
        "Score against the labels that the predictions were made for."
    )


def _compute_metrics(
    task: str, pairs: list[tuple[Row, list[Sample]]], durations: Mapping[str, float], meteor: bool
) -> dict[str, float]:
    if task == "retrieval":
        higher_counts = [row.get_integer("above") for row, _ in pairs]
        return score_ranks(higher_counts, [row.get_integer("tied") for row, _ in pairs])
    predicted_texts = [get_predicted_text(row, samples[0]) for row, samples in pairs]
    if task == "caption":
        references = [[sample.text for sample in samples] for _, samples in pairs]
        return score_captions(references, predicted_texts, meteor=meteor)
    return score_answers([samples[0] for _, samples in pairs], predicted_texts, durations)
