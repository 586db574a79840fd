"""ActivityNet-QA, whose questions and answers are in separate files."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile

_FREE_TYPES = ["yes_no", "color", "object", "location", "number", "other"]
_QUESTION_TYPES = ["motion", "spatial", "temporal", *(f"free.{name}" for name in _FREE_TYPES)]


def read_questions(file: AnnotationFile) -> Iterator[Entry]:
    """Join the answers of `file.split` with that split's questions by `question_id`."""
    answers_name, questions_name = f"{file.split}_a.json", f"{file.split}_q.json"
    answer_rows = file.get_sibling(answers_name).read_rows()
    question_rows = () if file.is_for_scoring else file.get_sibling(questions_name).read_rows()
    rows_by_id = {row["question_id"]: row for row in question_rows}
    for row in answer_rows:
        sample_id = row["question_id"]
        if file.is_for_scoring:
            entry, text = Entry(sample_id.rpartition("_")[0]), ""
        elif question_row := rows_by_id.pop(sample_id, None):
            entry, text = Entry(f"v_{question_row['video_name']}"), question_row["question"]
        else:
            raise row.create_error(f"{sample_id} is not in {questions_name}, or has two answers.")
        group = row.get_choice("type", _QUESTION_TYPES)
        yield entry.to_sample(sample_id, "qa", file.split, text, [row["answer"]], group=group)
    for sample_id, row in rows_by_id.items():
        raise row.create_error(f"{sample_id} is not in {answers_name}. Use the official files.")
