"""Activation checkpointing: store a layer's input, recompute activations in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_is_checkpointing = ContextVar("activation_checkpointing", default=False)


@contextmanager
def enable_activation_checkpointing(is_enabled: bool = True) -> Iterator[None]:
    """If `is_enabled`, checkpoint in `run_layer`. It saves memory but costs a third more FLOPs."""
    reset_token = _is_checkpointing.set(is_enabled)
    try:
        yield
    finally:
        _is_checkpointing.reset(reset_token)


def run_layer(layer: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call `layer`, which must have no side effects, under `checkpoint` if `_is_checkpointing`."""
    if _is_checkpointing.get() and torch.is_grad_enabled():
        return checkpoint(layer, *args, use_reentrant=False, **kwargs)
    return layer(*args, **kwargs)
