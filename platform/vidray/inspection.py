"""Summary statistics and contact sheets of a store."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.datasets.catalog import USER_LABELS_NAME
from vidray.errors import StoreError
from vidray.schema import FrameSettings, View
from vidray.storage.locations import redact_credentials
from vidray.store import Store
from vidray.store.manifest import CATALOG_DIRECTORY
from vidray.store.shards import SHARD_DIRECTORY
from vidray.store.verification import find_unreadable_clips
from vidray.visualization.contact_sheet import FRAMES_PER_ROW, draw_contact_sheet


@dataclass(frozen=True)
class Summary:
    """The result of `summarise`, which `vidray inspect --json` prints."""

    store: str
    clips: int
    images: int  # The number of clips that are still images.
    samples: dict[str, int]  # Sample counts by split.
    kinds: dict[str, int]
    benchmarks: dict[str, dict[str, int]]  # Sample counts by `--benchmark` name, then by split.
    frames: dict[str, int]  # Frame counts by view.
    seconds: dict[str, float]  # The total, min, median and max duration; empty without videos.
    rejects: dict[str, int]  # Rejected clip counts by cause.
    rejected_samples: int
    sources: list[str]
    settings: FrameSettings
    fingerprint: str
    corrupt_clips: list[str]  # Clips in a missing or truncated shard, or failing `verify --repair`.
    retired_bytes: int  # The size of files that only earlier snapshots use; `compact` deletes them.


def count_values(values: pa.ChunkedArray) -> dict[str, int]:
    """Return the count of each distinct item of `values`, in descending order of count."""
    counts = [(row["values"], row["counts"]) for row in pc.value_counts(values).to_pylist()]
    return dict(sorted(counts, key=lambda item: -item[1]))


def summarise(store: Store) -> Summary:
    """Compute the counts, durations and corruption report of `store` without reading frames."""
    clips, samples = store.clips(), store.samples()
    durations = clips["duration"].filter(pc.invert(clips["is_image"])).to_numpy()
    tags, statistics = samples["benchmark"], []
    if len(durations):
        statistics = [durations.sum(), durations.min(), np.median(durations), durations.max()]
    # A rejection reason has the format "cause: detail".
    reject_causes = pc.list_element(
        pc.split_pattern(store.rejects()["reason"], ": ", max_splits=1), 0
    )
    files = store.files.list_files(CATALOG_DIRECTORY) | store.files.list_files(SHARD_DIRECTORY)
    return Summary(
        store=redact_credentials(store.location),
        clips=len(clips),
        images=len(clips) - len(durations),
        samples=count_values(samples["split"]),
        kinds=count_values(samples["kind"]),
        benchmarks={
            tag or USER_LABELS_NAME: count_values(samples["split"].filter(pc.equal(tags, tag)))
            for tag in pc.unique(tags).to_pylist()
        },
        frames={view: store.count_total_frames(view) for view in get_args(View)},
        seconds=dict(zip(("total", "min", "median", "max"), map(float, statistics), strict=False)),
        rejects=count_values(reject_causes),
        rejected_samples=store.count_rejected_samples(),
        sources=store.list_source_names(),
        settings=store.settings,
        fingerprint=store.fingerprint,
        corrupt_clips=find_unreadable_clips(store)["id"].to_pylist(),
        retired_bytes=sum(files[name].size for name in store.manifest.retired if name in files),
    )


def save_contact_sheet(store: Store, path: str | os.PathLike[str], num_clips: int = 8) -> None:
    """Save an image of `num_clips` evenly spaced clips, each with its id and first label."""
    clips, samples = store.clips(), store.samples()
    if len(clips) == 0:
        raise StoreError("The store has no clips to draw.")
    selected_clips = clips.take(_select_spaced_indices(len(clips), num_clips))
    sample_indices = pc.index_in(selected_clips["id"], samples["clip"]).to_pylist()
    rows = []
    for clip, sample_index in zip(selected_clips.to_pylist(), sample_indices, strict=True):
        duration_text, label = "image" if clip["is_image"] else f"{clip['duration']:.1f} s", ""
        if sample_index is not None:
            [sample] = samples.slice(sample_index, 1).to_pylist()
            label = sample["text"] + (f"  [{sample['answers'][0]}]" if sample["answers"] else "")
        frame_count = 1 if clip["is_image"] else FRAMES_PER_ROW
        frame_indices = _select_spaced_indices(clip["count_frames"], frame_count)
        jpegs = store.frames(clip["id"], "count", frame_indices).jpegs
        rows.append((f"{duration_text}, {clip['id']}", label, jpegs))
    draw_contact_sheet(rows, Path(path))


def _select_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return the midpoints of at most `max_count` equal intervals of `range(length)`."""
    index_count = min(length, max_count)
    return [(2 * index + 1) * length // (2 * index_count) for index in range(index_count)]
