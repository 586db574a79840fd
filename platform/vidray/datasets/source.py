"""Opens any supported source as a stream of entries."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import pyarrow as pa

from vidray.datasets.columns import SOURCE_SCHEMA
from vidray.datasets.directory import read_directory
from vidray.datasets.entries import Entry
from vidray.datasets.files import MEDIA_SUFFIXES, get_base_name, get_suffix, is_directory
from vidray.datasets.manifest import read_manifest
from vidray.datasets.official import create_dataset_reader, find_annotations, list_missing_files
from vidray.datasets.splits import SplitOption, find_split_directory, parse_split_option
from vidray.datasets.tables import TABLE_SUFFIXES, get_table_format
from vidray.datasets.webdataset import SHARD_SUFFIXES, read_shard
from vidray.errors import DatasetError
from vidray.storage import locations

BATCH_SIZE = 8192


@dataclass(frozen=True)
class Source:
    """A re-readable stream of clips and samples."""

    name: str  # A store keys samples by `name`, so a repeated ingest replaces them.
    read_entries: Callable[[], Iterator[Entry]]
    is_dataset: bool = False  # Whether the source is a benchmark's official files.
    absent_files: list[str] = field(default_factory=list)  # Official files that were not found.
    # A directory's non-media files, counted by suffix while the source is read.
    ignored_files: Counter[str] = field(default_factory=Counter)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Read the source from its start, as record batches with `SOURCE_SCHEMA`."""
        entries = self.read_entries()
        while chunk := list(islice(entries, BATCH_SIZE)):
            columns = dict(zip(Entry._fields, zip(*chunk, strict=True), strict=True))
            yield pa.RecordBatch.from_pydict(columns, SOURCE_SCHEMA)


def open_source(
    source: str,
    *,
    dataset: str | None = None,
    annotations: str | None = None,
    split: str | None = None,
    stored_split: str | None = None,
) -> Source:
    """Open `source`, which is a directory, a manifest, a tar shard or one video.

    With `dataset`, `source` contains a benchmark's videos and `annotations` its official files (by
    default they are in `source` too). Missing files and invalid headers raise `DatasetError` here.

    `split` is the split of all samples. By default, a sample that has no `split` value belongs to
    `stored_split`, which is an earlier ingest's `split`, or else to the split that its file is
    named for, or else to `train`.
    """
    location = locations.resolve_location(source)
    if split is not None:
        split = parse_split_option(split)
    if dataset and split:
        raise DatasetError(
            f"--split {split} cannot be combined with --dataset {dataset}, whose official files "
            "define the splits. To read one split, pass its file as --annotations."
        )
    if dataset:
        source_name = dataset.lower()
        files = find_annotations(source_name, locations.resolve_location(annotations or source))
        reader = create_dataset_reader(source_name, location, files)
        missing_files = list_missing_files(source_name, files)
        opened_source = Source(source_name, reader, is_dataset=True, absent_files=missing_files)
    elif annotations:
        raise DatasetError("--annotations needs --dataset NAME; `vidray datasets` lists the names.")
    else:
        ignored_counts: Counter[str] = Counter()
        split_name = split or stored_split
        split_option = SplitOption(split_name, is_stored=not split) if split_name else None
        reader = partial(_read_entries, location, ignored_counts, split_option)
        source_name = locations.strip_connection_options(location)
        opened_source = Source(source_name, reader, ignored_files=ignored_counts)
    if next(opened_source.read_entries(), None) is None:
        raise DatasetError(
            f"Found no videos, images or rows in {annotations or location}. "
            "Name a directory of videos, or a manifest with at least one row."
        )
    return opened_source


def _read_entries(
    location: str, ignored_counts: Counter[str], split_option: SplitOption | None
) -> Iterator[Entry]:
    """Run the reader for `location`, and fail at the end if `--split` applied to no entry."""
    base_name, entries = get_base_name(location), None
    if is_directory(location):
        entries = read_directory(location, ignored_counts, split_option)
    elif base_name.lower().endswith(SHARD_SUFFIXES):
        directory = locations.join_location(location, "..")
        entries = read_shard(location, base_name, find_split_directory(directory), split_option)
    elif get_table_format(location) in TABLE_SUFFIXES:
        entries = read_manifest(location, split_option)
    elif get_suffix(base_name) not in MEDIA_SUFFIXES:
        raise DatasetError(
            f"Unknown source type: {location}. Name a directory, a video, a .tar shard, or a "
            "manifest saved as .csv, .tsv, .jsonl or .parquet."
        )
    has_samples = False
    for entry in entries or [Entry(base_name, location)]:
        has_samples = has_samples or entry.kind is not None
        yield entry
    if split_option and not split_option.is_stored and not has_samples:
        raise DatasetError(
            f"--split {split_option.name} applies to captions and questions, but {location} has "
            "none. Omit --split, or name a manifest with labels as the source."
        )
