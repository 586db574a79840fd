"""Rejecting evaluation samples that duplicate a training sample."""

from collections.abc import Hashable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from vidray.errors import DatasetError
from vidray.runtime.text_validation import normalize_text
from vidray.store.tables import look_up_values
from vidray.tasks import Task
from vidray_pipelines.predict.sample_failures import list_sample_errors


def require_disjoint_splits(training_tasks: Sequence[Task], scored_task: Task) -> None:
    """Raise if a sample of `scored_task` has the frames, text and options of a training sample.

    An official benchmark's splits are not checked. Scoring the training split itself is allowed,
    since the user has requested it explicitly.
    """
    errors_by_id: dict[str, str] = {}
    for task in training_tasks:
        is_same_store = task.store.location == scored_task.store.location
        is_same_split = is_same_store and task.split == scored_task.split
        if is_same_split or (task.benchmark and scored_task.benchmark):
            continue
        training_rows, scored_rows = _read_samples(task), _read_samples(scored_task)
        training_ids = dict(_iterate_sample_keys(training_rows, scored_rows["clip_checksum"]))
        split_name = task.split if is_same_store else f"{task.split} of {task.store!r}"
        for sample_key, sample_id in _iterate_sample_keys(
            scored_rows, training_rows["clip_checksum"]
        ):
            if sample_key in training_ids:
                errors_by_id.setdefault(
                    sample_id, f"the same as {training_ids[sample_key]} in {split_name}"
                )
    if errors_by_id:
        raise DatasetError(
            f"{len(errors_by_id):,} of the samples in the split {scored_task.split!r} have the "
            "same video and the same text as a training sample, which would inflate the scores:",
            *list_sample_errors(list(errors_by_id.items())),
            "Keep each in one split: correct its manifest and ingest that again, or remove an "
            "outdated source with `vidray remove STORE --source SOURCE`.",
        )


def _read_samples(task: Task) -> pa.Table:
    """Return `task`'s samples with `clip_checksum`, which covers frames and times, not the id."""
    samples = task.store.samples(task.kind, task.split, task.benchmark)
    clip_checksums = look_up_values(samples["clip"], task.store.clips(), "id", "checksum")
    return samples.select(["id", "text", "options"]).append_column("clip_checksum", clip_checksums)


def _iterate_sample_keys(
    samples: pa.Table, clip_checksums: pa.ChunkedArray
) -> Iterator[tuple[Hashable, str]]:
    """Yield the comparison key and id of each sample whose clip is in `clip_checksums`."""
    for row in samples.filter(pc.is_in(samples["clip_checksum"], clip_checksums)).to_pylist():
        options = frozenset(map(normalize_text, row["options"]))
        yield (row["clip_checksum"], normalize_text(row["text"]), options), row["id"]
