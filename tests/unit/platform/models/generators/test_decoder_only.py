"""Chat models, compared with transformers' own forward pass and beam search."""

import json
from dataclasses import replace

import pytest
import torch

from support.frames import create_random_jpegs
from support.generators import (
    CHAT_MODELS,
    configure_requests,
    create_request,
    create_tiny_chat_model,
    generate_texts,
    get_shared_generator,
)
from vidray.errors import ModelError
from vidray.models.generators import causal_decoder, load_generator, resolve_fusion
from vidray.models.generators.chat_prompt import build_user_message
from vidray.models.inputs.transforms import open_jpeg
from vidray.schema import Prompt


@pytest.fixture(autouse=True)
def small_prefill_batches(monkeypatch):
    """Limit `CPU_BATCH_TOKENS` to two or three prompts per prefill batch.

    This tests padding and cache concatenation.
    """
    monkeypatch.setattr(causal_decoder, "CPU_BATCH_TOKENS", 450)


def create_mixed_requests(options=(), **config_options):
    """Return three requests with `options`, differing in prompt length, frame count and size."""
    portrait_jpegs = create_random_jpegs(2, 2, size=(24, 48))
    requests = [
        create_request("what colour is the car?", 3, 0, options),
        replace(create_request("why?", 2, 2, options), jpegs=portrait_jpegs),
        create_request("who", 1, 1, options),
    ]
    return configure_requests(requests, **config_options)


def build_reference_inputs(generator, request, frame_index=None, reply=None):
    """Return transformers' inputs for all timestamped frames, or for the frame at `frame_index`."""
    jpegs = request.jpegs if frame_index is None else [request.jpegs[frame_index]]
    seconds = request.seconds if frame_index is None else None
    image_parts = [{"type": "image", "image": open_jpeg(jpeg)} for jpeg in jpegs]
    messages = [build_user_message(request.prompt, seconds, image_parts)]
    if reply is not None:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    return generator.processor.apply_chat_template(
        messages,
        add_generation_prompt=reply is None,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=dict(generator.image_options),
    )


def compute_reference_likelihood(generator, request, reply):
    """Return the mean log-probability of the tokens that the chat template gives `reply`."""
    is_early_fusion = request.config.fusion == "early"
    weighted_frames = [(None, 1.0)] if is_early_fusion else enumerate(request.log_weights.exp())
    token_probabilities = 0
    for frame_index, weight in weighted_frames:
        prompt_inputs = build_reference_inputs(generator, request, frame_index)
        prompt_length = prompt_inputs["input_ids"].shape[1]
        inputs = build_reference_inputs(generator, request, frame_index, reply)
        probabilities = generator.model(**inputs).logits[0, prompt_length - 1 : -1].softmax(-1)
        reply_tokens = inputs["input_ids"][0, prompt_length:, None]
        token_probabilities = token_probabilities + weight * probabilities.gather(1, reply_tokens)
    return token_probabilities.log().mean()


@pytest.mark.parametrize("fusion", ["early", "mar"])
@pytest.mark.parametrize("model_type", CHAT_MODELS)
def test_loss_and_gradients_match_transformers(model_type, fusion):
    generator = get_shared_generator(model_type)
    requests = create_mixed_requests(fusion=fusion, label_smoothing=0.0)
    targets = ["red", "a b", "x"]
    weights = [generator.model.get_input_embeddings().weight]
    weights.append(next(generator.get_vision_modules()[0].parameters()))
    loss = generator.compute_loss(requests, targets)
    request_target_pairs = zip(requests, targets, strict=True)
    expected_loss = (
        -sum(compute_reference_likelihood(generator, *pair) for pair in request_target_pairs) / 3
    )
    torch.testing.assert_close(loss, expected_loss)
    gradients = torch.autograd.grad(loss, weights)
    expected_gradients = torch.autograd.grad(expected_loss, weights)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model_type", CHAT_MODELS)
@torch.inference_mode()
def test_batched_beam_search_matches_transformers(model_type, monkeypatch):
    generator = get_shared_generator(model_type)
    monkeypatch.setattr(generator.text_tokenizer, "decode_tokens", list)
    requests = create_mixed_requests(beams=3, no_repeat_ngram=0)
    for request, tokens in zip(requests, generate_texts(generator, requests), strict=True):
        inputs = build_reference_inputs(generator, request)
        expected_tokens = generator.model.generate(
            **inputs,
            num_beams=3,
            max_new_tokens=6,
            length_penalty=0.0,
            eos_token_id=generator.end_tokens,
        )[0, inputs["input_ids"].shape[1] :].tolist()
        assert tokens == [token for token in expected_tokens if token not in generator.end_tokens]


@pytest.mark.parametrize("model_type", ["smolvlm", "qwen2_5_vl"])
@torch.inference_mode()
def test_cached_decoding_handles_repeated_reordered_and_dropped_rows(model_type):
    generator, requests = get_shared_generator(model_type), create_mixed_requests()
    features = [generator.encode_images(request.jpegs) for request in requests]
    context = generator.encode_per_frame(requests, features)
    decoder = generator.start_decoding(context)
    context_rows, prefixes = torch.arange(6), torch.zeros(6, 0, dtype=torch.long)
    torch.manual_seed(0)
    for row_indices in ([0, 0, 0, 1, 2, 3, 4, 5, 5], [8, 2, 2, 0, 7, 5], [3, 1, 4], [2]):
        row_indices, tokens = torch.tensor(row_indices), torch.randint(20, 200, (len(row_indices),))
        decoder.append_tokens(row_indices, tokens)
        context_rows = context_rows[row_indices]
        prefixes = torch.cat([prefixes[row_indices], tokens[:, None]], dim=1)
        for context_row, prefix, logits in zip(context_rows, prefixes, decoder.logits, strict=True):
            expected_logits = generator.compute_teacher_forced_logits(
                context.select_rows(context_row[None]), torch.tensor([[*prefix, 0]])
            )
            torch.testing.assert_close(logits, expected_logits[0, -1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fusion", ["early", "mar"])
@torch.inference_mode()
def test_multiple_choice_selects_most_probable_option(fusion):
    generator, options = get_shared_generator("qwen2_vl"), ["red", "a long one", "7", "Blue"]
    requests = create_mixed_requests(options, fusion=fusion)
    for request, result in zip(requests, generator.generate_answers(requests), strict=True):
        scores = [compute_reference_likelihood(generator, request, option) for option in options]
        assert result.text == options[torch.stack(scores).argmax()]
        assert (result.shares is not None) == (fusion == "mar")


@pytest.mark.parametrize("model_type", ["smolvlm", "llava", "qwen2_vl"])
def test_tokenizer_treats_special_tokens_in_question_as_text(model_type):
    generator = get_shared_generator(model_type)
    tokenizer, chat_tokenizer = generator.processor.tokenizer, generator.text_tokenizer
    special_tokens = set(tokenizer.added_tokens_decoder)
    text = " ".join(tokenizer.convert_ids_to_tokens(sorted(special_tokens)))
    plain_tokens = chat_tokenizer.encode_prompt(Prompt("?", ["?"]), [0.0], None)
    tokens = chat_tokenizer.encode_prompt(Prompt(text, [text]), [0.0], None)
    expected_tokens = [token for token in plain_tokens if token in special_tokens]
    assert [token for token in tokens if token in special_tokens] == expected_tokens
    assert tokenizer.decode(tokens).count(text) == 2
    assert not special_tokens & set(chat_tokenizer.encode_answer(text))
    assert len(generator.generate_answers(configure_requests([create_request(text, 2)]))) == 1


def test_input_limit_truncates_only_question():
    chat_tokenizer = get_shared_generator("llava").text_tokenizer

    def encode_question(text, max_input_tokens):
        prompt = Prompt(text, ["first", "second", "third"])
        return chat_tokenizer.encode_prompt(prompt, [3.0, 75.5], max_input_tokens)

    assert encode_question("what is it", 4) == encode_question("what", None)
    assert encode_question("what is it", 10) == encode_question("what is it", None)
    assert "01:15:<image>" in chat_tokenizer.tokenizer.decode(encode_question("what is it", 4))


@pytest.mark.parametrize("model_type", ["mllama", "qwen3_vl", "gemma3", "paligemma", "llava_next"])
def test_load_rejects_unsupported_architecture_before_reading_weights(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ModelError, match=f"built on {model_type}.*serve it"):
        load_generator(str(tmp_path))


def test_load_rejects_unsupported_language_model(tmp_path):
    config = {"model_type": "llava", "text_config": {"model_type": "gemma2"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="built on gemma2"):
        load_generator(str(tmp_path))


@pytest.mark.parametrize("config_key", ["sliding_window", "max_position_embeddings"])
def test_generator_rejects_sequence_beyond_context_length(tmp_path, config_key):
    generator = load_generator(create_tiny_chat_model(tmp_path, "llava", **{config_key: 160}))
    requests = configure_requests([create_request("who", 1), create_request("who", 3)])
    generator.generate_answers(requests[:1])
    with pytest.raises(ModelError, match=r"at most 160\. Use fewer frames"):
        generator.generate_answers(requests[1:])
    with pytest.raises(ModelError, match=r"40 tokens, and .* can write at most"):
        generator.compute_loss(configure_requests(requests[:1], max_output_tokens=40), ["x" * 40])


def test_generator_rejects_fusion_in_decoder():
    generator = get_shared_generator("llava")
    with pytest.raises(ModelError, match="Use early or mar"):
        resolve_fusion(generator.name, "fid")
    with pytest.raises(ModelError, match="Use early or mar"):
        generator.generate_answers(create_mixed_requests(fusion="fid"))
