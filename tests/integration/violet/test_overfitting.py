"""Every VIOLETv2 task and pre-training target can overfit a tiny batch."""

import numpy as np
import pytest
import torch

from support.violet import (
    RandomFrameSource,
    compute_batch_losses,
    create_masked_batch,
    create_pretraining_model,
    create_random_videos,
    create_tiny_violet,
    generate_answers,
)
from vidray.models.violet.config import TARGETS
from vidray.schema import CAPTION_PROMPT, Prompt

COLORS = ["red", "green", "blue"]
CAPTIONS = ["a red screen", "the clip is green", "blue"]
ANSWER_FORMATS = {
    "open": ({}, Prompt("what colour is this?"), COLORS),
    "blank": ({}, Prompt("a _____ screen"), COLORS),
    "digits": ({"choice": "digits"}, Prompt("which?", COLORS), COLORS),
    "matching": ({}, Prompt("which?", COLORS), COLORS),
    "caption": ({}, CAPTION_PROMPT, CAPTIONS),
}


def cache_backbone_output(model):
    """Freeze and memoize the backbone of `model`, which otherwise dominates the step time."""
    compute_features, feature_cache = torch.no_grad()(model.network.backbone.forward), {}

    def get_features(pixels):
        if (key := pixels.numpy().tobytes()) not in feature_cache:
            feature_cache[key] = compute_features(pixels)
        return feature_cache[key]

    model.network.backbone.forward = get_features


def train_model(model, compute_loss, step_count, learning_rate=3e-3):
    cache_backbone_output(model)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


@pytest.mark.parametrize("format_name", ANSWER_FORMATS)
def test_answer_format_overfits_tiny_batch(bert_directory, format_name):
    config_overrides, prompt, targets = ANSWER_FORMATS[format_name]
    model = create_tiny_violet(
        bert_directory, side=32, frames=1, max_output_tokens=8, **config_overrides
    )
    repeat_count = 6 if format_name == "caption" else 1
    clip_seeds, targets = [0, 1, 2] * repeat_count, targets * repeat_count
    videos, prompts = create_random_videos(model.config, *clip_seeds), [prompt] * len(targets)
    train_model(
        model, lambda: model.compute_loss(prompts, videos, targets, 0), 40 + 20 * repeat_count
    )
    assert [answer.text for answer in generate_answers(model, prompts, clip_seeds)] == targets


def test_retrieval_overfits_tiny_batch(bert_directory):
    model = create_tiny_violet(bert_directory, side=32, frames=1)
    videos, pair_mask = create_random_videos(model.config, 0, 1, 2), np.ones((3, 3), bool)
    train_model(model, lambda: model.compute_retrieval_loss(CAPTIONS, videos), 60)
    scores = model.score_clips(
        CAPTIONS, RandomFrameSource(), videos.clip_ids, pair_mask, model.config
    )
    assert scores.argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("target_name", [*TARGETS, "order"])
def test_target_overfits_tiny_batch(bert_directory, teacher_directories, target_name):
    model = create_pretraining_model(
        bert_directory, teacher_directories, targets=target_name, video_ratio=0.5
    )
    batch = create_masked_batch(model, 2)
    for target in model.pretraining.targets.values():
        with torch.no_grad():
            labels = target.compute_values(batch.pixels)
        if labels.is_floating_point():
            # Normalize: a random teacher's output is too large or too small to fit in 120 steps.
            labels = labels / labels.abs().mean()
        target.compute_values = lambda pixels, labels=labels: labels
    initial_losses = compute_batch_losses(model, batch)
    train_model(model, lambda: sum(compute_batch_losses(model, batch).values()), 120, 4e-3)
    final_losses = compute_batch_losses(model, batch)
    assert list(final_losses) == ["vtm", "mlm", target_name]
    loss_ratios = {key: (final_losses[key] / initial_losses[key]).item() for key in final_losses}
    assert max(loss_ratios.values()) < 0.5, loss_ratios
