"""VIOLETv2's downstream tasks, compared with naive computations on the reference model."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

from support.reference_violet import MEAN, STD, ReferenceViolet
from support.violet import RandomFrameSource, create_random_videos, generate_answers
from vidray.errors import VidrayError
from vidray.models.export import export_model, read_spec
from vidray.models.inputs.crops import compute_strided_indices, crop_jpeg
from vidray.models.violet.answer_formats import CaptionFormat
from vidray.models.violet.model import Violet
from vidray.schema import CAPTION_PROMPT, FrameSettings, Prompt

COLORS = ["red", "green", "blue"]
CAPTIONS = ["a red screen", "the clip is green", "blue"]


def encode_text(model, text):
    return model.tokenizer.bert_tokenizer(text, return_tensors="pt").input_ids


def encode_videos(model, videos):
    """Return the tokens [clips, tokens, width] of `videos`, which test_pretraining.py verifies."""
    return model.network.encode_crops(videos.crops.pixels).flatten(1, 2)


def compute_reference_score(model, reference_model, clip_tokens, text):
    _, text_states = reference_model.fuse_inputs(clip_tokens[None], encode_text(model, text))
    return reference_model.matching_head(text_states[0, 0])[0]


def compute_reference_logits(model, reference_model, clip_tokens, text):
    """Return the logits of a [MASK] appended to `text`."""
    _, text_states = reference_model.fuse_inputs(
        clip_tokens[None], encode_text(model, f"{text} [MASK]")
    )
    return reference_model.mlm_head(text_states[0, -2])


@torch.no_grad()
def test_open_question_loss_skips_multi_token_answers(model_factory):
    model = model_factory()
    reference_model, videos = ReferenceViolet(model), create_random_videos(model.config, 0, 1, 2)
    questions, targets = ["what colour?", "which?", "what is in the video?"], ["red", "a b", "Blue"]
    logits = torch.stack(
        [
            compute_reference_logits(model, reference_model, clip_tokens, f"{question} answer:")
            for clip_tokens, question in zip(encode_videos(model, videos), questions, strict=True)
        ]
    )
    expected_loss = functional.cross_entropy(logits[::2], encode_text(model, "red blue")[0, 1:3])
    prompts = list(map(Prompt, questions))
    torch.testing.assert_close(model.compute_loss(prompts, videos, targets, 0), expected_loss)
    # The ids below 5 are special tokens.
    expected_ids = (logits[:, 5:].argmax(1) + 5).tolist()
    expected_tokens = model.tokenizer.bert_tokenizer.convert_ids_to_tokens(expected_ids)
    answers = generate_answers(model, prompts, range(3))
    assert [answer.text for answer in answers] == [token.lstrip("#") for token in expected_tokens]


@pytest.mark.parametrize("choice", ["matching", "digits"])
@torch.no_grad()
def test_multiple_choice_equals_reference(model_factory, choice):
    model = model_factory(choice=choice)
    reference_model, videos = ReferenceViolet(model), create_random_videos(model.config, 0, 1)
    prompts, targets = [Prompt("which?", COLORS), Prompt("what?", COLORS[1:])], ["blue", "green"]
    losses, expected_answers = [], []
    samples = zip(encode_videos(model, videos), prompts, targets, strict=True)
    for clip_tokens, prompt, target in samples:
        if choice == "matching":
            texts = [f"{prompt.text} [SEP] {option}" for option in prompt.options]
            scores = [
                compute_reference_score(model, reference_model, clip_tokens, text) for text in texts
            ]
            log_probabilities = torch.stack(scores).log_softmax(0)
        else:
            suffix = "".join(f" [SEP] option {i}: {text}" for i, text in enumerate(prompt.options))
            logits = compute_reference_logits(
                model, reference_model, clip_tokens, prompt.text + suffix
            )
            digit_ids = encode_text(model, "0 1 2")[0, 1 : 1 + len(prompt.options)]
            log_probabilities = logits.log_softmax(0)[digit_ids]
        losses.append(-log_probabilities[prompt.options.index(target)])
        expected_answers.append(prompt.options[log_probabilities.argmax()])
    torch.testing.assert_close(
        model.compute_loss(prompts, videos, targets, 0), torch.stack(losses).mean()
    )
    assert [answer.text for answer in generate_answers(model, prompts, [0, 1])] == expected_answers


@torch.no_grad()
def test_retrieval_loss_and_scores_equal_reference(model_factory):
    model = model_factory()
    reference_model, videos = ReferenceViolet(model), create_random_videos(model.config, 0, 1, 2)
    scores = torch.tensor(
        [
            [
                compute_reference_score(model, reference_model, clip_tokens, text)
                for text in CAPTIONS
            ]
            for clip_tokens in encode_videos(model, videos)
        ]
    )
    expected = sum(functional.cross_entropy(x / 0.05, torch.arange(3)) for x in (scores, scores.T))
    loss = model.compute_retrieval_loss(CAPTIONS, videos)
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=0)
    pair_mask = ~np.eye(3, dtype=bool)
    actual = model.score_clips(
        CAPTIONS, RandomFrameSource(), videos.clip_ids, pair_mask, model.config
    )
    np.testing.assert_allclose(actual, scores.T.numpy() * pair_mask, atol=1e-5)


@torch.no_grad()
def test_score_clips_averages_samplings_with_average_clips(model_factory):
    model, frame_source = model_factory(), RandomFrameSource()
    jpegs, samplings = frame_source.frames("0", "count").jpegs, compute_strided_indices(32, 5)
    pixels = np.array([[crop_jpeg(jpegs[i], 64) for i in indices] for indices in samplings])
    tokens = model.network.encode_video((torch.from_numpy(pixels) / 255 - MEAN) / STD)
    clip_tokens = sum(tokens).flatten(0, 1) / 7
    expected = float(compute_reference_score(model, ReferenceViolet(model), clip_tokens, "red"))
    default_score, averaged_score = (
        model.score_clips(["red"], frame_source, ["0"], np.ones((1, 1), bool), config).item()
        for config in (model.config, model.config.with_overrides(frames=5, average_clips=True))
    )
    assert averaged_score == pytest.approx(expected, abs=1e-5)
    assert default_score != pytest.approx(expected, abs=1e-5)


def test_score_clips_caches_video_tokens_until_eviction(model_factory):
    model, backbone_calls = model_factory(), []
    model.network.backbone.register_forward_hook(lambda *_: backbone_calls.append(1))
    arguments = ["red"], RandomFrameSource(), ["0", "1"], np.ones((1, 2), bool), model.config
    expected = model.score_clips(*arguments)
    model.evict_clips({"1"})
    np.testing.assert_array_equal(model.score_clips(*arguments), expected)
    assert len(backbone_calls) == 3


def test_generate_answers_uses_frame_count_of_request(model_factory):
    model = model_factory()
    [answer] = generate_answers(
        model, [Prompt("what?")], [0], model.config.apply_request_options(k=4)
    )
    assert (len(answer.evidence), model.config.frames) == (4, 2)


def test_caption_states_do_not_depend_on_later_tokens(model_factory):
    model, clip_tokens = model_factory(), torch.randn(1, 2, 5, 32)
    caption_format = CaptionFormat(model.network, model.tokenizer, model.config, clip_tokens, [])
    screen_states, clip_states = (
        caption_format.fuse_causally(caption_format.cache_video(), token_ids, 0, None)[0]
        for token_ids in (encode_text(model, "a red screen"), encode_text(model, "a red clip"))
    )
    assert torch.equal(screen_states[:3], clip_states[:3])
    assert not torch.allclose(screen_states[4], clip_states[4])


@torch.no_grad()
def test_cached_captioning_equals_uncached_reference(model_factory):
    model, prompts = model_factory(), [CAPTION_PROMPT] * 3
    reference_model, videos = ReferenceViolet(model), create_random_videos(model.config, 0, 1, 2)
    video_tokens, tokenizer = encode_videos(model, videos), model.tokenizer
    for clip_tokens, answer in zip(
        video_tokens, generate_answers(model, prompts, range(3)), strict=True
    ):
        token_ids = [tokenizer.cls_id]
        while len(token_ids) < 8 and token_ids[-1] != tokenizer.sep_id:
            input_ids = torch.tensor([[*token_ids, tokenizer.mask_id]])
            _, states = reference_model.fuse_inputs(clip_tokens[None], input_ids, is_causal=True)
            logits = reference_model.mlm_head(states[0, -1])
            allowed_ids = [tokenizer.sep_id, *range(5, len(logits))]
            token_ids.append(max(allowed_ids, key=logits.__getitem__))
        assert answer.text == tokenizer.decode_tokens(token_ids)

    token_batch = tokenizer.encode_captions(CAPTIONS, None)
    torch.manual_seed(3)
    mask = token_batch.attention_mask & (torch.rand(token_batch.ids.shape) < 0.15)
    input_ids = token_batch.ids.masked_fill(mask, tokenizer.mask_id)
    _, states = reference_model.fuse_inputs(video_tokens, input_ids, is_causal=True)
    expected_loss = functional.cross_entropy(
        reference_model.mlm_head(states[mask]), token_batch.ids[mask]
    )
    torch.manual_seed(3)
    torch.testing.assert_close(model.compute_loss(prompts, videos, CAPTIONS, 0), expected_loss)


def test_mixed_batch_encodes_each_clip_once_and_equals_single_answers(model_factory):
    model = model_factory()
    prompts = [Prompt("what colour is this?"), Prompt("a _____ screen")]
    prompts += [Prompt("which?", COLORS), Prompt("which?", COLORS), CAPTION_PROMPT]
    clip_seeds = [0, 1, 0, 1, 0]
    single_answers = [
        generate_answers(model, [prompt], [seed])[0]
        for prompt, seed in zip(prompts, clip_seeds, strict=True)
    ]
    batch_sizes = []
    model.network.backbone.register_forward_hook(lambda _, x, y: batch_sizes.append(len(y)))
    batch_answers = generate_answers(model, prompts, clip_seeds)
    assert batch_sizes == [2]
    for actual, expected in zip(batch_answers, single_answers, strict=True):
        assert actual.text == expected.text
        scores = [frame.score for frame in actual.evidence]
        assert scores == pytest.approx([frame.score for frame in expected.evidence])
        assert sum(scores) == pytest.approx(1)
        assert sorted(frame.seconds for frame in actual.evidence) == [0, 7.75]


def test_model_rejects_unsupported_option_and_overlong_text(model_factory):
    model = model_factory()
    with pytest.raises(VidrayError, match="fusion does not apply"):
        model.config.apply_request_options(fusion="mar")
    with pytest.raises(VidrayError, match="the limit is 512"):
        generate_answers(model, [Prompt("? " * 600)], [0])


def test_dropout_setting_does_not_affect_backbone(model_factory):
    modules = model_factory(dropout=0.3).network.named_modules()
    dropout_rates = {
        ("backbone" in name, m.p) for name, m in modules if isinstance(m, torch.nn.Dropout)
    }
    assert dropout_rates == {(True, 0), (False, 0.3)}


@pytest.mark.parametrize("choice", ["matching", "digits"])
def test_mixed_batch_loss_is_mean_of_single_sample_losses(model_factory, choice):
    model = model_factory(choice=choice)
    prompts = [Prompt("what?"), Prompt("which?", COLORS), Prompt("a _____ screen")]
    prompts.append(Prompt("which?", ["a red screen", "a blue screen"]))
    targets = ["red", "green", "blue", "a blue screen"]
    single_losses = [
        model.compute_loss([prompt], create_random_videos(model.config, seed), [target], 0)
        for seed, (prompt, target) in enumerate(zip(prompts, targets, strict=True))
    ]
    actual = model.compute_loss(prompts, create_random_videos(model.config, 0, 1, 2, 3), targets, 0)
    torch.testing.assert_close(actual, torch.stack(single_losses).mean())


@pytest.mark.parametrize("has_separator_key", [True, False])
def test_export_preserves_option_separator_setting(model_factory, tmp_path, has_separator_key):
    model = model_factory()
    model.network.untrained_heads.clear()
    export_model(model, FrameSettings(), tmp_path)
    if not has_separator_key:
        description = json.loads((tmp_path / "vidray.json").read_text())
        del description["model"]["option_separator"]
        description["settings_checksum"] = None
        (tmp_path / "vidray.json").write_text(json.dumps(description))
    loaded_model, input_ids = Violet(read_spec(tmp_path).config), []
    loaded_model.network.text.register_forward_pre_hook(lambda _, args: input_ids.append(args[0]))
    generate_answers(loaded_model, [Prompt("which?", COLORS)], [0])
    expected_text = "which? [SEP] red" if has_separator_key else "which? red"
    assert input_ids[0][0].tolist() == encode_text(model, expected_text)[0].tolist()
