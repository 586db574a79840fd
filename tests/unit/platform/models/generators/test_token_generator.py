"""Request grouping, full and LoRA fine-tuning, and export, for the local generators."""

from dataclasses import replace

import pytest
import torch

from support.generators import (
    configure_requests,
    create_request,
    generate_texts,
    get_shared_generator,
    get_tiny_model,
)
from vidray.models.generators import (
    GeneratorTrainingConfig,
    LoraSettings,
    load_generator,
    load_trainable_generator,
)
from vidray.models.layers.activation_checkpointing import enable_activation_checkpointing

MODEL_TYPES = ["blip", "florence", "smolvlm", "llava", "qwen2_5_vl"]
REQUESTS = configure_requests(
    [create_request("what colour is the video", 2), create_request("which clip", 3, 1)], beams=2
)
TARGETS = ["red", "blue"]


def load_generator_for_training(model_type, lora=None, precision="fp32"):
    generator = load_trainable_generator(get_tiny_model(model_type), precision).eval()
    generator.prepare_training(GeneratorTrainingConfig(lora=lora))
    return generator


def get_trainable_weights(generator):
    return {name: weight for name, weight in generator.named_parameters() if weight.requires_grad}


def test_generate_answers_applies_config_per_request():
    generator = get_shared_generator("blip")
    caption_request = create_request("what is shown", 2, 2, is_caption=True)
    choice_request = create_request("which colour", 2, 3, options=["red", "green"])
    requests = [
        REQUESTS[0],
        *configure_requests([caption_request, choice_request], beams=2),
        *configure_requests(REQUESTS[:1], fusion="fid", max_output_tokens=1),
        replace(REQUESTS[1], log_weights=REQUESTS[1].log_weights.numpy()),
    ]
    results = generator.generate_answers(requests)
    expected_texts = [generate_texts(generator, [request])[0] for request in requests]
    assert [result.text for result in results] == expected_texts
    assert [result.shares is None for result in results] == [False, False, False, True, False]


@pytest.mark.parametrize("model_type", ["blip", "florence", "llava"])
def test_max_input_tokens_truncates_question_only_in_loss(model_type):
    generator = get_shared_generator(model_type)
    requests = configure_requests(REQUESTS, fusion="mar", beams=2)
    limited_requests = configure_requests(REQUESTS, fusion="mar", beams=2, max_input_tokens=3)
    assert generator.generate_answers(limited_requests) == generator.generate_answers(requests)
    limited_loss = generator.compute_loss(limited_requests, TARGETS)
    assert limited_loss != generator.compute_loss(requests, TARGETS)


@pytest.mark.parametrize(
    ("token_limit", "expected_lengths"), [(None, [5, 40, 128]), (32, [5, 32, 32])]
)
def test_generation_exceeds_32_tokens_unless_limit_is_set(
    monkeypatch, token_limit, expected_lengths
):
    generator = get_shared_generator("blip")
    [end_token], word_token = generator.end_tokens, generator.text_tokenizer.encode_answer("red")[0]

    class CountdownDecoder:
        """Emits one word per token of the question, and then the end token."""

        def __init__(self, context):
            self.remaining_counts = context.mask[list(context.prompt_indices)].sum(dim=1) - 2

        @property
        def logits(self):
            tokens = torch.where(self.remaining_counts > 0, word_token, end_token)
            return 30.0 * torch.nn.functional.one_hot(tokens, word_token + 1)

        def append_tokens(self, rows, tokens):
            self.remaining_counts = self.remaining_counts[rows] - 1

    monkeypatch.setattr(generator, "start_decoding", CountdownDecoder)
    requests = [create_request("x " * word_count, 2) for word_count in (5, 40, 300)]
    requests = configure_requests(
        requests, max_output_tokens=token_limit, beams=1, no_repeat_ngram=0
    )
    assert [len(text.split()) for text in generate_texts(generator, requests)] == expected_lengths


def test_compute_loss_rejects_mixed_configs():
    requests = [REQUESTS[0], *configure_requests(REQUESTS[1:], fusion="fid")]
    with pytest.raises(ValueError, match="same config"):
        get_shared_generator("blip").compute_loss(requests, TARGETS)


def test_cache_statistics_count_frames_since_previous_call(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path))
    generator = load_generator(get_tiny_model("blip"))
    for expected_statistics in [(0, 5), (5, 0)]:
        generator.generate_answers(REQUESTS)
        assert generator.pop_cache_statistics() == expected_statistics
    generator.disable_cache()
    generator.generate_answers(REQUESTS)
    assert generator.pop_cache_statistics() == (0, 5)


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2, dropout=0.1)], ids=["full", "lora"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_bf16_backward_reaches_every_trainable_weight(model_type, lora):
    generator = load_generator_for_training(model_type, lora, "bf16").to(torch.bfloat16).train()
    frame_scores = torch.zeros(2, requires_grad=True)
    request = replace(create_request("what colour", 2), log_weights=frame_scores.log_softmax(0))
    requests = configure_requests([request, REQUESTS[1]], fusion="mar")
    generator.compute_loss(requests, TARGETS).backward()
    trainable_weights = get_trainable_weights(generator)
    assert [name for name, weight in trainable_weights.items() if weight.grad is None] == []
    assert all(weight.grad.isfinite().all() for weight in trainable_weights.values())
    assert frame_scores.grad.any()
    vision_tower = torch.nn.ModuleList(generator.get_vision_modules())
    assert bool(get_trainable_weights(vision_tower)) == (lora is None)
    assert all(("lora_" in name) == (lora is not None) for name in trainable_weights)


@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2)], ids=["full", "lora"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_training_lowers_loss_and_export_has_equal_loss(tmp_path, model_type, lora):
    generator = load_generator_for_training(model_type, lora)
    trainable_weights = get_trainable_weights(generator)
    optimizer = torch.optim.Adam(trainable_weights.values(), lr=2e-3)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(generator.compute_loss(REQUESTS, TARGETS))
        losses[-1].backward()
        optimizer.step()
    if lora:
        # `trainable_weights` includes BLIP's image key and value layers, whose `forward` is
        # never called.
        assert [name for name, weight in trainable_weights.items() if not weight.grad.any()] == []
    generator.save_pretrained(tmp_path)
    exported_generator = load_generator(str(tmp_path))
    with torch.inference_mode():
        final_loss = generator.compute_loss(REQUESTS, TARGETS)
        assert final_loss < losses[0] - 0.05
        torch.testing.assert_close(exported_generator.compute_loss(REQUESTS, TARGETS), final_loss)
    assert generate_texts(exported_generator, REQUESTS) == generate_texts(generator, REQUESTS)
    assert not any("lora" in name for name in exported_generator.state_dict())


@pytest.mark.parametrize("model_type", ["blip", "florence", "smolvlm"])
def test_activation_checkpointing_saves_fewer_tensors_with_equal_gradients(model_type):
    generator = load_generator_for_training(model_type).train()

    def compute_gradients(is_checkpointing):
        saved_tensors = []
        torch.manual_seed(0)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved_tensors.append(tensor) or tensor, lambda tensor: tensor
        )
        with hooks, enable_activation_checkpointing(is_checkpointing):
            loss = generator.compute_loss(REQUESTS, TARGETS)
        weights = list(get_trainable_weights(generator).values())
        return len(saved_tensors), torch.autograd.grad(loss, weights)

    baseline_tensor_count, expected_gradients = compute_gradients(False)
    tensor_count, gradients = compute_gradients(True)
    assert tensor_count < baseline_tensor_count
    torch.testing.assert_close(gradients, expected_gradients)
