"""WebVid-2M and WebVid-10M: stock videos with their titles."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile


def read_captions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one video per row of `file`, with `contenturl` as its URL and `name` as its caption."""
    for row_index, row in enumerate(file.read_rows(["videoid", "name", "contenturl"])):
        entry = Entry(row["videoid"], row.get_text("contenturl") or None)
        sample_id, caption = f"{file.split}-{row_index}", row.get_text("name")
        yield entry.to_sample(sample_id, "caption", file.split, caption) if caption else entry
