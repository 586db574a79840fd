"""SeViT's fusions on a tiny BLIP, compared with transformers' model and the paper's formulas."""

import pytest
import torch
from transformers import BlipForQuestionAnswering, BlipProcessor

from support.generators import configure_requests, create_request
from vidray.models.generators import load_generator
from vidray.models.inputs.transforms import open_jpeg

QUESTIONS = ["what colour is the video?", "which?", "what is shown on the screen in this clip?"]
MAX_OUTPUT_TOKENS = 6  # The default of `configure_requests`.


class ReferenceBlip:
    """transformers' BLIP, run on one unpadded question at a time."""

    def __init__(self, directory):
        self.model = BlipForQuestionAnswering.from_pretrained(directory).requires_grad_(False)
        self.processor = BlipProcessor.from_pretrained(directory, backend="pil")
        self.text_config = self.model.config.text_config

    def build_inputs(self, question, jpeg):
        inputs = self.processor(open_jpeg(jpeg), question, return_tensors="pt")
        return {name: inputs[name] for name in ("input_ids", "pixel_values")}

    def encode_frame(self, question, jpeg):
        inputs = self.build_inputs(question, jpeg)
        image_states = self.model.vision_model(inputs["pixel_values"])[0]
        return self.model.text_encoder(inputs["input_ids"], encoder_hidden_states=image_states)[0]

    def predict_next_token(self, states, prefix_ids):
        token_ids = torch.tensor([[self.text_config.bos_token_id, *prefix_ids]])
        logits = self.model.text_decoder(token_ids, encoder_hidden_states=states).logits
        return logits[0, -1].double().softmax(0)

    def build_distribution(self, request, fusion, question=None):
        """Return the paper's p(next token | prefix) for `fusion`, as a function of `prefix_ids`."""
        question = question or request.prompt.text
        states = [self.encode_frame(question, jpeg) for jpeg in request.jpegs]
        if fusion == "fid":
            return lambda prefix_ids: self.predict_next_token(torch.cat(states, dim=1), prefix_ids)
        components = list(zip(request.log_weights.exp(), states, strict=True))
        return lambda prefix_ids: sum(
            weight * self.predict_next_token(state, prefix_ids) for weight, state in components
        )

    def compute_loss(self, distribution, answer, smoothing=0.0):
        token_ids = self.processor.tokenizer(answer).input_ids[1:]
        token_log_probs = []
        for step, token_id in enumerate(token_ids):
            log_probs = distribution(token_ids[:step]).log()
            token_log_probs.append(
                (1 - smoothing) * log_probs[token_id] + smoothing * log_probs.mean()
            )
        return -float(sum(token_log_probs)) / len(token_log_probs)

    def decode_tokens(self, token_ids):
        return self.processor.tokenizer.decode(token_ids, skip_special_tokens=True).strip()


@pytest.fixture(scope="module")
def blip_generator(blip_directory):
    return load_generator(blip_directory)


@pytest.fixture(scope="module")
def reference_blip(blip_directory):
    return ReferenceBlip(blip_directory)


def generate_answer(blip_generator, request, **options):
    return blip_generator.generate_answers(configure_requests([request], **options))[0]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("fusion", ["mar", "fid"])
def test_loss_matches_paper_formula(blip_generator, reference_blip, fusion, smoothing):
    requests = [
        create_request(question, frame_count, frame_count)
        for question, frame_count in zip(QUESTIONS, [3, 1, 5], strict=True)
    ]
    answers = ["red", "a green screen", "blue video"]
    expected_losses = [
        reference_blip.compute_loss(
            reference_blip.build_distribution(request, fusion), answer, smoothing
        )
        for request, answer in zip(requests, answers, strict=True)
    ]
    requests = configure_requests(requests, fusion=fusion, label_smoothing=smoothing)
    loss = blip_generator.compute_loss(requests, answers).item()
    assert loss == pytest.approx(sum(expected_losses) / 3, abs=1e-4)


@pytest.mark.parametrize("is_caption", [False, True])
@pytest.mark.parametrize("beam_count", [1, 6])
def test_single_frame_output_matches_transformers(
    blip_generator, reference_blip, beam_count, is_caption
):
    beam_options = {"length_penalty": float(is_caption), "early_stopping": "never"}
    for seed, question in enumerate(QUESTIONS):
        request = create_request(question, 1, seed, is_caption=is_caption)
        [token_ids] = reference_blip.model.generate(
            **reference_blip.build_inputs(question, request.jpegs[0]),
            num_beams=beam_count,
            max_new_tokens=MAX_OUTPUT_TOKENS,
            no_repeat_ngram_size=3,
            **(beam_options if beam_count > 1 else {}),
        )
        for fusion in ("mar", "fid"):
            result = generate_answer(blip_generator, request, fusion=fusion, beams=beam_count)
            assert result.text == reference_blip.decode_tokens(token_ids[1:].tolist())


@pytest.mark.parametrize("fusion", ["mar", "fid"])
def test_greedy_decoding_follows_fused_distribution(blip_generator, reference_blip, fusion):
    request = create_request(QUESTIONS[0], 4, seed=7)
    distribution, token_ids = reference_blip.build_distribution(request, fusion), []
    while (
        len(token_ids) < MAX_OUTPUT_TOKENS
        and reference_blip.text_config.sep_token_id not in token_ids
    ):
        token_ids.append(int(distribution(token_ids).argmax()))
    result = generate_answer(blip_generator, request, fusion=fusion, beams=1, no_repeat_ngram=0)
    assert result.text == reference_blip.decode_tokens(token_ids)


@pytest.mark.parametrize("fusion", ["mar", "fid"])
def test_multiple_choice_selects_highest_mean_likelihood(blip_generator, reference_blip, fusion):
    options = ["red", "a green screen", "blue video", "yellow"]
    requests = [
        create_request(question, 3, seed, options) for seed, question in enumerate(QUESTIONS)
    ]
    results = blip_generator.generate_answers(configure_requests(requests, fusion=fusion))
    for request, result in zip(requests, results, strict=True):
        input_text = " [SEP] ".join([request.prompt.text, *options])
        distribution = reference_blip.build_distribution(request, fusion, input_text)
        losses = {option: reference_blip.compute_loss(distribution, option) for option in options}
        assert result.text == min(losses, key=losses.get)


def test_generation_shares_equal_frame_posteriors(blip_generator, reference_blip):
    request = create_request(QUESTIONS[0], 4, seed=3)
    result = generate_answer(blip_generator, request, max_output_tokens=1, beams=1)
    token_id = reference_blip.build_distribution(request, "mar")([]).argmax()
    likelihoods = [
        reference_blip.predict_next_token(reference_blip.encode_frame(QUESTIONS[0], jpeg), [])[
            token_id
        ]
        for jpeg in request.jpegs
    ]
    joint_probs = request.log_weights.exp() * torch.stack(likelihoods)
    assert result.shares == pytest.approx((joint_probs / joint_probs.sum()).tolist(), abs=1e-4)
    assert generate_answer(blip_generator, request, fusion="fid").shares is None
