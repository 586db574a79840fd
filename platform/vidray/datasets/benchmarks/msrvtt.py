"""MSRVTT: captions, 1k-A retrieval, open-ended questions and multiple choice."""

from collections.abc import Iterator

from vidray.datasets.benchmarks import MATCHING_QUESTION
from vidray.datasets.entries import Entry, normalize_split
from vidray.datasets.official import AnnotationFile
from vidray.datasets.tables import convert_json_rows, read_json
from vidray.errors import DatasetError


def read_captions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield the captions of a `videodatainfo` file, each with the split of its video."""
    document = read_json(file.location)
    if not isinstance(document, dict) or not {"videos", "sentences"} <= document.keys():
        raise DatasetError(f"{file.location} lacks `videos` or `sentences`. Use the official file.")
    video_rows = convert_json_rows(file.location, document["videos"])
    splits_by_id = {row["video_id"]: normalize_split(row["split"]) for row in video_rows}
    for row in convert_json_rows(file.location, document["sentences"]):
        if (clip_id := row["video_id"]) not in splits_by_id:
            raise row.create_value_error("video_id", "is not listed in `videos`")
        # `sen_id` is unique only within one of the two `videodatainfo` files.
        sample_id = f"{clip_id}-{row['sen_id']}"
        yield Entry(clip_id).to_sample(sample_id, "caption", splits_by_id[clip_id], row["caption"])


def read_retrieval_captions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield the 9k training captions if `file.split` is train, else the 1k-A test queries."""
    if file.split != "train":
        for row in file.read_rows(["key", "video_id", "sentence"]):
            yield Entry(row["video_id"]).to_sample(row["key"], "caption", "test", row["sentence"])
        return
    # The 9k file lists only video ids. Their captions come from all three captioning splits.
    caption_files = [file.get_sibling(f"{x}_videodatainfo.json") for x in ("train_val", "test")]
    clip_ids = {row["video_id"] for row in file.read_rows(["video_id"])}
    uncaptioned_ids = set(clip_ids)
    for caption_file in caption_files:
        for entry in read_captions(caption_file):
            if entry.clip in clip_ids:
                uncaptioned_ids.discard(entry.clip)
                yield entry._replace(split="train")
    yield from map(Entry, sorted(uncaptioned_ids))


def read_questions(file: AnnotationFile) -> Iterator[Entry]:
    """Yield the open-ended questions in `file`, the official file or ClipBERT's copy."""
    for row_index, row in enumerate(file.read_rows()):
        # ClipBERT's copy has no question ids, and its `video_id` includes the prefix "video".
        has_prefix = row["video_id"].startswith("video")
        entry = Entry(row["video_id"] if has_prefix else f"video{row.get_integer('video_id')}")
        sample_id = row.get_text("id") or f"{file.split}-{row_index}"
        yield entry.to_sample(sample_id, "qa", file.split, row["question"], [row["answer"]])


def read_choices(file: AnnotationFile) -> Iterator[Entry]:
    """Yield the multiple-choice items in `file`, which all belong to the test split."""
    for row in file.read_rows():
        options = row.get_texts("options")
        answers, entry = [row.get_choice("answer", options)], Entry(row["clip_name"])
        yield entry.to_sample(row["qid"], "choice", "test", MATCHING_QUESTION, answers, options)
