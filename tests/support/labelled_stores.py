"""Stores of a few questions, whose clips are named after their colors, such as "rg"."""

from support.stores import make_store, write_color_video
from vidray.schema import Sample

QUESTION = "what colour is the video?"


def build_question(clip, split, text=QUESTION, answer="red", **fields):
    return Sample(f"{split}-{clip}", clip, "qa", split, text, [answer], **fields)


def write_store(directory, samples, source="test"):
    """Create `directory/store`, or replace its `source`. "rg_copy" has the frames of "rg"."""
    directory.mkdir(exist_ok=True)
    video_paths = {sample.clip: directory / f"{sample.clip}.mp4" for sample in samples}
    for clip_id, path in video_paths.items():
        if not path.exists():
            write_color_video(path, clip_id.partition("_")[0])
    return make_store(directory / "store", video_paths, samples, source=source)
