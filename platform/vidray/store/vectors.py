"""A store's frame vectors: one Arrow file per shard, in a directory per frame encoder."""

import json
import posixpath
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from vidray.errors import StoreError
from vidray.schema import EncoderId
from vidray.storage.json_parsing import parse_json, validate_format_version
from vidray.store.files import MissingFileError, StoreFiles
from vidray.store.reader import Store
from vidray.store.sidecars import VECTOR_ROOT, list_sidecar_directories, read_sidecar_table
from vidray.store.verification import Corruption, describe_cause

FORMAT_VERSION = 1
DESCRIPTION_FILE = "encoder.json"
VECTOR_SCHEMA = pa.schema(
    [
        ("clip", pa.string()),
        ("seconds", pa.list_(pa.float64())),
        ("vectors", pa.list_(pa.float16())),
        # The XXH3 hash of the row. Vectors written by vidray 0.2.0 have none.
        ("checksum", pa.uint64()),
    ]
)
MAX_NORM_ERROR = 0.02
"""The tolerance of a unit norm: several times the rounding error of normalizing in bfloat16."""


@dataclass(frozen=True)
class ClipVectors:
    """A clip's `fps` view: timestamps `seconds` [frames] and unit `vectors` [frames, width]."""

    clip: str
    seconds: np.ndarray
    vectors: np.ndarray


class StoredVectors:
    """The frame vectors of one `store` computed by one `encoder`."""

    def __init__(self, store: Store, encoder: EncoderId) -> None:
        self.store = store
        self.encoder = encoder
        self._files = store.files
        self._verified_shards: set[str] = set()

    def find_missing_shards(self) -> list[str]:
        """Return the shards whose vectors are absent or corrupt. This reads each file once."""
        unverified_shards = set(self.store.shards()) - self._verified_shards
        if present_shards := unverified_shards & _list_indexed_shards(self._files, self._directory):
            corruption_by_shard = _find_vector_corruption(
                self.store, self._directory, present_shards
            )
            self._verified_shards |= present_shards - corruption_by_shard.keys()
        return sorted(unverified_shards - self._verified_shards)

    def check_encoder(self) -> None:
        """Raise `StoreError` if other encoders have indexed `store`, but `encoder` has not."""
        encoder_names = {
            directory: _read_description(self._files, directory).get("name", directory)
            for directory in list_sidecar_directories(self._files, VECTOR_ROOT)
            if self._files.has_file(f"{directory}/{DESCRIPTION_FILE}")
        }
        if encoder_names and self._directory not in encoder_names:
            mismatch_description = (
                f": {self.encoder.name} had other weights or preprocessing then"
                if self.encoder.name in encoder_names.values()
                else f" ({', '.join(sorted(encoder_names.values()))}), not by {self.encoder.name}"
            )
            raise StoreError(
                f"The index of {self._files} was made by another encoder{mismatch_description}. "
                f"Add one for it with: {self._format_index_command()}"
            )

    def check_completeness(self) -> None:
        """Raise `StoreError` unless every live shard has a vector file of `encoder`."""
        self.check_encoder()
        # The file's existence suffices, because a committed shard never gains or renames a clip.
        shards = set(self.store.shards())
        if missing_shards := shards - _list_indexed_shards(self._files, self._directory):
            raise StoreError(
                f"{len(missing_shards)} of the {len(shards)} shards of {self._files} "
                f"are not indexed yet. Run: {self._format_index_command()}"
            )

    def write_description(self) -> None:
        """Write `encoder` and `FORMAT_VERSION` to `DESCRIPTION_FILE`. Call before `write_shard`."""
        if not _read_description(self._files, self._directory):
            encoder_fields = {"name": self.encoder.name, "checksum": self.encoder.checksum}
            description_json = json.dumps({"format": FORMAT_VERSION, **encoder_fields})
            self._files.write_buffer(
                f"{self._directory}/{DESCRIPTION_FILE}", description_json.encode()
            )

    def delete_all_vectors(self) -> None:
        self._files.delete_directory(self._directory)
        self._verified_shards.clear()

    def write_shard(self, shard: str, clips: Sequence[ClipVectors]) -> None:
        """Write the vectors of the `clips` of `shard` in float16, with a checksum per clip."""
        rows = [
            (
                clip_vectors.clip,
                clip_vectors.seconds.astype(np.float64),
                clip_vectors.vectors.astype(np.float16).ravel(),
            )
            for clip_vectors in clips
        ]
        columns = [[row[index] for row in rows] for index in range(3)]
        checksums = [_compute_checksum(*row) for row in rows]
        table = pa.table([*columns, checksums], schema=VECTOR_SCHEMA)
        self._files.write_table(f"{self._directory}/{shard}.arrow", table)

    def read_vectors(
        self, is_selected: Callable[[str], bool] = lambda clip_id: True
    ) -> Iterator[ClipVectors]:
        """Yield the verified vectors of the live clips whose ids satisfy `is_selected`."""
        for shard, clip_ids in _group_clips_by_shard(self.store, is_selected).items():
            filename = f"{self._directory}/{shard}.arrow"
            try:
                shard_vectors = _read_vector_file(self._files, filename, clip_ids)
            except MissingFileError as error:
                raise StoreError(
                    f"{self._files.get_path(filename)} is missing. If the store has been compacted "
                    f"since it was opened, reopen it. Otherwise run: {self._format_index_command()}"
                ) from error
            except StoreError as error:
                raise StoreError(
                    f"{self._files.get_path(filename)} is corrupt ({describe_cause(error)}). "
                    f"To embed its clips again, run: {self._format_index_command()}"
                ) from error
            yield from shard_vectors

    @cached_property
    def _directory(self) -> str:
        """The vectors' directory. It includes `encoder.checksum` if fingerprints collide."""
        directory = f"{VECTOR_ROOT}/{self.encoder.fingerprint}"
        if not self.encoder.checksum:
            return directory
        qualified_directory = f"{directory}-{self.encoder.checksum}"
        recorded_checksum = _read_description(self._files, directory).get("checksum")
        has_collision = recorded_checksum and recorded_checksum != self.encoder.checksum
        if has_collision or self._files.has_file(f"{qualified_directory}/{DESCRIPTION_FILE}"):
            return qualified_directory
        return directory

    def _format_index_command(self) -> str:
        return shlex.join(["vidray", "index", str(self._files), "--model", self.encoder.name])


def find_corrupt_vector_files(store: Store) -> list[Corruption]:
    """Verify the vectors of every encoder in `store`, skipping shards that are not indexed yet."""
    corruption_records: list[Corruption] = []
    for directory in list_sidecar_directories(store.files, VECTOR_ROOT):
        shards = _list_indexed_shards(store.files, directory)
        corruption_records += _find_vector_corruption(store, directory, shards).values()
    return corruption_records


def _find_vector_corruption(
    store: Store, directory: str, shards: Collection[str]
) -> dict[str, Corruption]:
    """Return the corruption in the vector files of `shards` in `directory`, by shard."""
    # Raise for a version above `FORMAT_VERSION`, so that its files are not overwritten as corrupt.
    _read_description(store.files, directory)
    corruption_by_shard = {}
    for shard, clip_ids in _group_clips_by_shard(store).items():
        if shard in shards:
            file_name = f"{directory}/{shard}.arrow"
            try:
                _read_vector_file(store.files, file_name, clip_ids)
            except StoreError as error:
                corruption_by_shard[shard] = Corruption(file_name, None, describe_cause(error))
    return corruption_by_shard


def _list_indexed_shards(files: StoreFiles, directory: str) -> set[str]:
    return {
        posixpath.basename(file_name).removesuffix(".arrow")
        for file_name in files.list_files(directory)
    }


def _group_clips_by_shard(
    store: Store, is_selected: Callable[[str], bool] = lambda clip_id: True
) -> dict[str, set[str]]:
    clip_ids_by_shard = defaultdict(set)
    clips = store.clips()
    for clip_id, shard in zip(clips["id"].to_pylist(), clips["shard"].to_pylist(), strict=True):
        if is_selected(clip_id):
            clip_ids_by_shard[shard].add(clip_id)
    return dict(sorted(clip_ids_by_shard.items()))


def _read_vector_file(files: StoreFiles, file_name: str, clip_ids: set[str]) -> list[ClipVectors]:
    """Return the verified vectors of `clip_ids`, all of which `file_name` must contain."""
    table = read_sidecar_table(files, file_name)
    with files.translate_read_errors(file_name):
        stored_ids = table["clip"].to_pylist()
        if missing_ids := clip_ids.difference(stored_ids):
            raise ValueError(f"it lacks {min(missing_ids)}")
        has_checksums = table.num_columns >= len(VECTOR_SCHEMA)
        checksums = table["checksum"].to_pylist() if has_checksums else [None] * len(stored_ids)
        seconds, vectors = (
            _split_list_column(table, "seconds"),
            _split_list_column(table, "vectors"),
        )
        rows = zip(stored_ids, seconds, vectors, checksums, strict=True)
        return [_verify_vector_row(*row) for row in rows if row[0] in clip_ids]


def _split_list_column(table: pa.Table, column_name: str) -> list[np.ndarray]:
    """Return a view of each list in the column `column_name`."""
    if table[column_name].type != VECTOR_SCHEMA.field(column_name).type:
        raise ValueError(f"the {column_name} column has the type {table[column_name].type}")
    array_views = []
    for chunk in table[column_name].chunks:
        flat_values, offsets = chunk.values.to_numpy(), chunk.offsets.to_pylist()
        array_views += [
            flat_values[start_offset:end_offset] for start_offset, end_offset in pairwise(offsets)
        ]
    return array_views


def _verify_vector_row(
    clip_id: str, seconds: np.ndarray, vectors: np.ndarray, checksum: int | None
) -> ClipVectors:
    clip_vectors = ClipVectors(clip_id, seconds.copy(), vectors.reshape(len(seconds), -1))
    if checksum is None:
        _validate_unchecksummed_row(clip_vectors)
    elif _compute_checksum(clip_id, seconds, vectors) != checksum:
        raise ValueError(f"checksum mismatch in the vectors of {clip_id!r}")
    return clip_vectors


def _validate_unchecksummed_row(clip_vectors: ClipVectors) -> None:
    """Raise `ValueError` unless `clip_vectors` has unit norms and finite, ascending timestamps."""
    vectors = clip_vectors.vectors.astype(np.float32)
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
        if not (np.abs(norms - 1) <= MAX_NORM_ERROR).all():
            raise ValueError(f"the vectors of {clip_vectors.clip!r} do not have unit norm")
        if not (
            np.isfinite(clip_vectors.seconds).all() and (np.diff(clip_vectors.seconds) >= 0).all()
        ):
            raise ValueError(f"the frame times of {clip_vectors.clip!r} are not ascending")


def _compute_checksum(clip_id: str, seconds: np.ndarray, vectors: np.ndarray) -> int:
    return xxh3_64_intdigest(vectors.data, xxh3_64_intdigest(clip_id.encode() + seconds.data))


def _read_description(files: StoreFiles, directory: str) -> dict[str, Any]:
    """Parse the optional `DESCRIPTION_FILE` in `directory`; return `{}` if absent or corrupt."""
    with suppress(MissingFileError, ValueError, KeyError, TypeError):
        description = parse_json(files.read_buffer(f"{directory}/{DESCRIPTION_FILE}").to_pybytes())
        error_subject = f"The index in {files.get_path(directory)}"
        validate_format_version(description["format"], FORMAT_VERSION, error_subject)
        return description | {"name": str(description["name"])}
    return {}
