"""Conceptual Captions: web images with their alt text."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile


def read_captions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one image per row of `file`. Rows have no ids, so ids are built from `row_index`."""
    for row_index, row in enumerate(file.read_lines(["caption", "url"], "\t")):
        sample_id = f"{file.split}-{row_index}"
        entry, caption = Entry(f"cc3m-{sample_id}", row["url"]), row.get_text("caption")
        yield entry.to_sample(sample_id, "caption", file.split, caption) if caption else entry
