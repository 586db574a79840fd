"""One rank's model, optimizer and checkpoint metadata."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as distributed

from vidray.errors import VidrayError
from vidray.models.export import export_model
from vidray.models.registry import load_model
from vidray.runtime.devices import DTYPES, get_default_device, resolve_dtype
from vidray.schema import FrameSettings
from vidray.storage.atomic_writes import generate_unique_name
from vidray_pipelines.cluster.paths import SHARED_STORAGE_HINT
from vidray_pipelines.train.checkpoint_directory import (
    MODEL_PREFIX,
    STATE_PREFIX,
    CheckpointDirectory,
)
from vidray_pipelines.train.engine import Engine, convert_to_universal_checkpoint
from vidray_pipelines.train.schedule import Schedule

Item = TypeVar("Item")
logger = logging.getLogger(__name__)


def gather_from_ranks(items: list[Item]) -> list[Item]:
    """Concatenate the `items` of all ranks, in rank order. Every rank must call this."""
    items_by_rank: list[list[Item]] = [[] for _ in range(distributed.get_world_size())]
    distributed.all_gather_object(items_by_rank, items)
    return list(chain.from_iterable(items_by_rank))


class TrainingState:
    """Starts from the checkpoint in `directory`, if any. Every rank must call every method."""

    def __init__(self, schedule: Schedule, directory: CheckpointDirectory, node_id: str) -> None:
        recipe, metadata = schedule.recipe, directory.read_metadata()
        if not metadata:
            raise VidrayError(
                f"A worker's node cannot access {directory}. "
                f"Set checkpoint_folder. {SHARED_STORAGE_HINT}"
            )
        precision = metadata.precision or _resolve_common_precision(recipe.engine.precision)
        self.metadata = replace(metadata, precision=precision)
        self.directory, self.worker_count = directory, schedule.worker_count
        self.is_rank_zero = distributed.get_rank() == 0
        torch.manual_seed(recipe.seed)
        self.model = load_model(recipe.model, trainable=True, precision=precision)
        is_resized = bool(metadata.state) and metadata.workers != schedule.worker_count
        self.engine = Engine(self.model, schedule, load_universal=is_resized)
        if metadata.state:
            with self._stage_checkpoint(metadata.state, node_id, is_resized) as path:
                self.engine.load_checkpoint(path)

    def record_step(self, loss: float) -> None:
        self.metadata = replace(self.metadata, step=self.metadata.step + 1, loss=loss)

    def export_if_best(
        self, score: float, metrics: dict[str, float], frame_settings: FrameSettings
    ) -> None:
        """Export the model if `score` is the highest so far. Call in `Engine.enter_eval_mode`."""
        if self.metadata.model and not score > self.metadata.score:
            return
        subdirectory_name = self._generate_subdirectory_name(MODEL_PREFIX)
        if self.is_rank_zero:
            with self.directory.write_subdirectory(subdirectory_name) as path:
                export_model(self.model, frame_settings, path)
            self.directory.delete_unreferenced_files(retained_name=subdirectory_name)
        self.metadata = replace(
            self.metadata, model=subdirectory_name, score=score, metrics=metrics
        )

    def save_checkpoint(self, *, is_validation_pending: bool = False) -> None:
        state_name = self._generate_subdirectory_name(STATE_PREFIX)
        with self.directory.write_subdirectory(state_name) as path:
            self.engine.save_checkpoint(path)
        self.commit_metadata(state_name, is_validation_pending)

    def commit_metadata(self, state_name: str | None, is_validation_pending: bool = False) -> None:
        """Commit once all ranks have saved `state_name`, which is None after the last step."""
        self.metadata = replace(
            self.metadata,
            state=state_name,
            workers=self.worker_count,
            is_validation_pending=is_validation_pending,
        )
        distributed.barrier()
        if self.is_rank_zero:
            self.directory.commit_metadata(self.metadata)
            logger.info("Committed step %d to %s", self.metadata.step, self.directory)

    def _generate_subdirectory_name(self, prefix: str) -> str:
        # The suffix is random because a worker of a failed attempt may still be writing this step.
        return f"{prefix}{self.metadata.step:07d}-{gather_from_ranks([generate_unique_name()])[0]}"

    @contextmanager
    def _stage_checkpoint(self, state_name: str, node_id: str, is_resized: bool) -> Iterator[Path]:
        """Yield a local path of the checkpoint `state_name`, converted if `is_resized`.

        Only the lowest rank of each node downloads and converts it.
        """
        with ExitStack() as stack:
            node_paths = []
            if gather_from_ranks([node_id]).index(node_id) == distributed.get_rank():
                path = stack.enter_context(self.directory.read_subdirectory(state_name))
                if is_resized:
                    path = stack.enter_context(convert_to_universal_checkpoint(path))
                node_paths.append((node_id, path))
            yield dict(gather_from_ranks(node_paths))[node_id]
            distributed.barrier()


def _resolve_common_precision(precision: str) -> str:
    """Return the ranks' common precision, or `fp32` if they resolve `precision` differently."""
    local_dtype = resolve_dtype(get_default_device(), precision)
    [dtype_name] = (dtype_name for dtype_name, dtype in DTYPES.items() if dtype == local_dtype)
    return dtype_name if set(gather_from_ranks([dtype_name])) == {dtype_name} else "fp32"
