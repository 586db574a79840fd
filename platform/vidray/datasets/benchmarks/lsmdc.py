"""LSMDC: retrieval, multiple choice and fill-in-the-blank on movie clips."""

from collections.abc import Iterator

from vidray.datasets.benchmarks import BLANK_PATTERN, MATCHING_QUESTION
from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile
from vidray.datasets.tables import Row

_BLANK_TEXT = "_____"
# The `*_start` and `*_end` columns give the clip's time range in its movie. They are unused,
# because the videos are already trimmed.
_CLIP_COLUMNS = ["clip", "aligned_start", "aligned_end", "extracted_start", "extracted_end"]
_OPTION_COLUMNS = [f"option{i}" for i in range(1, 6)]


def read_captions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one caption per row of `file`."""
    for sample_id, row in _read_rows(file, ["sentence"]):
        yield Entry(row["clip"]).to_sample(sample_id, "caption", file.split, row["sentence"])


def read_choices(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one multiple-choice item per row of `file`."""
    rows = _read_rows(file, _OPTION_COLUMNS + (["answer"] if file.split == "test" else []))
    for row_index, (sample_id, row) in enumerate(rows):
        clip, options = Entry(row["clip"]), [row[column] for column in _OPTION_COLUMNS]
        if file.split == "test":
            answer = row.get_choice("answer", options, min_index=1)
        else:
            # In train and val the correct option is always first, which a model could learn.
            answer = options.pop(0)
            options.insert(row_index % len(_OPTION_COLUMNS), answer)
        yield clip.to_sample(sample_id, "choice", file.split, MATCHING_QUESTION, [answer], options)


def read_fill_in_blanks(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one question per row of `file`, with its blank normalized to `_BLANK_TEXT`."""
    for sample_id, row in _read_rows(file, ["sentence", "blanked", "word"]):
        text, blank_count = BLANK_PATTERN.subn(_BLANK_TEXT, row["blanked"])
        if not blank_count:
            raise row.create_error(f"column 7 must contain a blank ({_BLANK_TEXT}), not {text!r}.")
        yield Entry(row["clip"]).to_sample(sample_id, "qa", file.split, text, [row["word"]])


def _read_rows(file: AnnotationFile, columns: list[str]) -> Iterator[tuple[str, Row]]:
    """Yield each row of `file` with a sample id from its index, as clip ids are not unique."""
    for row_index, row in enumerate(file.read_lines([*_CLIP_COLUMNS, *columns], "\t")):
        yield f"{file.split}-{row_index}", row
