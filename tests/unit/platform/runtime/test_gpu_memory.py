"""Inference on a device whose memory holds only part of a batch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.frames import InMemoryFrameSource, create_random_jpegs
from vidray.errors import ModelError
from vidray.inference.answering import answer_prompts
from vidray.models.encoders import load_encoder
from vidray.models.sevit.config import SevitConfig
from vidray.models.sevit.model import Sevit
from vidray.runtime.gpu_memory import map_batches_with_halving
from vidray.schema import Prompt

CUDA_ERROR_MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 7.79 GiB of "
    "which 1.50 GiB is free. If reserved but unallocated memory is large try setting ..."
)


def check_capacity(row_count, capacity):
    if row_count > capacity:
        raise torch.OutOfMemoryError(CUDA_ERROR_MESSAGE)


def limit_batch_size(module, capacity):
    module.register_forward_pre_hook(lambda _, inputs: check_capacity(len(inputs[0]), capacity))


@given(st.lists(st.integers(), max_size=40), st.integers(1, 50), st.integers(1, 50))
def test_batch_halving_processes_each_item_once_in_order(items, batch_size, capacity):
    def copy_batch(batch):
        check_capacity(len(batch), capacity)
        return batch

    batches = list(map_batches_with_halving(copy_batch, items, batch_size))
    assert [item for batch in batches for item in batch] == items
    assert all(2 * len(batch) >= min(batch_size, capacity) for batch in batches[:-1])


def test_embedding_halves_batch_and_gives_same_vectors(clip_directory):
    encoder, jpegs = load_encoder(clip_directory), create_random_jpegs(7)
    expected_vectors = encoder.embed_images(jpegs)
    limit_batch_size(encoder.image_tower.visual.conv1, 1)
    np.testing.assert_allclose(encoder.embed_images(jpegs), expected_vectors, atol=1e-3)
    limit_batch_size(encoder.image_tower.visual.conv1, 0)
    with pytest.raises(ModelError, match=r"embedding one frame.*1\.50 GiB is free\)$"):
        encoder.embed_images(jpegs)


def test_answering_halves_batch_and_gives_same_answers(blip_directory, clip_directory):
    config = SevitConfig(
        generator=blip_directory, retriever=clip_directory, test_k=2, beams=1, max_output_tokens=3
    )
    model = Sevit(config)
    jpegs_by_clip = {str(seed): create_random_jpegs(3, seed) for seed in range(5)}
    video_batch = InMemoryFrameSource(load_encoder(clip_directory), jpegs_by_clip).create_batch(
        *jpegs_by_clip
    )
    prompts = [Prompt(f"what {word}") for word in ("is", "colour", "video", "clip", "screen")]
    expected_texts = [answer.text for answer in answer_prompts(model, prompts, video_batch, config)]
    output_layer = model.generator.model.text_decoder.cls
    limit_batch_size(output_layer, 2 * config.test_k)
    assert [
        answer.text for answer in answer_prompts(model, prompts, video_batch, config)
    ] == expected_texts
    limit_batch_size(output_layer, 1)
    with pytest.raises(ModelError, match="Lower k"):
        answer_prompts(model, prompts, video_batch, config)
