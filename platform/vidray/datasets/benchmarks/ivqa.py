"""iVQA: open-ended questions about instructional videos."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile

_ANSWER_COLUMNS = [f"answer{i}" for i in range(1, 6)]


def read_questions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one question per row of `file`, with the answers of up to five annotators."""
    for row_index, row in enumerate(file.read_rows(["video_id", "question", *_ANSWER_COLUMNS])):
        trim_suffix = f"_{row['start']}_{row['end']}" if row.get_text("start") else ""
        entry, sample_id = Entry(row["video_id"] + trim_suffix), f"{file.split}-{row_index}"
        answers = [answer for column in _ANSWER_COLUMNS if (answer := row.get_text(column))]
        if not answers:
            raise row.create_error("the question has no answers. Use the official file.")
        yield entry.to_sample(sample_id, "qa", file.split, row["question"], answers)
