"""The pre-training step, compared with the reference implementation."""

import io
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional

from support.reference_violet import MEAN, STD, ReferenceViolet
from support.violet import (
    IMAGE_STATISTICS,
    PRETRAINING_CAPTIONS,
    compute_batch_losses,
    create_masked_batch,
    create_pretraining_model,
    create_random_videos,
)
from vidray.errors import VidrayError


@pytest.fixture
def pretraining_model_factory(bert_directory, swin_directory):
    return partial(create_pretraining_model, bert_directory, {"sif": swin_directory})


def test_step_losses_and_gradients_equal_reference(pretraining_model_factory, swin_directory):
    model = pretraining_model_factory(side=224)
    reference_model, batch = ReferenceViolet(model), create_masked_batch(model)
    teacher = transformers.SwinModel.from_pretrained(swin_directory)
    actual = compute_batch_losses(model, batch)
    expected = reference_model.compute_losses(batch, teacher, IMAGE_STATISTICS.values())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    for losses in (actual, expected):
        sum(losses.values()).backward()
    for modules in (
        (model.network.backbone, reference_model.swin),
        (model.network.fusion, reference_model.bert.encoder),
    ):
        gradients = ([weight.grad for weight in module.parameters()] for module in modules)
        torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


def test_frame_order_loss_classifies_shuffled_frames(pretraining_model_factory):
    model = pretraining_model_factory(frames=4, targets="order", use_text=False)
    batch, network = create_masked_batch(model), model.network
    shuffle_mask, source_indices = batch.frame_shuffle
    pixels = torch.stack([clip[i] for clip, i in zip(batch.pixels, source_indices, strict=True)])
    tokens = network.encode_video((pixels / 255 - MEAN) / STD, shuffle_mask)
    states = network.fusion(tokens.flatten(1, 2), None).view(tokens.shape).mean(dim=2)
    logits = model.pretraining.heads["order"](states)[shuffle_mask][:, :4]
    expected = functional.cross_entropy(logits, source_indices[shuffle_mask])
    torch.testing.assert_close(compute_batch_losses(model, batch), {"order": expected})


def test_shuffled_frames_get_no_temporal_embedding(model_factory):
    shuffle_mask = torch.tensor([[True, False, True, False]])
    [tokens] = model_factory().network.video(torch.ones(1, 4, 2, 2, 64), shuffle_mask)
    assert torch.equal(tokens[0], tokens[2])
    assert not torch.equal(tokens[1], tokens[3])


@pytest.mark.parametrize("strategy", ["random", "blockwise", "attended"])
def test_masked_pixels_do_not_affect_student(pretraining_model_factory, strategy):
    model = pretraining_model_factory(targets="pixel", masking=strategy)
    batch = create_masked_batch(model)
    pixel_mask = batch.patch_mask.repeat_interleave(32, 2).repeat_interleave(32, 3)[..., None]

    def fuse_with_inverted_pixels(inversion_mask):
        pixels = torch.where(inversion_mask, 255 - batch.pixels, batch.pixels)
        outputs = model.pretraining.fuse_batch(model.network, replace(batch, pixels=pixels))
        return torch.cat([states.flatten() for states in outputs])

    original_states = fuse_with_inverted_pixels(torch.tensor(False))
    assert torch.equal(fuse_with_inverted_pixels(pixel_mask), original_states)
    assert not torch.allclose(fuse_with_inverted_pixels(~pixel_mask), original_states)


def test_negatives_exclude_captions_of_same_clip(pretraining_model_factory):
    model = pretraining_model_factory(targets=())
    batch = model.create_masked_batch(
        ["red", "green", "green", "blue"], create_random_videos(model.config, 0, 0, 1, 2)
    )
    rows = zip(batch.caption_indices, batch.candidate_mask, strict=True)
    candidate_indices = [set(indices[mask].tolist()) for indices, mask in rows]
    assert candidate_indices == [{0, 3}, {1, 3}, {0, 2, 3}, {0, 1, 2, 3}]
    assert batch.caption_indices[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("negative_count", [1, 2, 15])
def test_symmetric_matching_averages_both_directions(pretraining_model_factory, negative_count):
    model = pretraining_model_factory(targets=(), symmetric_matching=True, negatives=negative_count)
    batch = model.create_masked_batch(
        PRETRAINING_CAPTIONS, create_random_videos(model.config, 0, 0, 1, 2)
    )
    reference_model = ReferenceViolet(model)
    tokens, logits = reference_model.encode_video((batch.pixels / 255 - MEAN) / STD), {}
    for i, caption_indices in enumerate(batch.caption_indices.tolist()):
        # Rows 0 and 1 have the same clip, so neither is a negative of the other.
        for j in (j for j in caption_indices if {i, j} != {0, 1}):
            _, text_states = reference_model.fuse_inputs(
                tokens[[i]], batch.corrupted_texts.ids[[j]]
            )
            logits[i, j] = reference_model.matching_head(text_states[0, 0])[0] / 0.05
    loss_terms = [
        torch.stack([logit for pair, logit in logits.items() if pair[axis] == index]).logsumexp(0)
        - logits[index, index]
        for axis in (0, 1)
        for index in range(4)
    ]
    actual, expected = compute_batch_losses(model, batch)["vtm"], torch.stack(loss_terms).mean()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_loss_weights_multiply_named_losses(pretraining_model_factory):
    model = pretraining_model_factory(targets="pixel")
    batch = create_masked_batch(model)
    expected = compute_batch_losses(model, batch)
    expected |= {"mlm": 0.1 * expected["mlm"], "pixel": 3 * expected["pixel"]}
    model = pretraining_model_factory(targets="pixel", loss_weights={"mlm": 0.1, "pixel": 3})
    torch.testing.assert_close(compute_batch_losses(model, batch), expected)
    with pytest.raises(VidrayError, match=r"loss_weights\.words is not one of vtm, mlm"):
        pretraining_model_factory(loss_weights={"words": 1})


def test_single_image_batch_has_no_visual_or_matching_loss(pretraining_model_factory):
    model = pretraining_model_factory(frames=1, targets="pixel")
    losses = compute_batch_losses(model, create_masked_batch(model, 1, is_image_batch=True))
    assert list(losses) == ["vtm", "mlm"]
    assert losses["vtm"] == 0


def test_preview_shows_frames_masks_and_reconstruction(pretraining_model_factory):
    model = pretraining_model_factory(targets="pixel", masking="blockwise", video_ratio=0.5)
    videos = create_random_videos(model.config, 0)
    image = np.array(Image.open(io.BytesIO(model.render_masking_preview(["red"], videos))))
    panels = image.reshape(68, 3, 2, 68, 3)[:64, :, :, :64].transpose(1, 2, 0, 3, 4)
    frames, student_input, reconstruction = panels
    assert (frames == videos.crops.pixels[0]).all()
    assert (student_input != frames).any(axis=-1).mean() == pytest.approx(0.5, abs=0.01)
    assert (reconstruction != frames).any(axis=-1).mean() == pytest.approx(0.5, abs=0.01)
