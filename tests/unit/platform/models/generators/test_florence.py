"""Florence-2, compared with transformers' own forward pass and beam search."""

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

from support.generators import (
    configure_requests,
    create_request,
    generate_texts,
    get_shared_generator,
)
from vidray.errors import ModelError
from vidray.models.inputs.transforms import open_jpeg

START_TOKEN, BOS_TOKEN, END_TOKEN = 2, 0, 2
REQUESTS = [
    create_request("what colour is the car?", 3),
    create_request("who", 1, 1),
    create_request("<OCR>", 2, 2),
]


@pytest.fixture
def generator():
    with torch.inference_mode():
        yield get_shared_generator("florence")


def build_reference_inputs(generator, text, jpegs):
    images = [open_jpeg(jpeg) for jpeg in jpegs]
    return generator.processor(images=images, text=[text] * len(images), return_tensors="pt")


def compute_reference_encoding(generator, request):
    """Return the concatenation of the encoder's outputs for the frames of `request`."""
    inputs = build_reference_inputs(generator, request.prompt.text, request.jpegs)
    start_tokens = torch.full((len(request.jpegs), 1), START_TOKEN)
    states = generator.model(**inputs, decoder_input_ids=start_tokens).encoder_last_hidden_state
    return BaseModelOutput(states.flatten(0, 1)[None])


def compute_reference_likelihood(generator, request, target_text):
    text_tokens = generator.processor.tokenizer.encode(target_text)
    tokens = torch.tensor([[START_TOKEN, BOS_TOKEN, *text_tokens, END_TOKEN]])
    if request.config.fusion == "fid":
        inputs = {"encoder_outputs": compute_reference_encoding(generator, request)}
        frame_weights = torch.ones(1)
    else:
        inputs = build_reference_inputs(generator, request.prompt.text, request.jpegs)
        frame_weights = request.log_weights.exp()
    logits = generator.model(
        **inputs, decoder_input_ids=tokens.expand(len(frame_weights), -1)
    ).logits
    probabilities = (logits[:, 1:-1].softmax(-1) * frame_weights[:, None, None]).sum(0)
    return probabilities.gather(1, tokens[0, 2:, None]).log().mean()


@pytest.mark.parametrize("fusion", ["mar", "fid"])
def test_batched_loss_matches_transformers(generator, fusion):
    requests = configure_requests(REQUESTS, fusion=fusion, label_smoothing=0.0, max_input_tokens=64)
    targets = ["red", "a man", "x"]
    request_target_pairs = zip(requests, targets, strict=True)
    expected_loss = (
        -sum(compute_reference_likelihood(generator, *pair) for pair in request_target_pairs) / 3
    )
    torch.testing.assert_close(generator.compute_loss(requests, targets), expected_loss)


def test_caption_logits_match_transformers(generator):
    request = create_request("any null query", 1, is_caption=True)
    context = generator.encode_per_frame([request], [generator.encode_images(request.jpegs)])
    expected_logits = generator.model(
        **build_reference_inputs(generator, "<CAPTION>", request.jpegs),
        decoder_input_ids=torch.tensor([[START_TOKEN, BOS_TOKEN, 40, 50]]),
    ).logits[:, 1:]
    logits = generator.compute_teacher_forced_logits(context, torch.tensor([[40, 50, 60]]))
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fusion", ["mar", "fid"])
def test_beam_search_matches_transformers(generator, fusion, monkeypatch):
    monkeypatch.setattr(generator.text_tokenizer, "decode_tokens", list)
    requests = REQUESTS
    if fusion == "mar":
        requests = [create_request(request.prompt.text, 1, i) for i, request in enumerate(REQUESTS)]
    requests = configure_requests(requests, fusion=fusion, beams=3)
    for request, tokens in zip(requests, generate_texts(generator, requests), strict=True):
        inputs = build_reference_inputs(generator, request.prompt.text, request.jpegs)
        if fusion == "fid":
            inputs = {"encoder_outputs": compute_reference_encoding(generator, request)}
        expected_tokens = generator.model.generate(
            **inputs,
            num_beams=3,
            max_new_tokens=7,
            length_penalty=0.0,
            no_repeat_ngram_size=3,
            forced_bos_token_id=BOS_TOKEN,
            forced_eos_token_id=None,
        )[0].tolist()
        assert expected_tokens[:2] == [START_TOKEN, BOS_TOKEN]
        assert tokens == [token for token in expected_tokens[2:] if token != END_TOKEN]


def test_decoding_continues_after_other_samples_end(generator):
    features = [generator.encode_images(request.jpegs) for request in REQUESTS]
    decoder = generator.start_decoding(generator.encode_per_request(REQUESTS, features))
    decoder.append_tokens(torch.tensor([0, 2, 2]), torch.tensor([30, 40, 50]))
    decoder.append_tokens(torch.tensor([2, 1]), torch.tensor([60, 70]))
    encoder_states = compute_reference_encoding(generator, REQUESTS[2])[0].expand(2, -1, -1)
    tokens = torch.tensor([[START_TOKEN, BOS_TOKEN, 50, 60], [START_TOKEN, BOS_TOKEN, 40, 70]])
    reference_output = generator.model(
        encoder_outputs=BaseModelOutput(encoder_states), decoder_input_ids=tokens
    )
    torch.testing.assert_close(decoder.logits, reference_output.logits[:, -1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fusion", ["mar", "fid"])
def test_multiple_choice_selects_option_with_lowest_loss(generator, fusion):
    options = ["red", "<image> </s>", "7"]
    requests = [
        create_request("what is <OD>?", 2, 0, options),
        create_request("who", 3, 1, options),
    ]
    requests = configure_requests(
        requests, fusion=fusion, label_smoothing=0.0, max_input_tokens=64, max_output_tokens=32
    )
    for request, selected_option in zip(requests, generate_texts(generator, requests), strict=True):
        assert selected_option == min(
            options, key=lambda option: generator.compute_loss([request], [option])
        )


def test_generator_rejects_question_beyond_encoder_length(generator):
    with pytest.raises(ModelError, match="at most 111"):
        generator.generate_answers([create_request("x" * 110, 1)])
