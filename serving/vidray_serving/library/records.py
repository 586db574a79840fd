"""Small JSON files that include their own checksum."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from vidray.storage.atomic_writes import write_file_atomically
from vidray.storage.checksums import compute_json_checksum
from vidray.storage.json_parsing import parse_json

CHECKSUM_KEY = "checksum"

Record = TypeVar("Record")

_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def write_record(path: Path, record: Any) -> None:
    """Write the dataclass `record` atomically, with its checksum."""
    json_value = parse_json(_get_adapter(type(record)).dump_json(record))
    write_file_atomically(
        path, json.dumps(json_value | {CHECKSUM_KEY: compute_json_checksum(json_value)}).encode()
    )


def read_record(path: Path, record_type: type[Record]) -> Record:
    """Parse `path` as the dataclass `record_type`, or raise `ValueError` with the cause.

    A record without `CHECKSUM_KEY` is accepted if its keys and values are valid for `record_type`.
    """
    json_value = parse_json(path.read_bytes())
    if not isinstance(json_value, dict):
        raise ValueError("it is not a JSON object")
    if CHECKSUM_KEY in json_value and json_value.pop(CHECKSUM_KEY) != compute_json_checksum(
        json_value
    ):
        raise ValueError("its checksum does not match")
    try:
        return _get_adapter(record_type).validate_python(json_value, extra="forbid")
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from error
