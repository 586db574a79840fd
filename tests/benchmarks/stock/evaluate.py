"""Answers questions in batches with stock modules: `EXAMPLES SETTINGS`.

EXAMPLES is a pickle of each question with its clip's vectors and JPEGs.
"""

import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from support.reference_sevit import ReferenceSevit, decode_jpegs, load_reference_clip

BATCH_SIZE = 4


def main(examples_path, settings_json):
    config = SimpleNamespace(**json.loads(settings_json))
    torch.set_num_threads(config.threads)
    clip_model, dtype = load_reference_clip(config.retriever)[0], getattr(torch, config.dtype)
    model = ReferenceSevit(clip_model, config, dtype, generic_questions=config.generic_questions)
    model.to(config.device).eval()
    examples, answers = pickle.loads(Path(examples_path).read_bytes()), []
    for offset in range(0, len(examples), BATCH_SIZE):
        batch = examples[offset : offset + BATCH_SIZE]
        clips = [
            (vectors, lambda indices, jpegs=jpegs: decode_jpegs(jpegs[index] for index in indices))
            for _, vectors, jpegs in batch
        ]
        answers += model.generate_answers([question for question, *_ in batch], clips)[0]
    print(json.dumps({"answers": answers, "dtype": config.dtype}))


if __name__ == "__main__":
    main(*sys.argv[1:])
