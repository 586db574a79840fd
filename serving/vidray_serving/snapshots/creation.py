"""Taking a snapshot of a model directory, only when no copy into it is in progress."""

import time
from dataclasses import replace
from pathlib import Path

from vidray.errors import ModelError
from vidray.models.export_checksums import (
    DESCRIPTION_FILE,
    is_export,
    read_description,
    verify_if_exported,
)
from vidray.storage.checksums import call_memoized_by_file_state, compute_file_checksum
from vidray_serving.snapshots.snapshot import FileState, ModelSnapshot, get_snapshot_root

MIN_UNCHANGED_SECONDS = 10
"""The minimum time since the last write before a directory without checksums is served."""
FORMAT_1_PATTERNS = (DESCRIPTION_FILE, "*.safetensors", "generator/**/*", "retriever/*", "text/*")
PRETRAINED_PATTERNS = ("*", "additional_chat_templates/*")
IGNORED_PATTERNS = (".*", "*.md", "*.log", "*.out", "LICENSE*")


def create_snapshot(source_path: Path, previous_snapshot: ModelSnapshot | None) -> ModelSnapshot:
    """Snapshot the directory `source_path`, or raise `ModelError` if it may be partly copied.

    `previous_snapshot` is the served snapshot of the same directory, if there is one.
    """
    try:
        snapshot = _describe_model_directory(source_path, previous_snapshot)
    except OSError as error:
        raise ModelError(f"Cannot read the model in {source_path}: {error}") from error
    snapshot.fetch_files()
    return snapshot


def _describe_model_directory(
    source_path: Path, previous_snapshot: ModelSnapshot | None
) -> ModelSnapshot:
    file_states = _read_file_states(source_path)
    if previous_snapshot and previous_snapshot.source_file_states == file_states:
        return previous_snapshot
    if has_checksums := (_read_listed_files(source_path) or _is_listed_by_parent(source_path)):
        verify_if_exported(str(source_path))
    checksums = {
        file_name: call_memoized_by_file_state(compute_file_checksum, source_path / file_name)
        for file_name in file_states
    }
    if _read_file_states(source_path) != file_states:
        raise ModelError(f"{source_path} is being written. It is served once it is complete.")
    snapshot = ModelSnapshot(source_path, get_snapshot_root(), checksums, file_states)
    if has_checksums or not previous_snapshot:
        return snapshot
    previous_states = previous_snapshot.source_file_states
    stale_names = [
        file_name
        for file_name in file_states
        if previous_states.get(file_name) == file_states[file_name]
    ]
    if checksums == previous_snapshot.checksums:
        # Keep `previous_states` during a partial copy, whose first files may be unchanged.
        source_states = previous_states if stale_names else file_states
        return replace(previous_snapshot, source_file_states=source_states)
    _validate_replacement(snapshot, stale_names)
    return snapshot


def _validate_replacement(snapshot: ModelSnapshot, stale_names: list[str]) -> None:
    """Raise `ModelError` if there are `stale_names`, or if a file of `snapshot.source` changed
    within `MIN_UNCHANGED_SECONDS`.

    Without recorded checksums, only file timestamps show that a copy has finished.
    """
    source, file_states = snapshot.source, snapshot.source_file_states
    if stale_names:
        raise ModelError(
            f"{source} is partly replaced: {len(stale_names)} of its {len(file_states)} files, "
            f"such as {stale_names[0]}, belong to the version that is served. Finish the copy and "
            "delete leftover files or, if they are meant to stay, `touch` them."
        )
    change_time_ns = max(ctime_ns for _, _, ctime_ns in file_states.values())
    if abs(time.time_ns() - change_time_ns) < MIN_UNCHANGED_SECONDS * 10**9:
        raise ModelError(
            f"{source} may still be being written. It is served once it has not changed for "
            f"{MIN_UNCHANGED_SECONDS} s."
        )


def _read_file_states(source_path: Path) -> dict[str, FileState]:
    stat_results = {
        file_name: (source_path / file_name).stat() for file_name in _list_model_files(source_path)
    }
    return {
        file_name: (stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns)
        for file_name, stat_result in stat_results.items()
    }


def _list_model_files(source_path: Path) -> list[str]:
    """Return the relative paths of the files in `source_path` that loading the model may read."""
    if listed_names := _read_listed_files(source_path):
        return [
            file_name
            for file_name in (DESCRIPTION_FILE, *listed_names)
            if (source_path / file_name).is_file()
        ]
    if is_export(source_path):
        patterns: tuple[str, ...] = FORMAT_1_PATTERNS
    elif any(source_path.glob("*config.json")):
        patterns = PRETRAINED_PATTERNS
    else:
        raise ModelError(
            f"The model directory {source_path} has no {DESCRIPTION_FILE} (of an export), no "
            "config.json (of a pretrained generator) and no open_clip_config.json (of a CLIP)."
        )
    return sorted(
        path.relative_to(source_path).as_posix()
        for pattern in patterns
        for path in source_path.glob(pattern)
        if path.is_file() and not any(map(path.match, IGNORED_PATTERNS))
    )


def _read_listed_files(directory: Path) -> list[str]:
    """Return the files with checksums in the export at `directory`; [] if it is not an export."""
    file_checksums = read_description(directory).get("files") if is_export(directory) else None
    return list(file_checksums) if isinstance(file_checksums, dict) else []


def _is_listed_by_parent(directory: Path) -> bool:
    """Return whether `directory` is a part of an export, such as `EXPORT/generator`."""
    return any(
        Path(file_name).parent.name == directory.name
        for file_name in _read_listed_files(directory.parent)
    )
