"""The statistics of the pre-training masks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vidray.models.violet import masking
from vidray.models.violet.config import PretrainingSettings
from vidray.models.violet.tokenization import TaskTokenizer


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@settings(max_examples=30)
@given(st.integers(1, 6), st.integers(1, 7), st.floats(0.05, 0.95))
def test_block_mask_covers_requested_ratio(frame_count, grid_size, ratio):
    mask = masking.draw_block_mask(3, (frame_count, grid_size, grid_size), ratio)
    expected_count = max(1, round(ratio * frame_count * grid_size**2))
    assert mask.flatten(1).sum(dim=1).tolist() == [expected_count] * 3


def test_block_mask_covers_adjacent_patches():
    mask = masking.draw_block_mask(200, (4, 7, 7), 0.3)
    for axis in (1, 2, 3):
        adjacent_pairs = mask.unfold(axis, 2, 1)
        assert adjacent_pairs.all(dim=-1).sum() / adjacent_pairs[..., 0].sum() > 0.5


def test_weighted_mask_is_proportional_to_weights():
    weights = torch.tensor([1.0, 3.0, 0.0, 4.0, 2.0]).expand(8000, -1)
    frequencies = masking.draw_weighted_mask(weights, 0.25).float().mean(dim=0)
    assert frequencies.tolist() == pytest.approx([0.1, 0.3, 0, 0.4, 0.2], abs=0.02)


@pytest.mark.parametrize(
    "strategies", ["random", "blockwise", "attended", ("blockwise", "attended")]
)
def test_draw_masks_matches_video_and_text_ratios(strategies):
    is_maskable = (torch.arange(12) < 9).expand(600, -1)
    patch_mask, token_mask = masking.draw_masks(
        PretrainingSettings(masking=strategies),
        (4, 7, 7),
        is_maskable,
        lambda row_indices: (torch.rand(len(row_indices), 196), torch.rand(len(row_indices), 12)),
    )
    assert float(patch_mask.float().mean()) == pytest.approx(0.3, abs=0.01)
    assert float(token_mask[is_maskable].float().mean()) == pytest.approx(0.15, abs=0.015)
    assert not token_mask[~is_maskable].any()


def test_corrupt_tokens_follows_80_10_10_rule(bert_directory):
    tokenizer = TaskTokenizer(bert_directory)
    token_batch = tokenizer.encode_captions(["what colour is the video", "red"] * 2000, None)
    mask = masking.find_maskable_tokens(token_batch, tokenizer)
    assert mask[:2].sum(dim=1).tolist() == [5, 1]
    corrupted_ids = masking.corrupt_tokens(token_batch, mask, tokenizer).ids
    assert torch.equal(corrupted_ids[~mask], token_batch.ids[~mask])
    assert float((corrupted_ids == tokenizer.mask_id)[mask].float().mean()) == pytest.approx(
        0.8, abs=0.015
    )
    assert float((corrupted_ids == token_batch.ids)[mask].float().mean()) == pytest.approx(
        0.1, abs=0.015
    )


def test_frame_shuffle_moves_only_masked_frames():
    mask, source_indices = masking.draw_frame_shuffle(500, 4, 0.3)
    identity_order = torch.arange(4).expand(500, -1)
    assert torch.equal(source_indices.sort(dim=1).values, identity_order)
    is_moved = source_indices != identity_order
    assert not is_moved[~mask].any()
    assert float(is_moved[mask].float().mean()) == pytest.approx(0.5, abs=0.07)
