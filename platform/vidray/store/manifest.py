"""`store.json`, the only mutable file of a store. Replacing it commits a change."""

import json
import posixpath
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from vidray.errors import StoreError
from vidray.runtime.terminal import escape_control_characters
from vidray.schema import FrameSettings
from vidray.storage.checksums import compute_json_checksum
from vidray.storage.json_parsing import parse_json, validate_format_version
from vidray.storage.locations import resolve_location, strip_connection_options
from vidray.store.files import StoreFiles

FORMAT_VERSION = 2
MANIFEST_FILE = "store.json"
CATALOG_DIRECTORY = "catalog"
BACKUP_SUFFIX = ".backup"
"""The suffix of the second copy of a catalog table, from which a corrupt table is restored."""
MANIFEST_BACKUP_FILE = f"{CATALOG_DIRECTORY}/{MANIFEST_FILE}{BACKUP_SUFFIX}"
SUPPORTED_FEATURES: frozenset[str] = frozenset()
"""The extensions of format 2 that this version can write. See `Manifest.writer_features`."""


class NewerFormatError(StoreError):
    """The store requires a later version of vidray."""


@dataclass(frozen=True)
class SourceEntry:
    """One ingested directory, manifest or benchmark."""

    name: str
    location: str
    members_file: str
    samples_file: str
    samples_digest: str
    id_prefix: str
    """The prefix of the source's sample ids, set if they collide with those of another source."""
    options: dict[str, str] = field(default_factory=dict)
    """The keyword arguments of `open_source` used to read the source, without credentials."""
    replaces: list[str] = field(default_factory=list)
    """The names of the sources that this source has replaced."""


@dataclass(frozen=True)
class Manifest:
    """The content of `store.json`. The field names are its keys."""

    settings: FrameSettings
    fingerprint: str = ""
    clips_file: str = ""
    sources: list[SourceEntry] = field(default_factory=list)
    spent_journal: str = ""
    """The directory of the journal that the latest commit consumed. It must not be replayed."""
    retired: dict[str, float] = field(default_factory=dict)
    """The Unix time at which each file became unreferenced. It is kept until compaction."""
    checksums: dict[str, str] = field(default_factory=dict)
    """The XXH3 hash of each catalog table. Empty in format 1."""
    corrupt_clips: list[str] = field(default_factory=list)
    """The ids of clips that failed verification and could not be decoded again."""
    compaction_count: int = 0
    """The number of compactions, so a reader can detect that compaction deleted a file."""
    writer_features: list[str] = field(default_factory=list)
    """The format extensions in use. Readers may ignore them; writers must support all of them."""

    def list_catalog_files(self) -> set[str]:
        source_files = ((source.members_file, source.samples_file) for source in self.sources)
        return {self.clips_file}.union(*source_files) - {""}

    def find_source(self, source_name: str) -> SourceEntry | None:
        return next((source for source in self.sources if source.name == source_name), None)


def match_source_names(source_names: list[str], query: str) -> list[str]:
    """Return the `source_names` that match `query` as a name, a path or a file name."""
    for candidate_name in (
        query,
        strip_connection_options(resolve_location(query)),
        query.lower(),
    ):
        if candidate_name in source_names:
            return [candidate_name]
    return [
        source_name
        for source_name in source_names
        for escaped_name in [escape_control_characters(source_name)]
        if query
        in (posixpath.basename(source_name), escaped_name, posixpath.basename(escaped_name))
    ]


def resolve_source_name(manifest: Manifest, query: str) -> str:
    """Return the only source name that matches `query`, or raise `StoreError`."""
    source_names = [source.name for source in manifest.sources]
    matching_names = match_source_names(source_names, query)
    if len(matching_names) != 1:
        raise StoreError(
            f"{query!r} matches {len(matching_names)} of the store's sources. "
            f"Name one of: {', '.join(matching_names or source_names) or 'none'}."
        )
    return matching_names[0]


def read_store_manifest(files: StoreFiles, file_name: str = MANIFEST_FILE) -> Manifest | None:
    """Parse and verify the manifest `file_name`. Return None if it does not exist."""
    if not files.has_file(file_name):
        return None
    manifest_json = files.read_mutable_file(file_name)
    try:
        manifest_values = parse_json(manifest_json)
        format_version = manifest_values["format_version"]
        validate_format_version(
            format_version, FORMAT_VERSION, f"The store {files}", NewerFormatError
        )
        has_checksum = format_version > 1 or "checksum" in manifest_values
        if has_checksum and manifest_values.pop("checksum") != compute_json_checksum(
            manifest_values
        ):
            raise ValueError("checksum mismatch")
        manifest_values["settings"] = FrameSettings(
            **_select_fields(FrameSettings, manifest_values["settings"])
        )
        manifest_values["sources"] = [
            SourceEntry(**_select_fields(SourceEntry, source))
            for source in manifest_values["sources"]
        ]
        # Without a checksum, an unknown key is the only indication of a corrupted key.
        del manifest_values["format_version"]
        return Manifest(
            **(_select_fields(Manifest, manifest_values) if has_checksum else manifest_values)
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StoreError(
            f"{file_name} in {files} is corrupt or is not a vidray manifest ({error!r}). "
            f"Restore it or {files.error_hint}."
        ) from error


def validate_writer_features(files: StoreFiles, manifest: Manifest) -> None:
    """Raise `NewerFormatError` if `manifest` lists a feature outside `SUPPORTED_FEATURES`."""
    if unsupported_features := sorted(set(manifest.writer_features) - SUPPORTED_FEATURES):
        raise NewerFormatError(
            f"The store {files} uses the writer_features {', '.join(unsupported_features)}, so "
            "this vidray can read it but not change it. Upgrade vidray."
        )


def write_store_manifest(files: StoreFiles, manifest: Manifest) -> None:
    """Write `manifest` to `MANIFEST_FILE`, and to `MANIFEST_BACKUP_FILE` if it has `clips_file`."""
    manifest_values = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    manifest_json = json.dumps(
        manifest_values | {"checksum": compute_json_checksum(manifest_values)}, indent=2
    )
    # Write `MANIFEST_BACKUP_FILE` first: restoring an older manifest would orphan committed shards.
    if manifest.clips_file:
        files.write_buffer(MANIFEST_BACKUP_FILE, manifest_json.encode())
    files.write_buffer(MANIFEST_FILE, manifest_json.encode())


def _select_fields(record_type: type, field_values: dict[str, Any]) -> dict[str, Any]:
    """Return the `field_values` that `record_type` declares, omitting format extension keys."""
    field_names = {record_field.name for record_field in fields(record_type)}
    return {
        field_name: value for field_name, value in field_values.items() if field_name in field_names
    }
