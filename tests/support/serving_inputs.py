"""Inputs for the service: exported models, videos and indexed stores."""

import numpy as np

from support.stores import make_store
from support.videos import create_texture_frames, encode_video
from vidray.models import export
from vidray.models.encoders import load_encoder
from vidray.schema import FrameSettings
from vidray.store.vectors import ClipVectors, StoredVectors


def export_model(directory, generator, retriever, frame_settings=None):
    """Export a SeViT model from pretrained components, and return `directory` as a string."""
    from vidray.models.sevit.config import SevitConfig
    from vidray.models.sevit.model import Sevit

    config = SevitConfig(generator=generator, retriever=retriever, max_output_tokens=4, test_k=3)
    directory.mkdir(exist_ok=True)
    export.export_model(Sevit(config, trainable=True), frame_settings or FrameSettings(), directory)
    return str(directory)


def replace_symlink(link_path, target):
    """Atomically make `link_path` a symbolic link to `target`."""
    link_path.with_suffix(".new").symlink_to(target)
    link_path.with_suffix(".new").rename(link_path)


def write_textured_video(path, seconds=6, seed=0, **options):
    """Write a video to `path` whose frames are all distinct, so that no retrieval scores tie."""
    return encode_video(path, create_texture_frames(4 * seconds, seed=seed), fps=4, **options)


def create_indexed_store(path, clips, encoder_name):
    """Store `clips` and their `encoder_name` vectors at `path` without Ray; return the location."""
    store, encoder = make_store(path, clips), load_encoder(encoder_name)
    stored_vectors = StoredVectors(store, encoder.encoder_id)
    stored_vectors.write_description()
    for shard in stored_vectors.find_missing_shards():
        shard_vectors = [
            ClipVectors(clip_id, np.array(frames.seconds), encoder.embed_images(frames.jpegs))
            for clip_id, frames in store.read_shard(shard, "fps")
        ]
        stored_vectors.write_shard(shard, shard_vectors)
    return store.location
