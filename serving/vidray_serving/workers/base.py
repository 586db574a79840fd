"""The base class of the workers, which caches their models and frees evicted ones."""

import ctypes
import gc
import logging
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Generic, TypeVar

from vidray.errors import VidrayError
from vidray_serving.errors import ModelUnavailableError
from vidray_serving.releases.release import ServedModel
from vidray_serving.snapshots import prune_snapshots

MAX_CACHED_MODELS = 2
"""The cache capacity: the current and next version, or the question and caption models."""

Model = TypeVar("Model")

logger = logging.getLogger(__name__)


class ModelWorker(ABC, Generic[Model]):
    """A worker with a thread-safe LRU cache of loaded models, keyed by version."""

    def __init__(self) -> None:
        self._models: dict[tuple[str, bool], Model] = {}
        self._access_times: dict[str, float] = {}
        self._evicted_model_refs: list[weakref.ref[Model]] = []
        self._lock = threading.Lock()

    @abstractmethod
    def _create_model(self, served_model: ServedModel, is_captioner: bool) -> Model: ...

    def load_model(self, served_model: ServedModel) -> Any:
        self.get_model(served_model)

    def get_model(self, served_model: ServedModel, *, is_captioner: bool = False) -> Model:
        """Return `served_model` from the cache or load it, or raise `ModelUnavailableError`."""
        cache_key = served_model.version, is_captioner
        with self._lock:
            if cache_key in self._models:
                self._models[cache_key] = self._models.pop(cache_key)
            else:
                if len(self._models) == MAX_CACHED_MODELS:
                    self._evict_model(next(iter(self._models)))
                logger.info("Loading %s, version %s", served_model.name, served_model.version)
                try:
                    served_model.fetch_files()
                    self._models[cache_key] = self._create_model(served_model, is_captioner)
                except VidrayError as error:
                    message = served_model.restore_source_paths(str(error))
                    raise ModelUnavailableError(message) from error
                except Exception as error:
                    logger.exception("Failed to load version %s", served_model.version)
                    message = f"Cannot load {served_model.name}: {type(error).__name__}"
                    raise ModelUnavailableError(f"{message}; see the server's log.") from error
            self._access_times[served_model.version] = time.monotonic()
            return self._models[cache_key]

    def list_models(self) -> list[Model]:
        with self._lock:
            return list(self._models.values())

    def retain_models(self, served_models: Collection[ServedModel], grace_seconds: float) -> None:
        """Evict versions not in `served_models` once they are unused for `grace_seconds`.

        `grace_seconds` is needed because another API replica may still use those versions.
        """
        prune_snapshots([snapshot for model in served_models for snapshot in model.snapshots])
        with self._lock:
            now = time.monotonic()
            self._access_times = {
                version: access_time
                for version, access_time in self._access_times.items()
                if now - access_time < grace_seconds
            } | {model.version: now for model in served_models}
            for cache_key in [key for key in self._models if key[0] not in self._access_times]:
                self._evict_model(cache_key)
            if self._evicted_model_refs:
                import torch

                gc.collect()
                torch.cuda.empty_cache()
                release_freed_memory()
                # A model that another thread still references is collected by a later call.
                self._evicted_model_refs = [
                    model_ref for model_ref in self._evicted_model_refs if model_ref() is not None
                ]

    def _evict_model(self, cache_key: tuple[str, bool]) -> None:
        self._evicted_model_refs.append(weakref.ref(self._models.pop(cache_key)))


def release_freed_memory() -> None:
    """Call `malloc_trim` where it exists, because glibc retains a large upload's freed pages."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def set_torch_threads(thread_count: int) -> None:
    """Set torch's `thread_count` only if it differs, as setting it clears oneDNN's kernel cache."""
    import torch

    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)
