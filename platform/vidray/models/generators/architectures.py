"""The decoder-only models that replace image tokens with features and use causal attention.

Other models use cross-attention, add features at several layers, or attend bidirectionally among
image tokens. `DecoderOnlyGenerator` would compute those incorrectly without raising an error, so
each type in `IMAGE_OPTIONS` and `LANGUAGE_MODELS` must have a test that compares its output with
transformers' output.
"""

from typing import Any

from transformers import PreTrainedConfig

from vidray.errors import ModelError

# `do_resize` only upscales an image before splitting; the processor resizes it again afterwards.
_NO_SPLITTING_OPTIONS = {"do_image_splitting": False, "do_resize": False}

IMAGE_OPTIONS: dict[str, dict[str, Any]] = {
    "idefics3": _NO_SPLITTING_OPTIONS,
    "internvl": {"crop_to_patches": False},
    "llava": {},
    "qwen2_5_vl": {},
    "qwen2_vl": {},
    "smolvlm": _NO_SPLITTING_OPTIONS,
}
"""Maps each model type to the processor options that disable splitting a frame into tiles."""
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen2_5_vl_text", "qwen2_vl_text", "qwen3")


def check_architecture(name: str, config: PreTrainedConfig) -> None:
    """Raise `ModelError` unless the model type and the language model in `config` are supported."""
    for model_type, supported_types in (
        (config.model_type, IMAGE_OPTIONS),
        (config.get_text_config().model_type, LANGUAGE_MODELS),
    ):
        if model_type not in supported_types:
            raise ModelError(
                f"{name} is built on {model_type}, which vidray cannot run as a generator; it "
                f"supports {', '.join(supported_types)}. To use another vision-language model, "
                "serve it (vLLM, transformers serve) and name it as http://HOST:PORT/v1#MODEL."
            )


def get_context_length(config: PreTrainedConfig) -> int:
    """Return the maximum length at which `config` lets each token attend to all preceding ones."""
    text_config = config.get_text_config()
    position_count = text_config.max_position_embeddings
    return min(getattr(text_config, "sliding_window", None) or position_count, position_count)


def check_context_length(config: PreTrainedConfig, token_count: int) -> None:
    if token_count > (context_length := get_context_length(config)):
        raise ModelError(
            f"The frames and the text take {token_count} tokens, and the generator reads at most "
            f"{context_length}. Use fewer frames, a shorter question or the fusion mar."
        )
