"""MSVD: captions and open-ended questions, which use different splits of the same clips."""

from collections.abc import Iterator

from vidray.datasets.entries import Entry
from vidray.datasets.official import AnnotationFile
from vidray.datasets.tables import Row

_MAPPING_FILE = "youtube_mapping.txt"
_MAX_TRAIN_INDEX, _MAX_VAL_INDEX = 1200, 1300


def read_captions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield the captions in `file`: one split, or the full corpus with the standard splits."""
    clip_ids = _read_alias_mapping(file)
    if file.split:
        for row_index, row in enumerate(file.read_lines(["alias", "caption"], None)):
            clip = _resolve_alias(clip_ids, row["alias"], row)
            yield clip.to_sample(f"{file.split}-{row_index}", "caption", file.split, row["caption"])
        return
    splits = {clip_id: _get_caption_split(alias) for alias, clip_id in clip_ids.items()}
    for row_index, (clip_id, caption) in enumerate(_read_corpus(file)):
        if clip_id in splits:
            yield Entry(clip_id).to_sample(str(row_index), "caption", splits[clip_id], caption)
        else:
            yield Entry(clip_id, problem=f"{_MAPPING_FILE} does not list it, so it has no split")


def read_questions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield one open-ended question per item in `file`."""
    clip_ids = _read_alias_mapping(file)
    for row in file.read_rows():
        entry = _resolve_alias(clip_ids, f"vid{row.get_integer('video_id')}", row)
        yield entry.to_sample(row["id"], "qa", file.split, row["question"], [row["answer"]])


def _read_corpus(file: AnnotationFile) -> Iterator[tuple[str, str]]:
    """Yield the clip id and text of each English caption in `file`, which has no splits."""
    if file.name.lower().endswith(".txt"):
        for row in file.read_lines(["clip", "caption"], None):
            yield row["clip"], row["caption"]
        return
    for row in file.read_rows(["videoid", "start", "end", "language", "description"]):
        if row.get_text("language") == "English" and row.get_text("description"):
            yield f"{row['videoid']}_{row['start']}_{row['end']}", row["description"]


def _read_alias_mapping(file: AnnotationFile) -> dict[str, str]:
    clip_ids = {}
    for row in file.get_sibling(_MAPPING_FILE).read_lines(["clip", "alias"], None):
        if not row["alias"].removeprefix("vid").isdecimal():
            raise row.create_error(f"expected a clip id and then vid<N>, not {row['alias']!r}.")
        clip_ids[row["alias"]] = row["clip"]
    return clip_ids


def _resolve_alias(clip_ids: dict[str, str], alias: str, row: Row) -> Entry:
    if alias not in clip_ids:
        raise row.create_error(f"{_MAPPING_FILE} does not list {alias}. Use the complete mapping.")
    return Entry(clip_ids[alias])


def _get_caption_split(alias: str) -> str:
    index = int(alias.removeprefix("vid"))
    return "train" if index <= _MAX_TRAIN_INDEX else "val" if index <= _MAX_VAL_INDEX else "test"
