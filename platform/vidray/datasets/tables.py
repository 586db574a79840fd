"""Streams the rows of CSV, TSV, JSON, JSON Lines and Parquet files, with their line numbers."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import pyarrow.parquet as pq

from vidray.datasets.files import get_base_name, get_suffix, open_binary, open_text
from vidray.errors import DatasetError
from vidray.runtime.text_validation import MAX_LABEL_CHARACTERS, MAX_LIST_LENGTH
from vidray.storage.json_parsing import NestingDepthError, parse_json

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet")
_DELIMITERS = ",\t;|"
_MAX_HEADER_LINE = 50
_TSV_CELL_PATTERN = re.compile(r'(?:^|\t)(?:"((?:[^"]++|"")*+)"(?=\t|$)|([^\t]*))')


class JsonNumber(str):
    """The source text of a JSON number, so that the answer 1.50 does not become 1.5."""


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise KeyError(duplicate_key)
    return members


_JSON_DECODER = json.JSONDecoder(
    parse_int=JsonNumber, parse_float=JsonNumber, object_pairs_hook=_reject_duplicate_keys
)


@dataclass(slots=True)
class Row:
    """One record of a file. Its accessors raise a `DatasetError` that includes `position`."""

    location: str
    record_number: int  # The 1-based line, row or item number; see `record_unit`.
    cells: Mapping[str, Any]  # Keyed by normalized column name.
    record_unit: str = "line"

    @property
    def position(self) -> str:
        """The file and record, such as `labels.csv, line 3`."""
        return f"{self.location}, {self.record_unit} {self.record_number}"

    def create_error(self, message: str) -> DatasetError:
        """Return an error with `message` prefixed by `position`."""
        return DatasetError(f"{self.position}: {message}")

    def create_value_error(self, column: str, detail: str) -> DatasetError:
        """Return an error that quotes the value of `column`, followed by the clause `detail`."""
        return self.create_error(f"`{column}` is {self.get_text(column)!r:.60}, which {detail}.")

    def get_text(self, column: str) -> str:
        """Return the value of `column` as stripped text, or an empty string if missing."""
        value = self.cells.get(column)
        if type(value) is str and value.isascii() and len(value) <= MAX_LABEL_CHARACTERS:
            return value.strip()
        return self._convert_to_text(column, value)

    def __getitem__(self, column: str) -> str:
        if text := self.get_text(column):
            return text
        raise self.create_error(f"`{column}` is missing or empty. Fill it in or remove the row.")

    def get_texts(self, column: str) -> list[str]:
        """Return the non-empty strings in `column`, which holds a list or a single value."""
        if not isinstance(values := self.cells.get(column), list):
            return [text] if (text := self.get_text(column)) else []
        if len(values) > MAX_LIST_LENGTH:
            raise self.create_error(
                f"`{column}` lists {len(values):,} values; the limit is {MAX_LIST_LENGTH:,}."
            )
        return [text for value in values if (text := self._convert_to_text(column, value))]

    def get_integer(self, column: str) -> int:
        """Return the value of `column` as a non-negative integer. `7.0` is accepted as 7."""
        if not (match := re.fullmatch(r"(\d{1,18})(\.0*)?", self[column])):
            raise self.create_value_error(column, "is not an integer of at most 18 digits")
        return int(match[1])

    def get_choice(self, column: str, choices: Sequence[str], min_index: int = 0) -> str:
        """Return the item of `choices` at the index in `column`, counted from `min_index`."""
        index, max_index = self.get_integer(column), min_index + len(choices) - 1
        if not min_index <= index <= max_index:
            raise self.create_value_error(column, f"must be from {min_index} to {max_index}")
        return choices[index - min_index]

    def _convert_to_text(self, column: str, value: object) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, list | dict | bytes):
            raise self.create_error(f"`{column}` must be text, not {type(value).__name__}.")
        text = str(value).lower() if isinstance(value, bool) else str(value).strip()
        if len(text) > MAX_LABEL_CHARACTERS:
            raise self.create_error(
                f"`{column}` has {len(text):,} characters; the limit is "
                f"{MAX_LABEL_CHARACTERS:,}. Shorten it or remove it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.create_error(
                f"`{column}` has the lone surrogate {text[error.start]!a} at character "
                f"{error.start + 1}, which is not valid Unicode. Complete or remove that escape; "
                "if it is a byte of a file name that is not UTF-8, rename the file."
            ) from None
        return text


@lru_cache(maxsize=1024)
def _normalize_column_name(name: str) -> str:
    return "_".join(name.lower().split())


def get_table_format(location: str) -> str:
    """Return the suffix of `location`, ignoring a compression suffix: `.csv` for `a.csv.gz`."""
    return get_suffix(re.sub(r"\.(gz|bz2|zst)$", "", get_base_name(location)))


def read_rows(location: str, required_columns: Collection[str] = ()) -> Iterator[Row]:
    """Yield the rows at `location`. A CSV header is the first line with all `required_columns`."""
    match get_table_format(location):
        case ".parquet":
            with open_binary(location) as file:
                parquet_file = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                items = (
                    item for batch in parquet_file.iter_batches(8192) for item in batch.to_pylist()
                )
                for row_number, item in enumerate(items, 1):
                    yield _convert_object(location, row_number, item, "row")
        case ".jsonl" | ".ndjson":
            with open_text(location) as lines:
                for line_number, line in enumerate(lines, 1):
                    if line.strip():
                        item = _parse_json(location, line, line_number)
                        yield _convert_object(location, line_number, item, "line")
        case ".json":
            yield from convert_json_rows(location, read_json(location))
        case _:
            yield from _read_delimited_rows(location, required_columns)


def read_headerless_rows(
    location: str, columns: Sequence[str], separator: str | None
) -> Iterator[Row]:
    """Yield the lines at `location` as rows of `columns`, without unquoting their cells.

    If `separator` is None, split at whitespace and skip the lines that start with `#`.
    """
    with open_text(location) as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip() or (separator is None and line.startswith("#")):
                continue
            cells = line.rstrip("\n").split(separator, -1 if separator else len(columns) - 1)
            yield _create_row(location, line_number, columns, cells)


def read_json(location: str) -> Any:
    """Parse the JSON at `location`, with numbers as `JsonNumber`. Reject duplicate keys."""
    with open_text(location) as file:
        return _parse_json(location, file.read())


def convert_json_rows(location: str, items: object) -> Iterator[Row]:
    """Yield a row for each object in the list `items`, which was parsed from `location`."""
    if not isinstance(items, list):
        raise DatasetError(f"{location} does not contain the expected list of objects.")
    for item_number, item in enumerate(items, 1):
        yield _convert_object(location, item_number, item, "item")


def _parse_json(location: str, text: str, line_number: int | None = None) -> Any:
    position = f"{location}, line {line_number}" if line_number else location
    try:
        return parse_json(text, _JSON_DECODER)
    except KeyError as error:
        raise DatasetError(f"{position}: key {error!s:.200} appears twice. Remove one.") from error
    except NestingDepthError as error:
        raise DatasetError(f"{position}: {error}. Flatten or remove that value.") from error
    except json.JSONDecodeError as error:
        raise DatasetError(
            f"{location}, line {line_number or error.lineno}: not valid JSON ({error.msg}). "
            "A .json file must contain one document, and a .jsonl file one object per line."
        ) from error


def _convert_object(location: str, record_number: int, item: object, record_unit: str) -> Row:
    row = Row(location, record_number, {}, record_unit)
    if not isinstance(item, dict):
        raise row.create_error(f"expected an object, not {item!r:.60}.")
    row.cells = {_normalize_column_name(key): value for key, value in item.items()}
    if len(row.cells) < len(item):
        raise row.create_error(f"two of the keys {', '.join(item)} name one column. Remove one.")
    return row


def _read_delimited_rows(location: str, required_columns: Collection[str]) -> Iterator[Row]:
    with open_text(location) as file:
        header_line, delimiter, header = _find_header(location, file, required_columns)
        columns = [_normalize_column_name(cell) for cell in header]
        while not columns[-1]:
            columns.pop()
        if duplicates := sorted({name for name in columns if name and columns.count(name) > 1}):
            raise DatasetError(
                f"{location}, line {header_line}: the header repeats {', '.join(duplicates)}. "
                "Give each column a unique name."
            )
        for line_number, cells in _parse_records(location, file, delimiter, header_line + 1):
            # Concatenated files repeat the header.
            if "".join(cells).strip() and cells != header:
                yield _create_row(location, line_number, columns, cells)


def _find_header(
    location: str, lines: Iterable[str], required_columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """Consume `lines` through the header, and return its line number, delimiter and cells."""
    first_line = ""
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
        first_line = first_line or line.strip()
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if cells and set(map(_normalize_column_name, cells)).issuperset(required_columns):
                return line_number, delimiter, cells
    detail = f"it begins with {first_line[:120]!r}" if first_line else "it is empty"
    raise DatasetError(
        f"{location} has no header line with the column{'s' * (len(required_columns) > 1)} "
        f"`{'`, `'.join(required_columns)}`: {detail}. Add or correct the header."
    )


def _parse_records(
    location: str, lines: Iterable[str], delimiter: str, start_line: int
) -> Iterator[tuple[int, list[str]]]:
    if delimiter == "\t":
        yield from enumerate(map(_split_tsv_line, lines), start_line)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start_line
    try:
        for cells in reader:
            yield line_number, cells
            line_number = start_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise DatasetError(
                f"{location}, line {line_number}: a cell is too long; the limit is "
                f"{MAX_LABEL_CHARACTERS:,} characters. Shorten it, or add its closing quote."
            ) from error
        raise DatasetError(
            f"{location}, line {line_number}: a quote is unbalanced or unescaped ({error}). "
            'Quote the entire cell and double the quotes inside it: "a ""big"" dog".'
        ) from error


def _split_tsv_line(line: str) -> list[str]:
    """Split `line`, unquoting only fully quoted cells: spreadsheets quote, scripts do not."""
    line = line.rstrip("\n")
    if '"' not in line:
        return line.split("\t")
    matches = _TSV_CELL_PATTERN.findall(line)
    return [plain_cell or quoted_cell.replace('""', '"') for quoted_cell, plain_cell in matches]


def _create_row(location: str, line_number: int, columns: Sequence[str], cells: list[str]) -> Row:
    row = Row(location, line_number, dict(zip(columns, cells, strict=False)))
    column_count = len(columns)
    if len(cells) < column_count or "".join(cells[column_count:]).strip():
        raise row.create_error(
            f"expected {column_count} cells ({', '.join(columns)}) but found {len(cells)}: "
            f"{cells!r:.160}. Give each column a cell, and quote text that contains the delimiter."
        )
    return row
