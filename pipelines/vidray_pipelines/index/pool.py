"""A frame index that is sharded over Ray actors by a hash of the clip id."""

import math
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import faiss
import numpy as np
import ray
from ray.exceptions import ActorDiedError

from vidray.retrieval.faiss_index import has_gpu_support
from vidray.retrieval.frame_index import FaissIndex, Hit, RetrievedFrames, select_top_hits
from vidray.retrieval.live_index import LiveIndex, MutableVectorSource
from vidray.retrieval.selectors import SelectionConfig
from vidray.runtime.logs import configure_logging
from vidray.store.vectors import StoredVectors
from vidray_pipelines.cluster import connect_to_cluster

FRAMES_PER_ACTOR = 1_000_000
"""The CLIP ViT-B/16 vectors of this many frames take about 1 GB."""
NAMESPACE = "vidray"
GPU_FRACTION_PER_ACTOR = 0.02

IndexLoader = Callable[[Callable[[str], bool]], FaissIndex]
"""Builds an index of the stored clips whose ids satisfy the predicate."""


class IndexShard:
    """An actor that caches stored vectors. After a crash, it restarts and reads them again."""

    def __init__(
        self,
        load_index: IndexLoader,
        actor_index: int,
        actor_count: int,
        idle_timeout_seconds: float | None = None,
    ) -> None:
        configure_logging()
        self._load_index = partial(
            load_index, lambda clip_id: _get_actor_index(clip_id, actor_count) == actor_index
        )
        self._index: FaissIndex | None = None
        self._load_lock = threading.Lock()
        self._active_thread_ids: set[int] = set()
        self._last_call_time = time.monotonic()
        if idle_timeout_seconds:
            arguments = ray.get_runtime_context().current_actor, idle_timeout_seconds
            threading.Thread(target=self._kill_actor_when_idle, args=arguments, daemon=True).start()

    def call_method(self, method_name: str, *arguments: Any) -> Any:
        """Call `method_name` on this shard's index, which is loaded on first use."""
        self._active_thread_ids.add(threading.get_ident())
        try:
            faiss.omp_set_num_threads(1)
            # Load lazily: an error raised in the actor's constructor would not reach the caller.
            with self._load_lock:
                self._index = self._index or self._load_index()
            return getattr(self._index, method_name)(*arguments)
        finally:
            self._last_call_time = time.monotonic()
            self._active_thread_ids.remove(threading.get_ident())

    def _kill_actor_when_idle(self, actor: Any, timeout_seconds: float) -> None:
        while self._active_thread_ids or time.monotonic() - self._last_call_time < timeout_seconds:
            time.sleep(timeout_seconds / 10)
        ray.kill(actor)


IndexShardActor: Any = ray.remote(
    num_cpus=0, max_restarts=-1, max_task_retries=4, scheduling_strategy="SPREAD"
)(IndexShard)


class IndexPool:
    """A `LiveFrameIndex` that routes each request to the actors that hold its clips."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self.actors = actors

    def retrieve_frames(
        self, clips: Sequence[str], queries: np.ndarray, selections: Sequence[SelectionConfig]
    ) -> list[RetrievedFrames]:
        rows_by_actor = self._group_rows_by_actor(clips)
        arguments_by_actor = {
            actor_index: (
                [clips[i] for i in row_indices],
                queries[row_indices],
                [selections[i] for i in row_indices],
            )
            for actor_index, row_indices in rows_by_actor.items()
        }
        retrieved_frames = list(
            chain.from_iterable(self._call_actors("retrieve_frames", arguments_by_actor))
        )
        return [retrieved_frames[i] for i in _invert_grouping(rows_by_actor)]

    def search_clips(self, query: np.ndarray, top: int) -> list[Hit]:
        hits_per_actor = self._call_all_actors("search_clips", query, top)
        return select_top_hits(chain.from_iterable(hits_per_actor), top)

    def compute_clip_scores(self, clips: Sequence[str], queries: np.ndarray) -> np.ndarray:
        rows_by_actor = self._group_rows_by_actor(clips)
        arguments_by_actor = {
            actor_index: ([clips[i] for i in row_indices], queries)
            for actor_index, row_indices in rows_by_actor.items()
        }
        scores = np.concatenate(
            self._call_actors("compute_clip_scores", arguments_by_actor), axis=1
        )
        return scores[:, _invert_grouping(rows_by_actor)]

    def sync_clip(self, clip: str) -> None:
        self._call_actors("sync_clip", {_get_actor_index(clip, len(self.actors)): (clip,)})

    def sync_all_clips(self) -> None:
        self._call_all_actors("sync_all_clips")

    def _call_actors(self, method_name: str, arguments_by_actor: dict[int, Any]) -> list[Any]:
        """Call the actors whose indices are the keys of `arguments_by_actor`, concurrently."""
        return ray.get(
            [
                self.actors[i].call_method.remote(method_name, *arguments_by_actor[i])
                for i in arguments_by_actor
            ]
        )

    def _call_all_actors(self, method_name: str, *arguments: Any) -> list[Any]:
        return self._call_actors(method_name, dict.fromkeys(range(len(self.actors)), arguments))

    def _group_rows_by_actor(self, clip_ids: Sequence[str]) -> dict[int, list[int]]:
        rows_by_actor = defaultdict(list)
        for row_index, clip_id in enumerate(clip_ids):
            rows_by_actor[_get_actor_index(clip_id, len(self.actors))].append(row_index)
        return rows_by_actor


class SharedIndexPool(IndexPool):
    """Detached actors, shared by `name`, that exit when idle for `idle_timeout_seconds`."""

    def __init__(
        self,
        name: str,
        stored_vectors: StoredVectors | None,
        mutable_vectors: MutableVectorSource,
        actor_count: int,
        idle_timeout_seconds: float,
    ) -> None:
        self._name = name
        self._load_index: IndexLoader = lambda clip_filter: LiveIndex(
            stored_vectors.read_vectors(clip_filter) if stored_vectors else (),
            mutable_vectors,
            clip_filter,
        )
        self._idle_timeout_seconds = idle_timeout_seconds
        super().__init__(self._get_or_create_actors(actor_count))

    def _call_actors(self, method_name: str, arguments_by_actor: dict[int, Any]) -> list[Any]:
        try:
            return super()._call_actors(method_name, arguments_by_actor)
        except ActorDiedError:
            self.actors = self._get_or_create_actors(len(self.actors))
            return super()._call_actors(method_name, arguments_by_actor)

    def _get_or_create_actors(self, actor_count: int) -> list[Any]:
        has_gpus = has_gpu_support() and ray.cluster_resources().get("GPU")
        return [
            IndexShardActor.options(
                name=f"{self._name}-{actor_index}-of-{actor_count}",
                namespace=NAMESPACE,
                get_if_exists=True,
                lifetime="detached",
                num_gpus=GPU_FRACTION_PER_ACTOR if has_gpus else 0,
                # Rebuilding the search index takes seconds, and must not block other requests.
                max_concurrency=8,
            ).remote(self._load_index, actor_index, actor_count, self._idle_timeout_seconds)
            for actor_index in range(actor_count)
        ]


@contextmanager
def open_index_pool(vectors: StoredVectors, actor_count: int | None = None) -> Iterator[IndexPool]:
    """Yield a pool of `actor_count` actors, by default one per `FRAMES_PER_ACTOR` frames."""
    connect_to_cluster()
    frame_count = vectors.store.count_total_frames("fps")
    actor_count = actor_count or math.ceil(frame_count / FRAMES_PER_ACTOR) or 1

    def load_index(clip_filter: Callable[[str], bool]) -> FaissIndex:
        return FaissIndex(vectors.read_vectors(clip_filter))

    actors = [IndexShardActor.remote(load_index, i, actor_count) for i in range(actor_count)]
    try:
        yield IndexPool(actors)
    finally:
        for actor in actors:
            ray.kill(actor)


def _get_actor_index(clip_id: str, actor_count: int) -> int:
    # Unlike `hash`, CRC-32 is the same in every process.
    return zlib.crc32(clip_id.encode()) % actor_count


def _invert_grouping(rows_by_actor: dict[int, list[int]]) -> np.ndarray:
    """Return the permutation that restores the input order of results in `rows_by_actor` order."""
    return np.argsort(list(chain.from_iterable(rows_by_actor.values())))
