"""Ingesting small sources quickly, and corrupting the resulting stores."""

import threading
from pathlib import Path

import numpy as np

from support.stores import read_colors, write_color_video
from vidray.frames.decode import read_jpegs
from vidray.schema import EncoderId
from vidray.store import Store
from vidray.store.vectors import ClipVectors, StoredVectors

ENCODER = EncoderId("test-encoder", "1")
CLIP_COLORS = {"a.mp4": "rg", "b.mp4": "bb", "c.mp4": "grb"}


def use_in_process_decoder(monkeypatch):
    """Decode without Ray or a subprocess. Return the list of the file names decoded so far."""
    decoded_names = []

    class InProcessDecoder:
        def __init__(self):
            self.cancel_event = threading.Event()

        def decode_clip(self, path, settings, timeout_seconds, **options):
            decoded_names.append(Path(path).name)
            return read_jpegs(path, settings, **options)

        def close(self):
            pass

    monkeypatch.setattr("vidray_pipelines.ingest.decoding.IsolatedDecoder", InProcessDecoder)
    monkeypatch.setattr("vidray_pipelines.cluster.connection.is_ray_available", lambda: False)
    return decoded_names


def write_videos(directory):
    for file_name, colors in CLIP_COLORS.items():
        write_color_video(directory / file_name, colors)
    return directory


def write_manifest(path, header, *rows):
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_clip_colors(location):
    store = Store.open(location)
    return {clip_id: read_colors(store, clip_id) for clip_id in store.clips()["id"].to_pylist()}


def read_labeled_colors(location):
    """Return each sample's text and clip colors in the store at `location`; assert unique ids."""
    store = Store.open(location)
    samples = store.samples().to_pylist()
    assert len({sample["id"] for sample in samples}) == len(samples)
    return sorted((sample["text"], read_colors(store, sample["clip"])) for sample in samples)


def embed_missing_shards(store):
    """Write the missing vectors of `store` from frame bytes alone. Return their clip ids."""
    stored_vectors = StoredVectors(store, ENCODER)
    stored_vectors.write_description()
    embedded_ids = []
    for shard in stored_vectors.find_missing_shards():
        shard_vectors = [
            ClipVectors(
                clip_id, np.array(frames.seconds), np.stack([*map(embed_frame, frames.jpegs)])
            )
            for clip_id, frames in store.read_shard(shard, "fps")
        ]
        stored_vectors.write_shard(shard, shard_vectors)
        embedded_ids += [clip_vectors.clip for clip_vectors in shard_vectors]
    return sorted(embedded_ids)


def embed_frame(jpeg):
    vector = np.random.default_rng(list(jpeg[-64:])).normal(size=16)
    return (vector / np.linalg.norm(vector)).astype(np.float16)


def read_vectors(store, encoder=ENCODER):
    return {
        clip_vectors.clip: (clip_vectors.seconds.tolist(), clip_vectors.vectors.tolist())
        for clip_vectors in StoredVectors(store, encoder).read_vectors()
    }


def flip_byte(path, index, mask=0xFF):
    """XOR the byte at `index` with `mask`. Replace `path`, since open readers memory-map it."""
    content = bytearray(path.read_bytes())
    content[index] ^= mask
    path.unlink()
    path.write_bytes(content)


def locate_clip_frames(location, clip_id):
    """Return the path of the shard of `clip_id`, and the offset of its first JPEG."""
    [row] = [row for row in Store.open(location).clips().to_pylist() if row["id"] == clip_id]
    return Path(location, "shards", f"{row['shard']}.arrow"), row["offset"]


def corrupt_first_frame(location, clip_id):
    path, offset = locate_clip_frames(location, clip_id)
    flip_byte(path, offset + 200)
    return path
