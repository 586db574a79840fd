"""Latency and recall of library-wide search, against a NumPy scan.

    python tests/benchmarks/search.py [--frames 1000000] [--clip-frames 15 300 3600]

The vectors are synthetic, shaped like CLIP's: a large common component, a power-law spectrum,
topics of unequal size, and clips made of shots of nearly equal frames. Queries are like text: they
have their own common component, and a cosine of about 0.3 with the frame that they describe.
"""

import argparse
import json
import time

import faiss
import numpy as np

from vidray.retrieval.frame_index import FaissIndex
from vidray.store.vectors import ClipVectors

VECTOR_WIDTH = 512
TOPIC_COUNT = 300
FRAMES_PER_SHOT = 5
TOP_K = 10


def normalize_vectors(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def generate_clustered_vectors(
    frame_count, frames_per_clip, query_count, width=VECTOR_WIDTH, seed=0
):
    """Return clips totalling `frame_count` frames, and `query_count` single-frame queries."""
    rng = np.random.default_rng(seed)
    spectrum = normalize_vectors(np.arange(1, width + 1, dtype=np.float32) ** -0.4)

    def sample_noise(*shape):
        return rng.standard_normal((*shape, width), np.float32) * spectrum

    image_mean, text_mean, topic_vectors = (
        normalize_vectors(sample_noise()),
        normalize_vectors(sample_noise()),
        sample_noise(TOPIC_COUNT),
    )
    topic_weights = 1 / np.arange(1, TOPIC_COUNT + 1)
    clips = []
    topic_indices = rng.choice(
        TOPIC_COUNT, frame_count // frames_per_clip, p=topic_weights / topic_weights.sum()
    )
    for clip_index, topic_index in enumerate(topic_indices):
        shot_vectors = sample_noise(-(-frames_per_clip // FRAMES_PER_SHOT)).repeat(
            FRAMES_PER_SHOT, axis=0
        )[:frames_per_clip]
        content_vectors = (
            0.4 * topic_vectors[topic_index]
            + 0.4 * sample_noise()
            + 0.35 * shot_vectors
            + 0.2 * sample_noise(frames_per_clip)
        )
        vectors = normalize_vectors(0.72 * image_mean + content_vectors).astype(np.float16)
        clips.append(
            ClipVectors(f"clip{clip_index}", np.arange(frames_per_clip, dtype=float), vectors)
        )
    described_vectors = [clips[i].vectors[0] for i in rng.integers(len(clips), size=query_count)]
    content_vectors = np.array(described_vectors, np.float32) - 0.72 * image_mean
    query_vectors = normalize_vectors(
        0.75 * text_mean
        + 0.25 * image_mean
        + 0.25 * content_vectors
        + 0.55 * sample_noise(query_count)
    )
    return clips, query_vectors.astype(np.float32)


def compute_recall(clips, query_vectors, hit_lists):
    max_scores = np.array(
        [(clip.vectors.astype(np.float32) @ query_vectors.T).max(axis=0) for clip in clips]
    )
    expected_clip_sets = [
        {clips[i].clip for i in column} for column in np.argsort(-max_scores, axis=0)[:TOP_K].T
    ]
    intersections = [
        expected_clips & {hit.clip for hit in hits}
        for expected_clips, hits in zip(expected_clip_sets, hit_lists, strict=True)
    ]
    return np.mean([len(intersection) for intersection in intersections]) / TOP_K


def measure_search(frame_count, frames_per_clip, query_count):
    clips, query_vectors = generate_clustered_vectors(frame_count, frames_per_clip, query_count)
    index = FaissIndex(clips)
    start_time = time.perf_counter()
    index.rebuild_search_index()
    build_seconds = time.perf_counter() - start_time
    hit_lists, latencies_ms = [], []
    for query_vector in query_vectors:
        start_time = time.perf_counter()
        hit_lists.append(index.search_clips(query_vector, TOP_K))
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    p50_ms, p99_ms = np.percentile(latencies_ms, [50, 99]).round(1)
    return {
        "frames": len(clips) * frames_per_clip,
        "clip_frames": frames_per_clip,
        "build_seconds": round(build_seconds, 1),
        "p50_ms": p50_ms,
        "p99_ms": p99_ms,
        "recall_at_10": round(compute_recall(clips, query_vectors, hit_lists), 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--clip-frames", type=int, nargs="+", default=[15, 300, 3600])
    parser.add_argument("--queries", type=int, default=200)
    arguments = parser.parse_args()
    faiss.omp_set_num_threads(1)
    for frames_per_clip in arguments.clip_frames:
        print(
            json.dumps(measure_search(arguments.frames, frames_per_clip, arguments.queries)),
            flush=True,
        )
