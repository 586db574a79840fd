"""Embedding the frames of a store's shard."""

import hashlib
import time
import zlib

import numpy as np

from vidray.models.encoders import load_encoder
from vidray.schema import JpegFrames
from vidray.storage.disk_cache import DiskCache
from vidray.store.vectors import ClipVectors, StoredVectors
from vidray_pipelines.cluster.executor import BatchWorker, Callback

FRAMES_PER_CHUNK = 512
MIN_CACHED_CHUNK_SECONDS = 5.0
"""A chunk that is embedded faster than this is cheaper to recompute than to cache."""


class ShardEmbedder(BatchWorker[str, int]):
    """Writes a shard's vectors, and emits the number of frames finished since the last result.

    Finished chunks stay in the node's disk cache until the shard is written, for reuse by a retry.
    """

    def __init__(self, vectors: StoredVectors) -> None:
        self._vectors = vectors
        self._encoder = load_encoder(vectors.encoder.name)
        self._cache = DiskCache()
        self._cache_keys: list[str] = []

    def process_batch(self, shard: str, emit_result: Callback[int]) -> None:
        clip_vectors: list[ClipVectors] = []
        pending_clips: dict[str, JpegFrames] = {}
        # Group clips until they reach `FRAMES_PER_CHUNK`, since one short clip underutilizes a GPU.
        for clip_id, clip_frames in self._vectors.store.read_shard(shard, "fps"):
            pending_clips[clip_id] = clip_frames
            if sum(len(frames.jpegs) for frames in pending_clips.values()) >= FRAMES_PER_CHUNK:
                clip_vectors += self._embed_clips(shard, pending_clips, emit_result)
                pending_clips = {}
        if pending_clips:
            clip_vectors += self._embed_clips(shard, pending_clips, emit_result)
        self._vectors.write_shard(shard, clip_vectors)
        while self._cache_keys:
            self._cache.delete_entry(self._cache_keys.pop())

    def _embed_clips(
        self, shard: str, frames_by_clip: dict[str, JpegFrames], progress_callback: Callback[int]
    ) -> list[ClipVectors]:
        """Embed each distinct frame of `frames_by_clip` once."""
        jpegs = [jpeg for frames in frames_by_clip.values() for jpeg in frames.jpegs]
        unique_jpegs = list(dict.fromkeys(jpegs))
        chunk_vectors = [
            self._embed_chunk(shard, unique_jpegs[i : i + FRAMES_PER_CHUNK], progress_callback)
            for i in range(0, len(unique_jpegs), FRAMES_PER_CHUNK)
        ]
        progress_callback(len(jpegs) - len(unique_jpegs))
        row_indices = {jpeg: index for index, jpeg in enumerate(unique_jpegs)}
        frame_vectors = np.concatenate(chunk_vectors)[[row_indices[jpeg] for jpeg in jpegs]]
        end_offsets = np.cumsum([len(frames.jpegs) for frames in frames_by_clip.values()])
        vectors_per_clip = np.split(frame_vectors, end_offsets[:-1])
        return [
            ClipVectors(clip_id, np.array(frames.seconds), vectors)
            for (clip_id, frames), vectors in zip(
                frames_by_clip.items(), vectors_per_clip, strict=True
            )
        ]

    def _embed_chunk(
        self, shard: str, jpegs: list[bytes], progress_callback: Callback[int]
    ) -> np.ndarray:
        """Return the float16 vectors [frames, width] of `jpegs`, from the cache if possible."""
        encoder_id, checksums = self._vectors.encoder, [zlib.crc32(jpeg) for jpeg in jpegs]
        key_fields = (encoder_id.fingerprint, encoder_id.checksum, shard, checksums)
        cache_key = f"index-{hashlib.sha256(repr(key_fields).encode()).hexdigest()}"
        self._cache_keys.append(cache_key)
        if cached_bytes := self._cache.read_entry(cache_key):
            progress_callback(len(jpegs))
            return np.frombuffer(cached_bytes, np.float16).reshape(len(jpegs), -1)
        start_time = time.monotonic()
        vectors = self._encoder.embed_images(jpegs, progress_callback)
        if time.monotonic() - start_time >= MIN_CACHED_CHUNK_SECONDS:
            self._cache.write_entry(cache_key, vectors.tobytes())
        return vectors
