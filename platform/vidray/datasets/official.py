"""Finds a dataset's official annotation files, runs their readers and locates the videos."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module

from vidray.datasets import tables
from vidray.datasets.catalog import Benchmark, expand_file_pattern, get_benchmarks
from vidray.datasets.entries import Entry, normalize_split
from vidray.datasets.files import (
    MEDIA_SUFFIXES,
    VIDEO_SUFFIXES,
    get_base_name,
    get_suffix,
    is_directory,
    list_files,
)
from vidray.datasets.manifest import get_url_error
from vidray.errors import DatasetError
from vidray.storage import locations

logger = logging.getLogger(__name__)

_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(train(ing)?|val(id|idate|idation)?|dev|test(ing)?|publictect)(?![a-z])"
)


@dataclass(frozen=True)
class AnnotationFile:
    """An official file of a benchmark: the argument of its reader function."""

    benchmark: Benchmark
    directory: str
    name: str
    sibling_names: Mapping[str, str]  # The file names in `directory`, keyed by lower-case name.
    is_for_scoring: bool = False  # If set, files that contain no answers are optional.

    @cached_property
    def location(self) -> str:
        """The file's path or URI."""
        return locations.join_location(self.directory, self.name)

    @cached_property
    def split(self) -> str:
        """The split that `name` denotes, or an empty string if it denotes none."""
        return _infer_split(self.name, self.benchmark)

    def get_sibling(self, name: str) -> "AnnotationFile":
        """Return the required file `name` in `directory`, or raise `DatasetError`."""
        if name.lower() not in self.sibling_names:
            raise DatasetError(
                f"{self.benchmark.name} needs {name} in {self.directory} to read {self.name}. "
                f"Add it, or remove {self.name} to omit those samples."
            )
        return replace(self, name=self.sibling_names[name.lower()])

    def read_rows(self, required_columns: Collection[str] = ()) -> Iterator[tables.Row]:
        """Yield the rows at `location`. A CSV or TSV header must have all `required_columns`."""
        return tables.read_rows(self.location, required_columns)

    def read_lines(self, columns: Sequence[str], separator: str | None) -> Iterator[tables.Row]:
        """Yield the headerless file's rows of `columns`. A `separator` of None is whitespace."""
        return tables.read_headerless_rows(self.location, columns, separator)

    def read_entries(self) -> Iterator[Entry]:
        """Run `benchmark.reader`, and set `benchmark.name` as each sample's tag and id prefix."""
        module_name, function_name = self.benchmark.reader.split(".")
        reader = getattr(import_module(f"vidray.datasets.benchmarks.{module_name}"), function_name)
        tag = self.benchmark.name
        for entry in reader(self):
            yield (entry._replace(id=f"{tag}:{entry.id}", benchmark=tag) if entry.kind else entry)


def _infer_split(file_name: str, benchmark: Benchmark) -> str:
    """Return the split that `file_name` contains, or else its alternative in `benchmark.files`."""
    if match := _SPLIT_PATTERN.search(file_name.lower()):
        return normalize_split(match[1].replace("publictect", "test"))
    expansions = (expand_file_pattern(pattern.lower()) for pattern in benchmark.files)
    return next(filter(None, (choices.get(file_name.lower()) for choices in expansions)), "")


def find_annotations(
    dataset: str, location: str, *, is_for_scoring: bool = False
) -> list[AnnotationFile]:
    """Return the annotation files of `dataset` at `location`, a directory or a single file."""
    benchmarks = get_benchmarks(dataset)
    directory = location if is_directory(location) else locations.join_location(location, "..")
    file_names = {name.lower(): name for name in list_files(directory, is_recursive=False)}
    candidate_names = file_names if directory == location else {get_base_name(location).lower()}
    files: list[AnnotationFile] = []
    for benchmark in benchmarks:
        seen_splits: set[str] = set()
        for pattern in benchmark.files:
            matching_files = [
                AnnotationFile(benchmark, directory, file_names[name], file_names, is_for_scoring)
                for name in expand_file_pattern(pattern.lower())
                if name in candidate_names
            ]
            # A file with all splits (an empty `split`) would duplicate the per-split files.
            skipped_splits = seen_splits and seen_splits | {""}
            files += [file for file in matching_files if file.split not in skipped_splits]
            seen_splits |= {file.split for file in matching_files}
    if not files:
        raise DatasetError(
            f"{location} has none of the annotation files of {dataset}. "
            "Set --annotations to a directory that contains some of these:",
            *(f"  {benchmark.name}: {', '.join(benchmark.files)}" for benchmark in benchmarks),
        )
    logger.info("Annotation files of %s: %s", dataset, ", ".join(file.name for file in files))
    return files


def list_missing_files(dataset: str, files: list[AnnotationFile]) -> list[str]:
    """Return the preferred file name of each benchmark split that `files` do not cover."""
    missing_names = []
    for benchmark in get_benchmarks(dataset):
        # A file with an empty `split` contains all splits.
        splits = {file.split for file in files if file.benchmark == benchmark}
        for name in (name for pattern in benchmark.files for name in expand_file_pattern(pattern)):
            split = _infer_split(name, benchmark)
            if not splits or (split and splits.isdisjoint([split, ""])):
                missing_names.append(name)
                splits.add(split)
    return missing_names


def create_dataset_reader(
    dataset: str, video_directory: str, files: list[AnnotationFile]
) -> Callable[[], Iterator[Entry]]:
    """Validate the first entry of each of `files`, and return a function that reads them all."""
    for file in files:
        if next(file.read_entries(), None) is None:
            raise DatasetError(f"{file.location} has no samples. Download it again, or remove it.")
    benchmark = get_benchmarks(dataset)[0]
    paths_by_stem = _index_videos(video_directory, benchmark.is_images)

    def locate_video(entry: Entry) -> Entry:
        paths = paths_by_stem.get(entry.clip, [])
        if len(paths) == 1:
            return entry._replace(uri=locations.join_location(video_directory, paths[0]))
        if paths:
            reject_reason = f"several files could be this video: {', '.join(paths)}; keep one"
        elif entry.uri:
            url_error = get_url_error(entry.uri)
            return entry._replace(problem=url_error) if url_error else entry
        else:
            name_pattern = benchmark.videos or "by its id"
            reject_reason = f"the video is missing: expected a file named {name_pattern}"
        expected_uri = locations.join_location(video_directory, entry.clip)
        return entry._replace(uri=expected_uri, problem=reject_reason)

    return lambda: (locate_video(entry) for file in files for entry in file.read_entries())


def _index_videos(directory: str, has_images: bool) -> dict[str, list[str]]:
    """Group the paths in `directory` by stem, as dataset copies vary in layout and format."""
    suffixes = {*(MEDIA_SUFFIXES if has_images else VIDEO_SUFFIXES), "."}
    paths_by_stem = defaultdict(list)
    for path in list_files(directory) if is_directory(directory) else []:
        # Ids may contain dots, and converted videos often have two suffixes (`a.avi.mp4`).
        stem = posixpath.basename(path)
        while get_suffix(stem) in suffixes:
            stem = posixpath.splitext(stem)[0]
        paths_by_stem[stem].append(path)
    return paths_by_stem
