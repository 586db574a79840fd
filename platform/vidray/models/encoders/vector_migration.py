"""Reusing the frame vectors of vidray 0.2.0, whose fingerprint covers only the encoder's weights.

An encoder with OpenAI's settings still has that fingerprint. Any other encoder may use those
vectors only if it reproduces one frame of up to `MAX_SAMPLED_CLIPS` clips with a cosine similarity
of at least `MIN_COSINE`, since the vectors do not record their settings.
"""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow.compute as pc

from vidray.models.encoders import load_encoder
from vidray.store.vectors import StoredVectors

MAX_SAMPLED_CLIPS = 16
MIN_COSINE = 0.999


def find_legacy_vectors(vectors: StoredVectors) -> StoredVectors | None:
    """Return the same encoder's 0.2.0 vectors, if they have shards that `vectors` lacks."""
    store, encoder = vectors.store, load_encoder(vectors.encoder.name)
    legacy_fingerprint = encoder.compute_legacy_fingerprint()
    if legacy_fingerprint == vectors.encoder.fingerprint:
        return None
    legacy_vectors = StoredVectors(store, replace(vectors.encoder, fingerprint=legacy_fingerprint))
    clip_ids = list(_map_reusable_clips_to_shards(legacy_vectors, vectors))
    if not clip_ids:
        return None
    sampled_indices = np.linspace(0, len(clip_ids) - 1, MAX_SAMPLED_CLIPS, dtype=int)
    jpegs: list[bytes] = []
    stored_vectors = []
    for clip_vectors in legacy_vectors.read_vectors(
        {clip_ids[clip_index] for clip_index in sampled_indices}.__contains__
    ):
        middle_index = len(clip_vectors.seconds) // 2
        jpegs += store.frames(clip_vectors.clip, "fps", [middle_index]).jpegs
        stored_vectors.append(clip_vectors.vectors[middle_index].astype(np.float32))
    recomputed_vectors = encoder.embed_images(jpegs).astype(np.float32)
    norms = np.linalg.norm(recomputed_vectors, axis=1) * np.linalg.norm(stored_vectors, axis=1)
    cosines = (recomputed_vectors * stored_vectors).sum(axis=1) / norms
    return legacy_vectors if cosines.min() >= MIN_COSINE else None


def migrate_legacy_vectors(vectors: StoredVectors) -> None:
    """Move the result of `find_legacy_vectors` into `vectors`. This is idempotent."""
    if not (legacy_vectors := find_legacy_vectors(vectors)):
        return
    vectors.write_description()
    shard_by_clip = _map_reusable_clips_to_shards(legacy_vectors, vectors)
    legacy_entries = legacy_vectors.read_vectors(shard_by_clip.__contains__)
    for shard, shard_entries in groupby(legacy_entries, lambda entry: shard_by_clip[entry.clip]):
        vectors.write_shard(shard, list(shard_entries))
    # Otherwise an encoder with the same weights and OpenAI's settings would reuse `legacy_vectors`.
    legacy_vectors.delete_all_vectors()


def _map_reusable_clips_to_shards(
    legacy_vectors: StoredVectors, vectors: StoredVectors
) -> dict[str, str]:
    """Return the shard of each clip that has valid `legacy_vectors` and no `vectors`."""
    reusable_shards = set(vectors.find_missing_shards()) - set(legacy_vectors.find_missing_shards())
    if not reusable_shards:
        return {}
    clip_table = vectors.store.clips().filter(pc.field("shard").isin(list(reusable_shards)))
    return dict(zip(clip_table["id"].to_pylist(), clip_table["shard"].to_pylist(), strict=True))
