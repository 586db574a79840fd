"""Reads WebDataset tar shards. Members are not extracted: a clip is a byte range of its shard."""

import io
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from vidray.datasets.entries import Entry
from vidray.datasets.files import MEDIA_SUFFIXES, FileNameEncodingError, get_suffix, open_binary
from vidray.datasets.splits import SplitOption, SplitResolver
from vidray.datasets.tables import Row
from vidray.errors import DatasetError
from vidray.storage.json_parsing import parse_json

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")


@dataclass
class _Record:
    """The tar members that share a key. A member's key is its name up to the first dot."""

    media_members: list[tarfile.TarInfo] = field(default_factory=list)
    labels_by_suffix: dict[str, bytes] = field(default_factory=dict)
    label_names: list[str] = field(default_factory=list)

    def is_ambiguous(self, key: str) -> bool:
        """Return whether a label of `key` might not apply to all of `media_members`."""
        member_names = [*self.label_names, *(member.name for member in self.media_members)]
        if len(set(map(get_suffix, member_names))) < len(member_names):
            return bool(self.labels_by_suffix)
        stems = [posixpath.splitext(name)[0] for name in member_names]
        has_shared_labels = set(stems[: len(self.label_names)]) <= {key} or len(set(stems)) == 1
        return len(self.media_members) > 1 and not has_shared_labels


def read_shard(
    location: str, name: str, root_name: str, split_option: SplitOption | None = None
) -> Iterator[Entry]:
    """Yield the entries of the shard `name`, a path relative to the directory `root_name`.

    A corrupt shard yields the clips before the corruption, and one rejected entry. An I/O error
    is raised instead, because a rejected entry would remove the shard's clips from the store.
    """
    *directory_names, file_name = name.split("/")
    split_resolver = SplitResolver(file_name, [root_name, *directory_names], split_option)
    records: dict[str, _Record] = defaultdict(_Record)
    reject_reason = None
    try:
        with open_binary(location) as file:
            # Without buffering, each tar header would cost one object storage request.
            _collect_records(io.BufferedReader(file, 1 << 18), file.size(), records)
    except FileNameEncodingError as error:
        reject_reason = f"cannot read file: {error}"
    except tarfile.TarError as error:
        reject_reason = f"the shard is corrupt or cut short: {error}; download it again"
        if get_suffix(name) != ".tar":
            reject_reason = "a compressed shard is not seekable; decompress it to .tar with gunzip"
    if any(record.media_members for record in records.values()):
        for key, record in records.items():
            yield from _create_entries(location, name, key, record, split_resolver)
    elif records:
        # An archive without media yields one rejected entry instead of one per key.
        reject_reason = reject_reason or "the archive holds no videos or images"
    if reject_reason:
        yield Entry(name, location, reject_reason)


def _collect_records(file: BinaryIO, file_size: int, records: dict[str, _Record]) -> None:
    with tarfile.open(fileobj=file, mode="r:", errors="backslashreplace") as shard:
        for member in shard:
            member.name = posixpath.normpath(member.name)
            directory, file_name = posixpath.split(member.name)
            if member.isdir() or file_name.startswith("."):
                continue
            if member.offset_data + member.size > file_size:
                raise tarfile.ReadError(f"it ends inside {member.name}")
            record = records[posixpath.join(directory, file_name.partition(".")[0])]
            if (suffix := get_suffix(file_name)) in MEDIA_SUFFIXES:
                record.media_members.append(member)
            elif suffix in (".txt", ".json"):
                file.seek(member.offset_data)
                record.labels_by_suffix[suffix] = file.read(member.size)
                record.label_names.append(member.name)
        # `tarfile` treats a missing or corrupt header as the end of the archive.
        file.seek(min(shard.offset, file_size))
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"there is no header at byte {shard.offset}")


def _create_entries(
    location: str, shard_name: str, key: str, record: _Record, resolver: SplitResolver
) -> Iterator[Entry]:
    label_error = None
    try:
        captions, split = _parse_labels(shard_name, record)
    except (ValueError, DatasetError) as error:
        captions, split, label_error = [], "", f"its .txt or .json member is unreadable: {error}"
    if record.is_ambiguous(key):
        captions = []
        label_error = (
            f"several members share the key {key!r}, their name up to its first dot, so their "
            "labels are ambiguous; rename them with no dot before the suffix"
        )
    if not record.media_members:
        yield Entry(f"{shard_name}/{key}", location, "the shard has no video or image for this key")
    elif captions:
        split = resolver.resolve_split(split, f"{location}, member {key}")
    for member in record.media_members:
        link_error = None if member.isreg() else "it is a link; write the shard with `tar -h`"
        clip_id, reject_reason = f"{shard_name}/{member.name}", label_error or link_error
        entry = Entry(clip_id, location, reject_reason, offset=member.offset_data, size=member.size)
        yield from [
            entry.to_sample(f"{clip_id}:{caption_number}", "caption", split, caption)
            for caption_number, caption in enumerate(captions, 1)
        ] or [entry]


def _parse_labels(shard_name: str, record: _Record) -> tuple[list[str], str]:
    metadata = parse_json(record.labels_by_suffix.get(".json", b"{}"))
    row = Row(shard_name, 1, metadata if isinstance(metadata, dict) else {})
    if caption := record.labels_by_suffix.get(".txt", b"").decode("utf-8-sig").strip():
        row.cells = {**row.cells, "caption": caption}
    return row.get_texts("caption"), row.get_text("split")
