"""Loading transformers models and processors."""

import os
from typing import Any

import torch

from vidray.errors import ModelError
from vidray.models.weights import resolve_model_file


def load_pretrained(component_class: Any, name: str, **options: Any) -> Any:
    """Load the transformers model, config or processor `name`, from the local cache if possible."""
    from transformers.utils import logging

    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
    try:
        logging.disable_progress_bar()
        directory = resolve_model_file(name, "config.json").parent
        return _validate_vocabulary(component_class.from_pretrained(directory, **options))
    except (OSError, ValueError, TypeError):
        # The cached snapshot is incomplete, so download the missing files from the hub.
        logging.enable_progress_bar()
        try:
            return _validate_vocabulary(component_class.from_pretrained(name, **options))
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise ModelError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
        finally:
            logging.disable_progress_bar()


def _validate_vocabulary(component: Any) -> Any:
    """Reject `component` if its tokenizer is empty, as when the vocabulary files are missing."""
    tokenizer = getattr(component, "tokenizer", component)
    if hasattr(tokenizer, "get_added_vocab") and len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise OSError("its tokenizer has no vocabulary")
    return component


def load_weights(model_class: Any, name: str, dtype: torch.dtype, **options: Any) -> Any:
    """Load `name` as a `model_class` in `dtype`. Raise `ModelError` if any weight is missing."""
    # With `use_kernels`, transformers would download and run native code from the hub on CUDA.
    model, loading_info = load_pretrained(
        model_class, name, dtype=dtype, output_loading_info=True, use_kernels=False, **options
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ModelError(
            f"{name} lacks {len(missing_keys)} weights of a {type(model).__name__}, "
            f"such as {missing_keys[0]}."
        )
    return model
