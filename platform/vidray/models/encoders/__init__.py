"""Dual encoders, which embed frames and texts in one vector space. Does not import torch."""

from pkgutil import resolve_name

from vidray.errors import ModelError
from vidray.models.encoders.base import DualEncoder, PatchEncoder, TextEncoder
from vidray.models.encoders.generic_questions import GENERIC_QUESTIONS
from vidray.models.export_checksums import verify_if_exported
from vidray.models.weights import resolve_model_file

__all__ = ["GENERIC_QUESTIONS", "DualEncoder", "PatchEncoder", "TextEncoder"]

CLIP = "timm/vit_base_patch16_clip_224.openai"
ENCODER_HINT = (
    "Name a vidray export, or a CLIP in open_clip's format with OpenAI's ViT architecture. "
    f"Without a model, {CLIP} is used."
)

ENCODER_REGISTRY = {"open_clip_config.json": "vidray.models.encoders.clip:ClipEncoder"}
"""Encoder classes by the filename that identifies a model's format. The first match is used."""


def load_encoder(name: str, precision: str = "auto") -> DualEncoder:
    """Return the encoder for a directory or hub id `name`. Its weights load on first use.

    `precision` applies to the text tower. The image tower always uses the default precision.
    """
    verify_if_exported(name)
    error_messages = []
    for filename, class_path in ENCODER_REGISTRY.items():
        try:
            resolve_model_file(name, filename)
        except ModelError as error:
            error_messages.append(str(error))
        else:
            return resolve_name(class_path)(name, precision)
    raise ModelError(f"Cannot use {name} as an encoder. {' '.join(error_messages)} {ENCODER_HINT}")
