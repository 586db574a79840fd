"""Building small stores without Ray."""

import io
import random
from dataclasses import asdict

import numpy as np
import pyarrow as pa
from PIL import Image

from support.videos import write_video
from vidray.frames.decode import DecodedClip, read_jpegs
from vidray.store.journal import ClipOutcome
from vidray.store.staging import commit_source, stage_source
from vidray.store.tables import MEMBER_SCHEMA, STORED_SAMPLE_SCHEMA, compute_key
from vidray.store.writer import open_writer


def create_random_clip(seed, frame_count=9, max_bytes=300):
    """Return a `DecodedClip` with `frame_count` invalid JPEGs, which the store never decodes."""
    rng = random.Random(seed)
    return DecodedClip(
        jpegs=[rng.randbytes(rng.randint(1, max_bytes)) for _ in range(frame_count)],
        seconds=[index / 3 for index in range(frame_count)],
        views={
            "count": sorted(rng.choices(range(frame_count), k=32)),
            "fps": list(range(0, frame_count, 3)),
        },
        duration=frame_count / 3,
        width=64,
        height=48,
        is_image=False,
    )


def make_store(path, clips, samples=(), *, settings=None, source="test", clips_per_shard=4):
    """Write and open a store. `clips` maps each id to a video's path or a `DecodedClip`.

    A later call with the same `source` replaces that source; another `source` adds one.
    """
    with open_writer(path, settings) as writer:
        outcomes, member_rows = [], []
        for clip_id, clip in clips.items():
            decoded_clip = (
                clip if hasattr(clip, "jpegs") else read_jpegs(clip, writer.manifest.settings)
            )
            location_hash, content_hash = (
                compute_key(source, clip_id),
                compute_key(clip_id, list(decoded_clip.jpegs)),
            )
            outcomes.append(ClipOutcome(clip_id, location_hash, content_hash, decoded_clip))
            member_rows.append(
                {
                    "clip": clip_id,
                    "place": location_hash,
                    "stamp": location_hash,
                    "content": content_hash,
                }
            )
        journal = writer.get_journal(source)
        for start_index in range(0, len(outcomes), clips_per_shard):
            journal.record_outcomes(outcomes[start_index : start_index + clips_per_shard])
        sample_rows = [
            asdict(sample) | {"place": compute_key(source, sample.clip)} for sample in samples
        ]
        source_entry = stage_source(
            writer, source, source, [pa.Table.from_pylist(sample_rows, STORED_SAMPLE_SCHEMA)]
        )
        commit_source(
            writer,
            source_entry,
            pa.Table.from_pylist(member_rows, MEMBER_SCHEMA),
            journal.read_outcomes(),
        )
        return writer.store


def read_store_content(store):
    """Return all frames, samples and rejected ids of `store`, for comparing two stores."""
    frames = {
        (clip_id, view): store.frames(clip_id, view)
        for clip_id in store.clips()["id"].to_pylist()
        for view in ("count", "fps")
    }
    return frames, store.samples().to_pylist(), store.rejects()["id"].to_pylist()


def read_colors(store, clip_id):
    """Return the dominant channel of each second of `clip_id`, as a string such as "rgb"."""
    images = (Image.open(io.BytesIO(jpeg)) for jpeg in store.frames(clip_id, "fps").jpegs)
    return "".join("rgb"[np.asarray(image).mean((0, 1)).argmax()] for image in images)


def write_color_video(path, colors):
    """Write a video to `path` with one second of each of `colors`, a string such as "rgb"."""
    return write_video(
        path, [tuple(220 * (color == channel) for channel in "rgb") for color in colors]
    )
