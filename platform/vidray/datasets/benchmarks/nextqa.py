"""NExT-QA multiple choice, and its ATP-hard subset."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile

_OPTION_COLUMNS = ["a0", "a1", "a2", "a3", "a4"]
_QUESTION_TYPES = {
    "CW": "causal.why",
    "CH": "causal.how",
    "TN": "temporal.before_after",
    "TP": "temporal.before_after",
    "TC": "temporal.when",
    "DC": "descriptive.count",
    "DL": "descriptive.location",
    "DO": "descriptive.other",
}


def read_choices(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one multiple-choice question per row of `file`, grouped by its `type`."""
    for row in file.read_rows(["video", "question", "answer", "qid", "type", *_OPTION_COLUMNS]):
        if not (group := _QUESTION_TYPES.get(row["type"])):
            raise row.create_value_error("type", f"must be one of {', '.join(_QUESTION_TYPES)}")
        options = [row.get_text(column) for column in _OPTION_COLUMNS]
        entry, question = Entry(str(row.get_integer("video"))), row["question"]
        sample_id = f"{entry.clip}_{row.get_integer('qid')}"
        answers = [row.get_choice("answer", options)]
        yield entry.to_sample(sample_id, "choice", file.split, question, answers, options, group)


def read_hard_choices(file: AnnotationFile) -> Iterator[Entry]:
    """Yield the questions of `val.csv` at the row indices that `file` lists."""
    val_samples = list(read_choices(file.get_sibling("val.csv")))
    for row in file.read_lines(["row"], None):
        if (row_index := row.get_integer("row")) >= len(val_samples):
            raise row.create_error(f"val.csv has no row {row_index}. Use the complete val.csv.")
        yield val_samples[row_index]
