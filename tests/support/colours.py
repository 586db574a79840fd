"""A dataset that a tiny model learns in seconds: each clip is labelled with its colour."""

from support.stores import make_store
from support.videos import write_video
from vidray.schema import Sample

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
QUESTIONS = ["what colour is the video?", "which colour is shown on the screen in this clip?"]
CLIPS_PER_COLOUR = {"train": 3, "val": 1, "test": 3}


def create_colour_store(directory):
    """Create a store in `directory` with open, multiple-choice and caption samples per clip."""
    video_paths, samples = {}, []
    for split, clip_count in CLIPS_PER_COLOUR.items():
        for color_name, color in COLOURS.items():
            for clip_index in range(clip_count):
                clip_id = f"{split}-{color_name}-{clip_index}"
                frame_colors = [
                    [channel + len(video_paths) % 11 - 2 * frame_index for channel in color]
                    for frame_index in range(2 + 3 * clip_index)
                ]
                video_paths[clip_id] = write_video(
                    directory / f"{clip_id}.mp4", frame_colors, fps=2
                )
                samples += [
                    Sample(f"{clip_id}-qa{i}", clip_id, "qa", split, text, [color_name])
                    for i, text in enumerate(QUESTIONS)
                ]
                samples += [
                    Sample(
                        f"{clip_id}-mc",
                        clip_id,
                        "choice",
                        split,
                        "which?",
                        [color_name],
                        list(COLOURS),
                    ),
                    Sample(
                        f"{clip_id}-caption", clip_id, "caption", split, f"a {color_name} screen"
                    ),
                ]
    return make_store(directory / "store", video_paths, samples)
