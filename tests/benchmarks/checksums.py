"""Measures the CPU time that checksums add to loading frames, samples and vectors.

python tests/benchmarks/checksums.py STORE
"""

import argparse
import tempfile
import time
from dataclasses import replace

import numpy as np
import simplejpeg
from large_store import create_store
from timing import time_interleaved

from vidray.retrieval.frame_index import FaissIndex
from vidray.schema import EncoderId
from vidray.store import Store, vectors
from vidray.store.vectors import ClipVectors

REPEAT_COUNT = 15
VECTOR_WIDTH = 512


def measure_min_cpu_seconds(**calls):
    timings = time_interleaved(
        calls, REPEAT_COUNT, reduce_output=lambda output: None, clock=time.process_time
    )
    return [min(timing.run_seconds) for timing in timings.values()]


def print_overhead(case_name, check_seconds, load_seconds):
    overhead_fraction = check_seconds / load_seconds
    print(
        f"{case_name}: {1000 * check_seconds:.2f} ms on {1000 * load_seconds:.1f} ms, "
        f"{overhead_fraction:.1%}"
    )


def measure_frame_checksum_overhead(store_location, frame_indices):
    checked_store, unchecked_store = Store.open(store_location), Store.open(store_location)
    for shard in unchecked_store.shards():
        assert unchecked_store._open_shard(shard).has_checksums, (
            "Run `vidray compact` on a store of format 1."
        )
        unchecked_store._open_shard(shard).has_checksums = False
    clip_ids = checked_store.clips()["id"].to_pylist()

    def read_jpegs(store):
        return [
            jpeg
            for clip_id in clip_ids
            for jpeg in store.frames(clip_id, "count", frame_indices).jpegs
        ]

    jpegs = read_jpegs(checked_store)
    checked_seconds, read_seconds = measure_min_cpu_seconds(
        checked=lambda: read_jpegs(checked_store), unchecked=lambda: read_jpegs(unchecked_store)
    )
    [decode_seconds] = measure_min_cpu_seconds(
        decode=lambda: [simplejpeg.decode_jpeg(jpeg).shape for jpeg in jpegs]
    )
    case_name, check_seconds = (
        f"{len(frame_indices)} frames per clip",
        checked_seconds - read_seconds,
    )
    print_overhead(f"{case_name}, as JPEG bytes", check_seconds, read_seconds)
    print_overhead(f"{case_name}, as pixels", check_seconds, read_seconds + decode_seconds)


def measure_sample_checksum_overhead(clip_count):
    with tempfile.TemporaryDirectory() as directory:
        create_store(directory, clip_count)
        store = Store.open(directory)
        manifest = replace(store.manifest, checksums={})
        check_seconds, load_seconds = measure_min_cpu_seconds(
            check=lambda: [
                store.files.read_buffer(*checksum_entry)
                for checksum_entry in store.manifest.checksums.items()
            ],
            load=lambda: Store(store.files, manifest).samples(),
        )
    print_overhead(f"{clip_count:,} samples", check_seconds, load_seconds)


def measure_vector_checksum_overhead(clip_count, frame_count):
    frame_vectors = (
        np.random.default_rng(0).normal(size=(frame_count, VECTOR_WIDTH)).astype(np.float16)
    )
    with tempfile.TemporaryDirectory() as directory:
        create_store(directory, clip_count)
        store = Store.open(directory)
        stored_vectors = vectors.StoredVectors(store, EncoderId("random", "0"))
        timestamps = np.arange(frame_count, dtype=float)
        clip_ids = store.clips()["id"].to_pylist()
        stored_vectors.write_shard(
            "0", [ClipVectors(clip_id, timestamps, frame_vectors) for clip_id in clip_ids]
        )
        vector_entries = list(stored_vectors.read_vectors())
        check_seconds, read_seconds, search_seconds = measure_min_cpu_seconds(
            check=lambda: [
                vectors._compute_checksum(entry.clip, entry.seconds, entry.vectors)
                for entry in vector_entries
            ],
            read=lambda: FaissIndex(stored_vectors.read_vectors()),
            search=lambda: FaissIndex(stored_vectors.read_vectors()).search_clips(
                frame_vectors[0].astype(np.float32), 1
            ),
        )
    case_name = f"{clip_count:,} clips of {frame_count:,} vectors"
    print_overhead(f"{case_name}, into memory", check_seconds, read_seconds - check_seconds)
    print_overhead(f"{case_name}, to the first hit", check_seconds, search_seconds - check_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="A store of real videos.")
    store_location = parser.parse_args().store
    measure_frame_checksum_overhead(store_location, [0, 8, 16, 24, 31])
    measure_frame_checksum_overhead(store_location, range(32))
    measure_sample_checksum_overhead(300_000)
    measure_vector_checksum_overhead(2000, 15)
    measure_vector_checksum_overhead(10, 3600)


if __name__ == "__main__":
    main()
