"""Lists and opens the files of a source on any file system."""

import io
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from vidray.errors import DatasetError
from vidray.storage import locations

_VIDEO_SUFFIX_LIST = """.3g2 .3gp .asf .avi .divx .dv .f4v .flv .gif .h264 .h265 .hevc .ivf
.m1v .m2t .m2ts .m2v .m4v .mjpeg .mjpg .mkv .mod .mov .mp4 .mpe .mpeg .mpg .mts .mxf .nut .ogg .ogm
.ogv .qt .rm .rmvb .tod .ts .vob .webm .wmv .y4m"""
_IMAGE_SUFFIX_LIST = ".apng .avif .bmp .heic .heif .jfif .jpeg .jpg .png .tif .tiff .webp"
VIDEO_SUFFIXES = frozenset(_VIDEO_SUFFIX_LIST.split())
MEDIA_SUFFIXES = VIDEO_SUFFIXES | frozenset(_IMAGE_SUFFIX_LIST.split())


class FileNameEncodingError(DatasetError):
    """A file name is not UTF-8. Such a file can never be opened, so no store contains its clip."""


def get_suffix(name: str) -> str:
    """Return the last suffix of `name` in lower case, including its dot."""
    return posixpath.splitext(name)[1].lower()


def get_base_name(location: str) -> str:
    """Return the last component of `location`, percent-decoded if `location` is a URI."""
    if locations.get_scheme(location):
        return posixpath.basename(unquote(urlsplit(location).path))
    return Path(location).name


def is_directory(location: str) -> bool:
    """Return whether `location` is a directory. Raise `DatasetError` if it does not exist."""
    with _access_location(location) as (filesystem, path):
        file_type = filesystem.get_file_info(path).type
    if file_type == fs.FileType.NotFound:
        raise DatasetError(f"{location} does not exist. Check the path.")
    return file_type == fs.FileType.Directory


def list_files(directory: str, *, is_recursive: bool = True) -> list[str]:
    """Return the sorted relative paths of the files in `directory`, excluding hidden files."""
    with _access_location(directory) as (filesystem, root):
        if locations.get_scheme(directory):
            file_infos = filesystem.get_file_info(fs.FileSelector(root, recursive=is_recursive))
            file_names = [posixpath.relpath(info.path, root) for info in file_infos if info.is_file]
        else:
            file_names = list(_walk_directory(Path(root), is_recursive))
    return sorted(name for name in file_names if "/." not in f"/{name}")


def _walk_directory(directory: Path, is_recursive: bool, *ancestor_paths: Path) -> Iterator[str]:
    # Arrow's listing omits broken symlinks, and fails on symlink loops and non-UTF-8 names.
    if (real_path := directory.resolve()) in ancestor_paths:
        return
    with os.scandir(directory) as children:
        for child in children:
            if not child.is_dir():
                yield child.name
            elif is_recursive and not child.name.startswith(".") and child.name != "lost+found":
                nested_names = _walk_directory(Path(child.path), True, *ancestor_paths, real_path)
                yield from (f"{child.name}/{name}" for name in nested_names)


@contextmanager
def open_binary(location: str) -> Iterator[pa.NativeFile]:
    """Open `location` for random access, raising `DatasetError` for read errors."""
    with _access_location(location) as (filesystem, path), filesystem.open_input_file(path) as file:
        yield file


@contextmanager
def open_text(location: str) -> Iterator[TextIO]:
    """Open `location` as UTF-8 with universal newlines, decompressing .gz, .bz2 and .zst."""
    with (
        _access_location(location) as (filesystem, path),
        filesystem.open_input_stream(path, buffer_size=1 << 20) as stream,
    ):
        yield io.TextIOWrapper(stream, encoding="utf-8-sig")


@contextmanager
def _access_location(location: str) -> Iterator[tuple[fs.FileSystem, str]]:
    """Yield the file system and path of `location`, and convert read errors to `DatasetError`."""
    filesystem, path = locations.resolve_filesystem(location)
    try:
        yield filesystem, path
    except (OSError, pa.ArrowException) as error:
        raise DatasetError(f"Cannot read {location}: {error}") from error
    except UnicodeEncodeError as error:
        message = f"Cannot read {location!a}: its name is not UTF-8. Rename it."
        raise FileNameEncodingError(message) from error
    except UnicodeDecodeError as error:
        excerpt = error.object[max(error.start - 20, 0) : error.end + 20]
        raise DatasetError(
            f"{location} is not UTF-8 text (near {excerpt!r}). "
            "Save it as UTF-8; in a spreadsheet, choose 'CSV UTF-8'."
        ) from error
