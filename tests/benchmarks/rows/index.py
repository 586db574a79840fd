"""Times the embedding of stored frames, from JPEG to unit vector, against fp32 open_clip."""

import shutil
from functools import partial

import numpy as np
import open_clip
import torch
from commands import run_vidray
from timing import Result, build_speedup_result, format_duration, get_run_times, time_interleaved

from support.reference_sevit import decode_jpegs, embed_reference_images, load_reference_clip
from vidray import Store
from vidray.models.encoders import load_encoder
from vidray.runtime.devices import get_default_device
from vidray.schema import convert_table_to_samples
from vidray.store.vectors import StoredVectors

TARGET_SPEEDUP = 6
STOCK_BATCH_SIZES = (4, 16)
MIN_MEAN_COSINE = 0.98
MAX_RECALL_DROP = 1.0


def read_jpegs_by_clip(store):
    return {
        clip_id: store.frames(clip_id, "fps").jpegs for clip_id in store.clips()["id"].to_pylist()
    }


def measure_row(inputs):
    config, model_options = inputs.get_sevit_config()
    # Use complete clips, since the number of duplicate frames affects the work.
    jpegs_by_clip = read_jpegs_by_clip(
        inputs.ensure_store("captions", inputs.scale_input_size(2), "test")
    )
    jpegs = [jpeg for clip_jpegs in jpegs_by_clip.values() for jpeg in clip_jpegs]
    clip_model, transform = load_reference_clip(config.retriever)
    clip_model.to(get_default_device())

    def embed_with_stock(batch_size, jpegs):
        return embed_reference_images(clip_model, transform, decode_jpegs(jpegs), batch_size)

    embed_with_vidray = load_encoder(config.retriever).embed_images
    for embed_images in (embed_with_vidray, partial(embed_with_stock, 4)):
        embed_images(jpegs[:4])
    trial_calls = {
        stock_batch_size: partial(
            embed_with_stock, stock_batch_size, jpegs[: max(STOCK_BATCH_SIZES)]
        )
        for stock_batch_size in STOCK_BATCH_SIZES
    }
    stock_batch_size, _ = min(
        time_interleaved(trial_calls, 1).items(), key=lambda pair: pair[1].median_seconds
    )

    calls = {
        "vidray": partial(embed_with_vidray, jpegs),
        "peer": partial(embed_with_stock, stock_batch_size, jpegs),
    }
    timings = time_interleaved(calls, inputs.get_repeat_count(3))
    cosines = (timings["vidray"].first_output * timings["peer"].first_output).sum(axis=1)
    yield build_speedup_result(
        "index, per stored frame",
        timings["vidray"].median_seconds / len(jpegs),
        f"fp32 open_clip, batch {stock_batch_size}",
        timings["peer"].median_seconds / len(jpegs),
        TARGET_SPEEDUP,
        is_equivalent=bool(cosines.mean() >= MIN_MEAN_COSINE),
        note=f"{len(jpegs)} frames, models loaded, {torch.get_num_threads()} threads; "
        f"cosine with stock: mean {cosines.mean():.4f}, least {cosines.min():.4f}",
        runs=get_run_times(timings),
    )
    if inputs.options.recall:
        yield compare_recall(
            inputs, config, model_options, clip_model, partial(embed_with_stock, stock_batch_size)
        )


def compare_recall(inputs, config, model_options, clip_model, embed_stock_frames):
    """Compare text-to-video R@1 by each clip's best frame, with text vectors from `clip_model`."""
    source_store = inputs.ensure_store("captions", inputs.options.recall, "test")
    jpegs_by_clip, captions = (
        read_jpegs_by_clip(source_store),
        convert_table_to_samples(source_store.samples()),
    )
    encoder_id = load_encoder(config.retriever).encoder_id

    @torch.inference_mode()
    def save_stock_vectors(output_path):
        token_ids = open_clip.SimpleTokenizer()([caption.text for caption in captions])
        text_vectors = [
            clip_model.encode_text(token_batch.to(get_default_device())).cpu()
            for token_batch in token_ids.split(64)
        ]
        np.savez(
            output_path,
            *map(embed_stock_frames, jpegs_by_clip.values()),
            texts=torch.cat(text_vectors).numpy(),
        )

    stock_vectors = np.load(
        inputs.ensure_cached_path(
            f"stock-{encoder_id.fingerprint}-{len(jpegs_by_clip)}.npz", save_stock_vectors
        )
    )

    def compute_recall(vectors):
        scores = np.stack(
            [(stock_vectors["texts"] @ frame_vectors.T).max(axis=1) for frame_vectors in vectors]
        )
        top_clip_ids = np.array(list(jpegs_by_clip))[scores.argmax(axis=0)]
        return 100 * float(np.mean(top_clip_ids == [caption.clip for caption in captions]))

    # Index a copy, so that the command finds no vectors from an earlier run.
    store_copy = shutil.copytree(
        source_store.location, inputs.create_temporary_directory() / "store"
    )
    run_index = partial(
        run_vidray, "index", store_copy, *model_options, home=inputs.create_temporary_directory()
    )
    [timing] = time_interleaved({"vidray": run_index}, 1).values()
    stored_vectors = {
        entry.clip: entry.vectors
        for entry in StoredVectors(Store.open(store_copy), encoder_id).read_vectors()
    }
    vidray_recall = compute_recall(
        stored_vectors[clip_id].astype(np.float32) for clip_id in jpegs_by_clip
    )
    stock_recall = compute_recall(
        stock_vectors[f"arr_{clip_index}"] for clip_index in range(len(jpegs_by_clip))
    )
    return Result(
        f"index, R@1 of {len(captions):,} captions among {len(jpegs_by_clip)} clips",
        f"{vidray_recall:.1f}",
        f"fp32 open_clip: {stock_recall:.1f}",
        target=f"within {MAX_RECALL_DROP:g} point",
        meets_target=vidray_recall >= stock_recall - MAX_RECALL_DROP,
        note="the whole command took "
        f"{format_duration(timing.median_seconds / timing.first_output['frames'])} a frame",
    )
