"""SeViT: a query encoder retrieves frames for each prompt, and a generator answers from them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from vidray.models.base import VideoModel
from vidray.models.encoders import TextEncoder, load_encoder
from vidray.models.encoders.trainable import TrainableTextEncoder
from vidray.models.frame_retriever import FrameRetriever, retrieve_frames
from vidray.models.generation import GeneratorAnswerModel, build_generation_request
from vidray.models.generators import (
    GeneratorTrainingConfig,
    TrainableGenerator,
    load_generator,
    load_trainable_generator,
    resolve_fusion,
)
from vidray.models.sevit.anchor import RetrieverAnchor
from vidray.models.sevit.config import SevitConfig
from vidray.models.video_batch import VideoBatch
from vidray.retrieval.frame_index import FrameIndex
from vidray.retrieval.selectors import NO_VIDEO, SelectionConfig
from vidray.runtime.devices import resolve_dtype
from vidray.schema import Prompt


def load_generation_stage(config: SevitConfig) -> GeneratorAnswerModel:
    """Load `config.generator` for inference, without the query encoder."""
    return GeneratorAnswerModel(load_generator(config.generator))


class Sevit(VideoModel, GeneratorAnswerModel):
    """Without `trainable`, `generator` and `query_encoder` support only inference.

    In that case they need not be `nn.Module`s.
    """

    config: SevitConfig
    query_encoder: TextEncoder

    def __init__(self, config: SevitConfig, *, trainable: bool = False, precision: str = "auto"):
        super().__init__()
        self.config = config
        self.anchor: RetrieverAnchor | None = None
        self.fusion = resolve_fusion(config.generator, config.fusion)
        if trainable:
            self._load_trainable_components(precision)
        else:
            self.generator = load_generator(config.generator, precision)
            self.query_encoder = load_encoder(config.retriever, precision)
            # Load the text tower now, instead of during the first request.
            self.query_encoder.embed_texts([""])
        self.train(trainable)

    def create_retriever(self, index: FrameIndex | None) -> FrameRetriever:
        assert index is not None
        return FrameRetriever(self.query_encoder, index)

    def compute_loss(
        self,
        prompts: Sequence[Prompt],
        videos: VideoBatch,
        targets: Sequence[str],
        annealing_factor: float,
    ) -> Tensor:
        config, generator = self.config, cast(TrainableGenerator, self.generator)
        seeds = torch.randint(2**31, (len(prompts),)).tolist()
        if config.selector == NO_VIDEO:
            requests = [build_generation_request(prompt, config, None, None) for prompt in prompts]
            return generator.compute_loss(requests, targets)
        assert videos.index is not None
        annealing = annealing_factor if config.anneal else 0.0
        base_selection = SelectionConfig(config.selector, config.train_k, annealing)
        selections = [replace(base_selection, seed=seed) for seed in seeds]
        questions = [prompt.text for prompt in prompts]
        query_vectors = self.query_encoder.embed_questions(questions, config.generic_discount)
        retrievals = retrieve_frames(query_vectors, videos.clip_ids, videos.index, selections)
        requests = []
        for prompt, (retrieved_frames, scores) in zip(prompts, retrievals, strict=True):
            frames = videos.frame_source.frames(
                retrieved_frames.clip, "fps", retrieved_frames.frame_indices.tolist()
            )
            requests.append(build_generation_request(prompt, config, frames, scores))
        loss = generator.compute_loss(requests, targets)
        if self.anchor is None:
            return loss
        anchor_loss = self.anchor.compute_loss(
            questions, query_vectors, config.generic_discount, targets
        )
        return loss + config.retriever_anchor * anchor_loss

    def get_lr_multiplier(self, name: str) -> float:
        return self.config.retriever_rate if name.startswith("query_encoder.") else 1.0

    def save_weights(self, directory: Path) -> SevitConfig:
        assert isinstance(self.query_encoder, TrainableTextEncoder), "requires trainable=True"
        cast(TrainableGenerator, self.generator).save_pretrained(directory / "generator")
        self.query_encoder.save_pretrained(directory / "retriever")
        relative_paths = {"generator": "generator", "retriever": "retriever"}
        return self.config.model_copy(update=relative_paths | {"lora": None, "fusion": self.fusion})

    def _load_trainable_components(self, precision: str) -> None:
        config = self.config
        self.generator = generator = load_trainable_generator(config.generator, precision)
        text_encoder = load_encoder(config.retriever).load_trainable_text_encoder()
        self.query_encoder = text_encoder.to(resolve_dtype(self.device, precision))
        generator.prepare_training(
            GeneratorTrainingConfig(config.train_vision, config.train_encoder, config.lora)
        )
        has_gradient = config.score_temperature is not None and self.fusion == "mar"
        if not (is_retriever_trained := config.train_retriever and has_gradient):
            text_encoder.requires_grad_(False)
        for module in self.modules():
            if isinstance(module, nn.Embedding) and not config.train_embeddings:
                module.requires_grad_(False)
        self.to(self.device)
        if is_retriever_trained and config.retriever_anchor > 0:
            self.anchor = RetrieverAnchor(text_encoder)
