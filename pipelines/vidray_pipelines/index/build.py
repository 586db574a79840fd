"""`index`: embed the frames of every shard that has no vectors yet."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow.compute as pc

from vidray.models.encoders import load_encoder
from vidray.models.encoders.vector_migration import migrate_legacy_vectors
from vidray.models.export import resolve_encoder_name
from vidray.runtime.limits import MAX_WORKERS, validate_integer
from vidray.runtime.progress import show_progress
from vidray.store import Store
from vidray.store.vectors import StoredVectors
from vidray_pipelines.cluster.executor import ModelWorkload
from vidray_pipelines.cluster.executor_selection import select_model_executor
from vidray_pipelines.cluster.paths import require_shared_directory
from vidray_pipelines.index.shards import ShardEmbedder
from vidray_pipelines.tracking import resolve_model

logger = logging.getLogger(__name__)

MAX_LOCAL_FRAMES = 4096


@dataclass(frozen=True)
class IndexReport:
    """The store has `frames` frames, of which this call embedded `embedded` with `encoder`."""

    frames: int
    embedded: int
    encoder: str


def index(
    store: str | Path, *, model: str | Path | None = None, workers: int | None = None
) -> IndexReport:
    """Embed the `fps` view of `store` with the image encoder of `model`."""
    if workers is not None:
        validate_integer("workers", workers, 1, MAX_WORKERS)
    opened_store, encoder_name = Store.open(store), resolve_encoder_name(resolve_model(model))
    stored_vectors = StoredVectors(opened_store, load_encoder(encoder_name).encoder_id)
    embedded_count = embed_missing_shards(stored_vectors, workers)
    return IndexReport(
        opened_store.count_total_frames("fps"), embedded_count, stored_vectors.encoder.name
    )


def ensure_index(store: Store, encoder_name: str) -> StoredVectors:
    """Return the vectors of `store` for `encoder_name`, after embedding any missing shards."""
    stored_vectors = StoredVectors(store, load_encoder(encoder_name).encoder_id)
    migrate_legacy_vectors(stored_vectors)
    stored_vectors.check_encoder()
    embed_missing_shards(stored_vectors)
    return stored_vectors


def embed_missing_shards(vectors: StoredVectors, worker_count: int | None = None) -> int:
    """Embed the shards that are missing from `vectors`, and return their total frame count."""
    migrate_legacy_vectors(vectors)
    if not (missing_shards := vectors.find_missing_shards()):
        return 0
    require_shared_directory(vectors.store.location, "The store")
    vectors.write_description()
    clips = vectors.store.clips().filter(pc.field("shard").isin(missing_shards))
    frame_count = pc.sum(clips["fps_frames"]).as_py()
    logger.info("Embedding %d frames of %d shards", frame_count, len(missing_shards))
    with show_progress("Indexing", frame_count) as progress_callback:
        workload = ModelWorkload("Indexing", vectors.encoder.name, worker_count)
        executor = select_model_executor(workload, frame_count, MAX_LOCAL_FRAMES)
        executor.map_batches(partial(ShardEmbedder, vectors), missing_shards, progress_callback)
    return frame_count
