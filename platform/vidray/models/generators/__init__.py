"""The registry of generators, which generate text from frames. It does not import torch."""

import logging
from pkgutil import resolve_name

from vidray.errors import ModelError
from vidray.models.generators.base import (
    MIN_OUTPUT_TOKENS,
    CacheStatistics,
    Fusion,
    GenerationConfig,
    GenerationRequest,
    GenerationResult,
    Generator,
    GeneratorTrainingConfig,
    LoraSettings,
    TrainableGenerator,
)
from vidray.models.generators.endpoint import Endpoint, is_endpoint
from vidray.models.weights import resolve_model_file
from vidray.storage.json_parsing import parse_json

__all__ = [
    "MIN_OUTPUT_TOKENS",
    "CacheStatistics",
    "Endpoint",
    "Fusion",
    "GenerationConfig",
    "GenerationRequest",
    "GenerationResult",
    "Generator",
    "GeneratorTrainingConfig",
    "LoraSettings",
    "TrainableGenerator",
    "is_endpoint",
]

logger = logging.getLogger(__name__)

BLIP_VQA = "Salesforce/blip-vqa-base"
SMOL_VLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

GENERATOR_REGISTRY = {
    "blip": "vidray.models.generators.blip:BlipGenerator",
    "florence2": "vidray.models.generators.florence:FlorenceGenerator",
}
"""Generator classes by the `model_type` in a model's `config.json`."""
DEFAULT_GENERATOR_CLASS = "vidray.models.generators.decoder_only:DecoderOnlyGenerator"
ENDPOINT_GENERATOR_CLASS = "vidray.models.generators.remote:RemoteGenerator"


def get_generator_class(name: str) -> type[Generator]:
    """Import the class that runs `name`: a directory, a hub id or an endpoint."""
    if is_endpoint(name):
        Endpoint.from_name(name)
        return resolve_name(ENDPOINT_GENERATOR_CLASS)
    config_path = resolve_model_file(name, "config.json")
    try:
        model_type = str(parse_json(config_path.read_bytes()).get("model_type"))
    except (ValueError, AttributeError) as error:
        raise ModelError(
            f"{config_path} is not a JSON object ({error}). Download or export the model again."
        ) from error
    return resolve_name(GENERATOR_REGISTRY.get(model_type, DEFAULT_GENERATOR_CLASS))


def resolve_fusion(name: str, fusion: Fusion | None) -> Fusion:
    """Validate `fusion` for the generator `name` (None: its default) without loading weights."""
    return get_generator_class(name).resolve_fusion(name, fusion)


def load_generator(name: str, precision: str = "auto") -> Generator:
    """Load `name` for inference: frozen, in evaluation mode and on the default device."""
    generator = _create_generator(name, precision)
    generator.prepare_inference()
    return generator


def load_trainable_generator(name: str, precision: str = "auto") -> TrainableGenerator:
    """Load `name` on the CPU. Call its `prepare_training` before moving it to a device."""
    generator = _create_generator(name, precision)
    if not isinstance(generator, TrainableGenerator):
        raise ModelError(
            f"{name} can only answer. To train, name a model directory or a hub id of a "
            "trainable generator."
        )
    return generator


def _create_generator(name: str, precision: str) -> Generator:
    generator_class = get_generator_class(name)
    logger.info("Loading generator %s as %s", name, generator_class.__name__)
    return generator_class(name, precision)
