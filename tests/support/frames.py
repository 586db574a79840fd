"""In-memory frames and clips for model tests."""

import io

import numpy as np
from PIL import Image

from vidray.models.video_batch import VideoBatch
from vidray.retrieval.frame_index import ClipVectors, FaissIndex
from vidray.schema import JpegFrames


def create_random_jpegs(count, seed=0, size=(56, 40)):
    rng = np.random.default_rng(seed)
    jpegs = []
    for _ in range(count):
        image = Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8))
        output = io.BytesIO()
        image.resize(size).save(output, "JPEG")
        jpegs.append(output.getvalue())
    return jpegs


class InMemoryFrameSource:
    """A frame source and index over `clips`, which maps clip ids to JPEGs sampled at 1 fps."""

    def __init__(self, encoder, clips):
        self.clips = clips
        self.index = FaissIndex(
            ClipVectors(clip_id, np.arange(len(jpegs), dtype=float), encoder.embed_images(jpegs))
            for clip_id, jpegs in clips.items()
        )

    def frames(self, clip, view, positions=None):
        return JpegFrames(self.clips[clip], range(len(self.clips[clip]))).select_frames(positions)

    def frame_count(self, clip, view):
        return len(self.clips[clip])

    def create_batch(self, *clip_ids):
        return VideoBatch(clip_ids, self.index, self)
