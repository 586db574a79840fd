"""TGIF-QA: repeated action, state transition and frame questions."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile

_COMMON_COLUMNS = ["gif_name", "question", "answer"]
_OPTION_COLUMNS = ["a1", "a2", "a3", "a4", "a5"]
_QUESTION_TYPES = ["object", "number", "color", "location"]


def read_choices(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one action or transition question per row of `file`."""
    for row_index, row in enumerate(file.read_rows([*_COMMON_COLUMNS, *_OPTION_COLUMNS])):
        options = [row[column] for column in _OPTION_COLUMNS]
        entry, answers = Entry(row["gif_name"]), [row.get_choice("answer", options)]
        sample_id = f"{file.split}-{row_index}"
        yield entry.to_sample(sample_id, "choice", file.split, row["question"], answers, options)


def read_questions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield the frame questions in `file`, omitting `description`, which leaks the answer."""
    for row_index, row in enumerate(file.read_rows([*_COMMON_COLUMNS, "type"])):
        entry, group = Entry(row["gif_name"]), row.get_choice("type", _QUESTION_TYPES)
        sample_id, answers = f"{file.split}-{row_index}", [row["answer"]]
        yield entry.to_sample(sample_id, "qa", file.split, row["question"], answers, group=group)
