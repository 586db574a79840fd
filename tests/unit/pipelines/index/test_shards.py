"""Resuming the embedding of a shard from the chunks in the disk cache."""

import hashlib
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from vidray.schema import EncoderId, JpegFrames
from vidray.storage.disk_cache import DiskCache
from vidray_pipelines.index import shards

JPEGS_BY_CLIP = {
    "long": [b"frame %d" % (index // 2) for index in range(20)],
    "short": [b"frame 0", b"other"],
}
ENCODER_ID = EncoderId("clip", "fingerprint", "checksum")


def compute_fake_embedding(jpeg):
    return np.frombuffer(hashlib.sha256(jpeg).digest(), np.uint8).astype(np.float16)


class RecordingEncoder:
    def __init__(self, max_frame_count=None):
        self.jpegs = []
        self.max_frame_count = max_frame_count

    def embed_images(self, jpegs, progress_callback):
        if len(self.jpegs) == self.max_frame_count:
            raise KeyboardInterrupt
        self.jpegs += jpegs
        progress_callback(len(jpegs))
        return np.stack([compute_fake_embedding(jpeg) for jpeg in jpegs])


def count_embedded_frames(encoder, encoder_id=ENCODER_ID, jpegs_by_clip=JPEGS_BY_CLIP):
    """Embed `jpegs_by_clip`, check the vectors, and return how many frames `encoder` received."""
    written_vectors, progress_increments = [], []
    shard_entries = [
        (clip_id, JpegFrames(jpegs, range(len(jpegs)))) for clip_id, jpegs in jpegs_by_clip.items()
    ]
    stored_vectors = SimpleNamespace(
        encoder=encoder_id,
        store=SimpleNamespace(read_shard=lambda shard, view: shard_entries),
        write_shard=lambda shard, shard_vectors: written_vectors.extend(shard_vectors),
    )
    with patch.object(shards, "load_encoder", return_value=encoder):
        shards.ShardEmbedder(stored_vectors).process_batch("shard", progress_increments.append)
    assert [clip_vectors.clip for clip_vectors in written_vectors] == list(jpegs_by_clip)
    for clip_vectors in written_vectors:
        np.testing.assert_array_equal(
            clip_vectors.vectors,
            list(map(compute_fake_embedding, jpegs_by_clip[clip_vectors.clip])),
        )
    assert sum(progress_increments) == sum(map(len, jpegs_by_clip.values()))
    return len(encoder.jpegs)


@pytest.fixture
def interrupted_shard(monkeypatch, tmp_path):
    """Embeds 8 of the 10 distinct frames of `JPEGS_BY_CLIP["long"]` before `KeyboardInterrupt`."""
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path))
    monkeypatch.setattr(shards, "FRAMES_PER_CHUNK", 4)
    monkeypatch.setattr(shards, "MIN_CACHED_CHUNK_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        count_embedded_frames(RecordingEncoder(max_frame_count=8))


def test_embedder_retry_embeds_only_unfinished_frames(interrupted_shard):
    assert count_embedded_frames(RecordingEncoder()) == 4
    assert not list(DiskCache().directory.iterdir())


def test_embedder_retry_ignores_vectors_of_another_encoder(interrupted_shard):
    assert count_embedded_frames(RecordingEncoder(), replace(ENCODER_ID, checksum="other")) == 12


def test_embedder_retry_ignores_vectors_of_changed_frames(interrupted_shard):
    reversed_jpegs = {"long": JPEGS_BY_CLIP["long"][::-1]}
    assert count_embedded_frames(RecordingEncoder(), jpegs_by_clip=reversed_jpegs) == 10


def test_embedder_retry_ignores_truncated_cache_entries(interrupted_shard):
    for path in DiskCache().directory.iterdir():
        path.write_bytes(path.read_bytes()[:-8])
    assert count_embedded_frames(RecordingEncoder()) == 12
