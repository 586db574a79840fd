"""Reads the prediction files of `vidray evaluate` and those that benchmark authors publish."""

from collections.abc import Iterator

from vidray.datasets import tables
from vidray.datasets.entries import normalize_label
from vidray.datasets.tables import JsonNumber, Row
from vidray.errors import DatasetError
from vidray.schema import Sample

_ID_COLUMNS = ("id", "question_id", "image_id", "video_id")
_PREDICTION_COLUMNS = ("prediction", "answer", "caption")


def read_predictions(location: str) -> dict[str, Row]:
    """Return the prediction rows at `location` by id. A duplicate id raises `DatasetError`."""
    predictions: dict[str, Row] = {}
    for row in _read_rows(location):
        item_id = row[_find_column(row, _ID_COLUMNS)]
        if previous_row := predictions.get(item_id):
            position = f"{previous_row.record_unit} {previous_row.record_number}"
            raise row.create_error(f"{item_id} was already predicted at {position}. Keep one.")
        predictions[item_id] = row
    if not predictions:
        raise DatasetError(f"{location} contains no predictions.")
    return predictions


def get_predicted_text(row: Row, sample: Sample) -> str:
    """Return the prediction in `row`. For multiple choice, a JSON number is a 0-based index."""
    column = _find_column(row, _PREDICTION_COLUMNS)
    if sample.kind == "choice" and isinstance(row.cells[column], JsonNumber):
        return row.get_choice(column, sample.options)
    text, *extra_texts = map(normalize_label, row.get_texts(column) or [""])
    if extra_texts:
        raise row.create_error(f"one id has {1 + len(extra_texts)} predictions. Keep one.")
    if sample.kind == "choice" and text not in sample.options:
        raise row.create_error(
            f"{text!r} is not among the options {sample.options}. "
            "Give the option's text, or its 0-based index as a JSON number."
        )
    return text


def _read_rows(location: str) -> Iterator[Row]:
    if tables.get_table_format(location) != ".json":
        return tables.read_rows(location, ["id"])
    document = tables.read_json(location)
    if isinstance(document, dict):
        document = [
            {**(value if isinstance(value, dict) else {"prediction": value}), "id": item_id}
            for item_id, value in document.items()
        ]
    return tables.convert_json_rows(location, document)


def _find_column(row: Row, columns: tuple[str, ...]) -> str:
    for column in columns:
        if column in row.cells:
            return column
    raise row.create_error(f"expected one of the fields {', '.join(columns)}.")
