"""Reads a directory of videos, images and WebDataset shards."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vidray.datasets import files
from vidray.datasets.entries import Entry
from vidray.datasets.splits import SplitOption, find_split_directory
from vidray.datasets.webdataset import SHARD_SUFFIXES, read_shard
from vidray.errors import DatasetError
from vidray.storage import locations

# Files with `_SIDECAR_SUFFIXES` are never opened: there may be one per video, or many in a store.
_SIDECAR_SUFFIXES = (".arrow", ".csv", ".json", ".npy", ".parquet", ".srt", ".txt", ".vtt", ".xml")
# Files with `_AUXILIARY_SUFFIXES` have a video signature, but contain audio or a camera's
# low-resolution preview.
_AUXILIARY_SUFFIXES = (".m4a", ".mka", ".weba", ".lrf", ".lrv")
_VIDEO_SIGNATURES = re.compile(rb"....ftyp|RIFF....AVI |\x1aE\xdf\xa3|FLV\x01", re.DOTALL)


def read_directory(
    directory: str, ignored_counts: Counter[str], split_option: SplitOption | None = None
) -> Iterator[Entry]:
    """Yield the entries below `directory`, and count other files by suffix in `ignored_counts`."""
    ignored_counts.clear()
    for file_name in files.list_files(directory):
        location = locations.join_location(directory, file_name)
        suffix = files.get_suffix(file_name)
        if (clip_id := os.fsencode(file_name).decode(errors="backslashreplace")) != file_name:
            # Arrow strings must be UTF-8, and a URI can percent-encode arbitrary bytes.
            location = Path(location).as_uri()
        if file_name.lower().endswith(SHARD_SUFFIXES):
            yield from read_shard(location, clip_id, find_split_directory(directory), split_option)
        elif suffix in files.MEDIA_SUFFIXES or _is_possible_media_file(location, suffix):
            yield Entry(clip_id, location)
        else:
            ignored_counts[files.get_suffix(clip_id)] += 1


def _is_possible_media_file(location: str, suffix: str) -> bool:
    """Return whether `location`, whose `suffix` is unknown or empty, may contain a video."""
    if suffix in _SIDECAR_SUFFIXES or suffix in _AUXILIARY_SUFFIXES:
        return False
    if not locations.get_scheme(location) and not Path(location).is_file():
        return False
    try:
        with files.open_binary(location) as file:
            header = file.read(1024)
    except files.FileNameEncodingError:
        return not suffix
    except DatasetError:
        # The file may be a stored clip, which ingest would remove if the file were ignored.
        return True
    return bool(_VIDEO_SIGNATURES.match(header)) if suffix else b"\0" in header
