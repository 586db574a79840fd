"""The generation stage, which maps retrieved segments to answers through any `Generator`."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from vidray.models.config import ModelConfig
from vidray.models.generators import (
    CacheStatistics,
    GenerationConfig,
    GenerationRequest,
    GenerationResult,
    Generator,
)
from vidray.models.inputs.crops import CroppedFrames
from vidray.models.interfaces import AnswerModel, AnswerRequest
from vidray.models.placeholder_frames import create_placeholder_frames
from vidray.runtime.devices import get_default_device
from vidray.schema import Answer, Evidence, JpegFrames, Prompt
from vidray.store.frame_source import FrameSource


@runtime_checkable
class GenerationOptions(Protocol):
    """The options that a `ModelConfig` must provide for `GeneratorAnswerModel`."""

    @property
    def generation_config(self) -> GenerationConfig: ...

    @property
    def score_temperature(self) -> float | None:
        """The softmax temperature of the frame weights, or None for equal weights."""


class GeneratorAnswerModel(AnswerModel):
    """Runs `generator` on the retrieved frames, or on a placeholder frame if there are none."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    @property
    def is_remote(self) -> bool:
        return self.generator.is_remote

    def generate_answers(
        self,
        requests: Sequence[AnswerRequest],
        frame_source: FrameSource,
        crops: CroppedFrames | None = None,
    ) -> list[Answer]:
        generation_requests = [_load_request(request, frame_source) for request in requests]
        generation_results = self.generator.generate_answers(generation_requests)
        return list(map(_build_answer, requests, generation_requests, generation_results))

    def validate_config(self, config: ModelConfig) -> None:
        assert isinstance(config, GenerationOptions)
        self.generator.resolve_fusion(self.generator.name, config.generation_config.fusion)

    def pop_cache_statistics(self) -> CacheStatistics:
        return self.generator.pop_cache_statistics()

    def disable_cache(self) -> None:
        self.generator.disable_cache()


def build_generation_request(
    prompt: Prompt, options: GenerationOptions, frames: JpegFrames | None, scores: Tensor | None
) -> GenerationRequest:
    """Weight `frames` by the softmax of `scores` [frames]. Both are None without video input."""
    if frames is None or scores is None:
        frames, scores = create_placeholder_frames(), torch.zeros(1, device=get_default_device())
    temperature = options.score_temperature
    logits = torch.zeros_like(scores) if temperature is None else scores / temperature
    return GenerationRequest(
        prompt, frames.jpegs, frames.seconds, logits.log_softmax(dim=0), options.generation_config
    )


def _load_request(request: AnswerRequest, frame_source: FrameSource) -> GenerationRequest:
    """Read the frames of `request.retrieval`, and build the generator's input from them."""
    assert isinstance(request.config, GenerationOptions)
    frames = scores = None
    if request.retrieval:
        segments = request.retrieval.segments
        frame_indices = [
            segment.frame_index for segment in segments if segment.frame_index is not None
        ]
        frames = frame_source.frames(request.clip_id, "fps", frame_indices)
        scores = torch.tensor([segment.score for segment in segments], device=get_default_device())
    return build_generation_request(request.prompt, request.config, frames, scores)


def _build_answer(
    request: AnswerRequest,
    generation_request: GenerationRequest,
    generation_result: GenerationResult,
) -> Answer:
    scores = [segment.score for segment in request.retrieval.segments] if request.retrieval else []
    frame_shares: Sequence[float | None] = generation_result.shares or [None] * len(scores)
    evidence = map(Evidence, generation_request.seconds, scores, frame_shares)
    return Answer(generation_result.text, sorted(evidence, key=lambda frame: -frame.score))
