"""DiDeMo as paragraph-to-video retrieval."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile


def read_paragraphs(file: AnnotationFile) -> Iterator[Entry]:
    """Yield a sample per video in `file`, with its descriptions in `answers`, joined in `text`."""
    descriptions: dict[str, list[str]] = {}
    for row in file.read_rows():
        descriptions.setdefault(row["video"].partition(".")[0], []).append(row["description"])
    for clip_id, texts in descriptions.items():
        yield Entry(clip_id).to_sample(clip_id, "caption", file.split, " ".join(texts), texts)
