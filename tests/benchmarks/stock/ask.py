"""Answers with decord, open_clip and transformers in fp32: `VIDEO QUESTION SETTINGS VECTORS`.

The frames' vectors are saved in the file VECTORS, or read from it if it exists.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from decord import VideoReader
from PIL import Image

from support.reference_sevit import ReferenceSevit, embed_reference_images, load_reference_clip

FRAMES_PER_READ = 64
BATCH_SIZE = 8


def main(video_path, question, settings_json, vectors_file):
    config = SimpleNamespace(**json.loads(settings_json))
    torch.set_num_threads(config.threads)
    reader = VideoReader(video_path, num_threads=config.threads)
    frame_rate = reader.get_avg_fps()
    frame_indices = np.arange(frame_rate / 2, len(reader), frame_rate).astype(int)

    def read_images(slot_indices):
        return list(
            map(Image.fromarray, reader.get_batch(frame_indices[slot_indices].tolist()).asnumpy())
        )

    clip_model, transform = load_reference_clip(config.retriever)
    clip_model.to(config.device)
    if Path(vectors_file).exists():
        frame_vectors = np.load(vectors_file)
    else:
        index_batches = torch.arange(len(frame_indices)).split(FRAMES_PER_READ)
        frame_vectors = np.concatenate(
            [
                embed_reference_images(
                    clip_model, transform, read_images(index_batch.tolist()), BATCH_SIZE
                )
                for index_batch in index_batches
            ]
        )
        np.save(vectors_file, frame_vectors)
    model = ReferenceSevit(
        clip_model, config, torch.float32, generic_questions=config.generic_questions
    )
    [answer], [evidence_slots] = (
        model.to(config.device).eval().generate_answers([question], [(frame_vectors, read_images)])
    )
    print(json.dumps({"answer": answer, "slots": evidence_slots, "frames": len(frame_vectors)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
