"""A CLIP in open_clip's format. torch and open_clip are imported only when they are needed."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vidray.models.encoders.base import DualEncoder, PatchEncoder
from vidray.models.encoders.clip_config import WEIGHTS_FILE, read_clip_config, read_tower_weights
from vidray.models.weights import (
    compute_weights_checksum,
    compute_weights_fingerprint,
    resolve_model_file,
)
from vidray.schema import EncoderId
from vidray.storage.checksums import call_memoized_by_file_state, compute_json_checksum

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from vidray.models.encoders.clip_towers import ClipImageTower, ClipTextTower

logger = logging.getLogger(__name__)


class ClipEncoder(DualEncoder):
    def __init__(self, name: str, precision: str = "auto") -> None:
        self.name = name
        self.precision = precision
        self.config = read_clip_config(name)

    @cached_property
    def encoder_id(self) -> EncoderId:
        fingerprint = self.compute_legacy_fingerprint()
        # With OpenAI's settings, `fingerprint` equals the key of the vectors of vidray 0.2.0.
        if settings := self.config.get_non_openai_settings():
            fingerprint = compute_json_checksum([fingerprint, settings])
        weights_path = resolve_model_file(self.name, WEIGHTS_FILE)
        weights_checksum = call_memoized_by_file_state(_compute_visual_checksum, weights_path)
        checksum = compute_json_checksum([weights_checksum, self.config.get_frame_settings()])
        return EncoderId(self.name, fingerprint, checksum)

    @cached_property
    def image_tower(self) -> "ClipImageTower":
        from vidray.models.encoders.clip_towers import ClipImageTower

        logger.info("Loading the image tower of %s", self.name)
        return ClipImageTower(self.name, self.config)

    @cached_property
    def text_tower(self) -> "ClipTextTower":
        text_tower = self.load_trainable_text_encoder()
        text_tower.prepare_inference(self.precision)
        return text_tower

    def embed_images(
        self, jpegs: Sequence[bytes], progress_callback: Callable[[int], None] | None = None
    ) -> "np.ndarray":
        return self.image_tower.embed_images(jpegs, progress_callback or (lambda frame_count: None))

    def embed_texts(self, texts: Sequence[str]) -> "np.ndarray":
        return self.text_tower.embed_texts(texts)

    def embed_questions(self, questions: Sequence[str], generic_discount: float) -> "Tensor":
        import torch

        with torch.inference_mode():
            return self.text_tower.embed_questions(questions, generic_discount)

    def preload_image_tower(self) -> None:
        _ = self.image_tower

    def compute_legacy_fingerprint(self) -> str:
        weights = read_tower_weights(resolve_model_file(self.name, WEIGHTS_FILE), "image")
        return compute_weights_fingerprint(weights.items())

    def load_trainable_text_encoder(self) -> "ClipTextTower":
        from vidray.models.encoders.clip_towers import ClipTextTower

        logger.info("Loading the text tower of %s", self.name)
        return ClipTextTower(self.name, self.config)

    def load_patch_encoder(self) -> PatchEncoder:
        image_tower = ClipEncoder(self.name).image_tower
        image_tower.visual.output_tokens = True
        return PatchEncoder(image_tower.visual, image_tower.transform, len(image_tower.visual.proj))


def _compute_visual_checksum(path: Path) -> str:
    """Hash the image weights at `path` in bf16, so that a bf16 copy shares the stored vectors."""
    import torch

    return compute_weights_checksum(read_tower_weights(path, "image").items(), torch.bfloat16)
