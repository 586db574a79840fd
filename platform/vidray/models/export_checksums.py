"""An export's `vidray.json`, which records its settings and its files' sizes and checksums."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from vidray.errors import ModelError
from vidray.runtime.settings import Settings
from vidray.schema import FrameSettings
from vidray.storage.checksums import (
    call_memoized_by_file_state,
    compute_file_checksum,
    compute_json_checksum,
)
from vidray.storage.json_parsing import parse_json, validate_format_version

FORMAT_VERSION = 2
DESCRIPTION_FILE = "vidray.json"
RESTORE_HINT = "Copy or download the export again."


def is_export(directory: Path) -> bool:
    """Return whether `directory` contains `vidray.json`."""
    return (directory / DESCRIPTION_FILE).is_file()


def write_description(config: Settings, frame_settings: FrameSettings, directory: Path) -> None:
    """Write `vidray.json` to `directory`. Call this last: the file marks a complete export."""
    description = {
        "format": FORMAT_VERSION,
        "model": config.model_dump(mode="json"),
        "frames": asdict(frame_settings),
        "files": {
            path.relative_to(directory).as_posix(): {
                "size": path.stat().st_size,
                "xxh3": compute_file_checksum(path),
            }
            for path in _list_visible_files(directory)
            if path != directory / DESCRIPTION_FILE
        },
    }
    description["settings_checksum"] = _compute_settings_checksum(description)
    (directory / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2))


@contextmanager
def translate_description_errors(export_directory: Path) -> Iterator[None]:
    """Convert errors in reading or interpreting `export_directory/vidray.json` to `ModelError`."""
    path = export_directory / DESCRIPTION_FILE
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. {RESTORE_HINT}") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(f"{path} is corrupt: {error!r}. {RESTORE_HINT}") from error


def read_description(directory: Path) -> dict[str, Any]:
    """Parse `directory/vidray.json`.

    Raise `ModelError` if `settings_checksum` mismatches or `format` exceeds `FORMAT_VERSION`.
    """
    path = directory / DESCRIPTION_FILE
    with translate_description_errors(directory):
        description = parse_json(path.read_bytes())
        validate_format_version(description["format"], FORMAT_VERSION, str(directory), ModelError)
        checksum = description["settings_checksum"] if "files" in description else None
        if checksum is not None and checksum != _compute_settings_checksum(description):
            raise ModelError(
                f"{path} is corrupt: its settings do not match `settings_checksum`. {RESTORE_HINT} "
                "If you edited them on purpose, set `settings_checksum` to null."
            )
    return description


def verify_export(export_directory: Path, subdirectory: str = "") -> dict[str, Any]:
    """Raise a `ModelError` that names the first missing, truncated, corrupt or unlisted file.

    Only files in `subdirectory` are checked. Unlisted files are accepted at the top level, where
    MLflow adds its own. A process hashes a file again only if its inode, size or timestamps change.

    Return the parsed `vidray.json`. Format 1 has no checksums, so its JSON files and safetensors
    headers are parsed instead.
    """
    description = read_description(export_directory)
    try:
        if "files" not in description and description["format"] == 1:
            for path in _list_visible_files(export_directory / subdirectory):
                call_memoized_by_file_state(_verify_file_syntax, path)
            return description
        with translate_description_errors(export_directory):
            file_records = _parse_file_records(description["files"], subdirectory)
        for relative_path, file_record in file_records.items():
            if file_record:
                _verify_file(export_directory / relative_path, *file_record)
        _reject_unlisted_files(export_directory, file_records.keys())
    except OSError as error:
        raise ModelError(f"Cannot read {export_directory}: {error}. {RESTORE_HINT}") from error
    return description


def verify_if_exported(model: str) -> None:
    """Verify `model` if it is an export's directory, or a component such as `EXPORT/generator`."""
    directory = Path(model).expanduser().resolve()
    if is_export(directory):
        verify_export(directory)
    elif _is_export_component(directory):
        verify_export(directory.parent, directory.name)


def is_format_1_component(directory: Path) -> bool:
    """Return whether `directory` is a component, such as `generator`, of an export in format 1."""
    return _is_export_component(directory) and read_description(directory.parent)["format"] == 1


def _is_export_component(directory: Path) -> bool:
    return directory.is_dir() and is_export(directory.parent)


def _compute_settings_checksum(description: dict[str, Any]) -> str:
    return compute_json_checksum([description["model"], description["frames"]])


def _parse_file_records(
    files: dict[str, Any], subdirectory: str
) -> dict[Path, tuple[int, str] | None]:
    """Return the size and checksum of the `files` in `subdirectory`, or None for a null entry."""
    file_records = {}
    for path_text, record in files.items():
        relative_path = Path(path_text)
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise ValueError(f"the path {path_text!r} is outside the export")
        file_records[relative_path] = (
            None if record is None else (int(record["size"]), str(record["xxh3"]))
        )
    return {
        relative_path: record
        for relative_path, record in file_records.items()
        if relative_path.is_relative_to(subdirectory)
    }


def _reject_unlisted_files(export_directory: Path, listed_paths: Collection[Path]) -> None:
    """Reject files not in `listed_paths`, which transformers could load instead of listed ones."""
    for subdirectory in sorted(
        {listed_path.parts[0] for listed_path in listed_paths if len(listed_path.parts) > 1}
    ):
        for path in _list_visible_files(export_directory / subdirectory):
            if path.relative_to(export_directory) not in listed_paths:
                raise ModelError(
                    f"{path} is not listed in the export's {DESCRIPTION_FILE}. Remove it."
                )


def _list_visible_files(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.rglob("[!.]*")) if path.is_file()]


def _verify_file(path: Path, expected_size: int, expected_checksum: str) -> None:
    if not path.is_file():
        raise ModelError(f"{path} is missing. {RESTORE_HINT}")
    if (size_bytes := path.stat().st_size) != expected_size:
        corruption_kind = "truncated" if size_bytes < expected_size else "corrupt"
        reason, expected_value = f"{corruption_kind}: it has {size_bytes} bytes", str(expected_size)
    else:
        checksum = call_memoized_by_file_state(compute_file_checksum, path)
        if checksum == expected_checksum:
            return
        reason, expected_value = f"corrupt: its checksum is {checksum}", expected_checksum
    raise ModelError(
        f"{path} is {reason}, and {DESCRIPTION_FILE} records {expected_value}. {RESTORE_HINT} If "
        f"you edited the file on purpose, set its entry under `files` in {DESCRIPTION_FILE} to "
        "null."
    )


def _verify_file_syntax(path: Path) -> None:
    try:
        if path.suffix == ".json":
            parse_json(path.read_bytes())
        elif path.suffix == ".safetensors":
            # Opening compares the tensor offsets in the header with the file's size.
            safe_open(path, "numpy")
    except (ValueError, SafetensorError) as error:
        raise ModelError(f"{path} is truncated or corrupt: {error}. {RESTORE_HINT}") from error
