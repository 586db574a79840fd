"""Locating, hashing and assigning pretrained weights."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import xxhash

from vidray.errors import ModelError
from vidray.models.export_checksums import verify_if_exported

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound="nn.Module")

SAMPLES_PER_TENSOR = 4096
VALUES_PER_CHUNK = 2**18


def resolve_model_file(model: str, filename: str) -> Path:
    """Return the local path of `filename` in `model`, a directory or hub id; download if needed."""
    if Path(model).is_dir():
        verify_if_exported(model)
        if not (Path(model) / filename).is_file():
            raise ModelError(f"The model directory {model} has no {filename}.")
        return Path(model) / filename
    if model.startswith((".", "/", "~")):
        raise ModelError(f"There is no model directory at {model}.")
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(model, filename, local_files_only=True))
    logger.info("Downloading %s of %s", filename, model)
    try:
        return Path(hf_hub_download(model, filename))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{model!r} is not a directory, and its {filename} cannot be fetched from the "
            f"Hugging Face hub: {str(error).splitlines()[0]}"
        ) from error


def compute_weights_fingerprint(weights: Iterable[tuple[str, "Tensor"]]) -> str:
    """Hash about `SAMPLES_PER_TENSOR` evenly spaced values of each tensor in `weights`.

    fp32 and bf16 copies hash equally. The hash is the key of stored frame vectors, so the algorithm
    must not change. New keys use `compute_weights_checksum`.
    """
    digest = hashlib.sha256()
    for weight_name, tensor in sorted(weights, key=lambda named_weight: named_weight[0]):
        flat_values = tensor.detach().flatten()
        sampled_values = (
            flat_values[:: max(1, len(flat_values) // SAMPLES_PER_TENSOR)].bfloat16().float().cpu()
        )
        digest.update(weight_name.encode() + sampled_values.numpy().tobytes())
    return digest.hexdigest()[:16]


def compute_weights_checksum(
    weights: Iterable[tuple[str, "Tensor"]], dtype: "torch.dtype | None" = None
) -> str:
    """Hash the names, shapes and all values of the CPU `weights`, rounded to `dtype` if given."""
    import torch

    digest = xxhash.xxh3_64()
    for weight_name, tensor in sorted(weights, key=lambda named_weight: named_weight[0]):
        digest.update(f"{weight_name} {list(tensor.shape)} {dtype or tensor.dtype}".encode())
        # Convert `VALUES_PER_CHUNK` values at a time, so they stay in the CPU cache until hashed.
        for chunk in tensor.detach().flatten().split(VALUES_PER_CHUNK):
            converted_chunk = chunk.to(dtype or chunk.dtype).contiguous()
            digest.update(converted_chunk.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def assign_weights(module: Module, weights: Mapping[str, "Tensor"], source: str) -> Module:
    """Assign `weights` to `module` without copying. Names and shapes must match `state_dict()`."""
    expected_shapes = {name: weight.shape for name, weight in module.state_dict().items()}
    names_by_mismatch_kind = {
        "missing": [name for name in expected_shapes if name not in weights],
        "unexpected": [name for name in weights if name not in expected_shapes],
        "with the wrong shape": [
            name
            for name in weights
            if name in expected_shapes and expected_shapes[name] != weights[name].shape
        ],
    }
    if mismatch_messages := [
        f"{len(weight_names)} {mismatch_kind} "
        f"({', '.join(weight_names[:3])}{', ...' * (len(weight_names) > 3)})"
        for mismatch_kind, weight_names in names_by_mismatch_kind.items()
        if weight_names
    ]:
        raise ModelError(f"The weights in {source} do not fit: {'; '.join(mismatch_messages)}.")
    module.load_state_dict(weights, assign=True)
    return module
