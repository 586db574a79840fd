"""Batches that mix questions, options and captions, for each generator type and fusion."""

from dataclasses import asdict

import pytest

from support.frames import InMemoryFrameSource, create_random_jpegs
from support.generators import get_tiny_model
from vidray.inference.answering import answer_prompts
from vidray.models.encoders import load_encoder
from vidray.models.registry import load_model
from vidray.models.sevit.config import SevitConfig
from vidray.schema import CAPTION_PROMPT, Prompt

PROMPTS = [
    Prompt("what is shown?"),
    Prompt("which colour?", ["red", "a green screen"]),
    CAPTION_PROMPT,
    Prompt("which?", ["yellow", "blue", "a video", "7"]),
    Prompt("who?"),
]
CLIP_IDS = "aabba"


@pytest.mark.parametrize(
    ("generator_type", "fusions"),
    [("blip", ["mar", "fid"]), ("florence", ["mar", "fid"]), ("llava", ["early", "mar"])],
)
def test_mixed_batch_matches_individual_answers(clip_directory, generator_type, fusions):
    overrides = {"max_output_tokens": 5, "beams": 3, "test_k": 2, "retriever": clip_directory}
    config = SevitConfig(generator=get_tiny_model(generator_type), **overrides)
    model = load_model(config)
    jpegs_by_clip = {"a": create_random_jpegs(4), "b": create_random_jpegs(1, 1)}
    frame_source = InMemoryFrameSource(load_encoder(clip_directory), jpegs_by_clip)

    def answer_batch(prompt_indices, fusion):
        video_batch = frame_source.create_batch(*(CLIP_IDS[i] for i in prompt_indices))
        prompts = [PROMPTS[i] for i in prompt_indices]
        return answer_prompts(
            model, prompts, video_batch, config.apply_request_options(fusion=fusion)
        )

    for fusion in fusions:
        expected_answers = [answer_batch([i], fusion)[0] for i in range(len(PROMPTS))]
        for prompt_indices in ([0, 1, 2, 3, 4], [3, 2, 4, 1, 0], [2, 0]):
            for i, answer in zip(prompt_indices, answer_batch(prompt_indices, fusion), strict=True):
                expected_answer = expected_answers[i]
                assert answer.text == expected_answer.text
                assert answer.text in (PROMPTS[i].options or [answer.text])
                for frame, expected_frame in zip(
                    answer.evidence, expected_answer.evidence, strict=True
                ):
                    assert asdict(frame) == pytest.approx(asdict(expected_frame), abs=1e-4)
