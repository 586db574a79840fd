"""Handling of GPU out-of-memory errors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from vidray.errors import ModelError

Item = TypeVar("Item")
Result = TypeVar("Result")

FREE_MEMORY_HINT = (
    "Stop the other processes on that GPU, or hide it with CUDA_VISIBLE_DEVICES= to use the CPU."
)


@contextmanager
def translate_out_of_memory(operation: str, error_hint: str) -> Iterator[None]:
    """Re-raise `torch.OutOfMemoryError` as a `ModelError` with `operation` and `error_hint`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        # Sentences 2 and 3 of `error` give the requested and free memory; the rest is advice.
        allocation_details = ". ".join(str(error).split(". ")[1:3])
        raise ModelError(
            f"The GPU ran out of memory while {operation}. {error_hint} ({allocation_details})"
        ) from None


def map_batches_with_halving(
    function: Callable[[Sequence[Item]], Result], items: Sequence[Item], batch_size: int
) -> Iterator[Result]:
    """Yield `function(batch)` for consecutive batches of at most `batch_size` of `items`.

    After `torch.OutOfMemoryError`, `batch_size` becomes half the failed batch's length, for its
    retry and all later batches. The error propagates if a single item does not fit in GPU memory.
    """
    start_index = 0
    while batch := items[start_index : start_index + batch_size]:
        try:
            result = function(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            batch_size = len(batch) // 2
            continue
        start_index += len(batch)
        yield result
