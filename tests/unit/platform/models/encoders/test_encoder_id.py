"""Stored vectors are keyed by the encoder's weights and settings."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vidray
from support.clip_variants import change_unsampled_weight, copy_clip_model, edit_clip_weights
from support.models import create_random_clip_model
from support.stores import make_store
from vidray.errors import ModelError, StoreError
from vidray.models.encoders import load_encoder
from vidray.store.vectors import StoredVectors
from vidray.tasks import get_task_class
from vidray_pipelines.index.build import embed_missing_shards, ensure_index, index

SQUASH_SETTINGS = {"preprocess_cfg": {"resize_mode": "squash"}}
NON_OPENAI_SETTINGS = [
    SQUASH_SETTINGS,
    {"preprocess_cfg": {"mean": [0.5, 0.5, 0.5]}},
    {"preprocess_cfg": {"std": [0.5, 0.5, 0.5]}},
    {"model_cfg": {"quick_gelu": False}},
]


@pytest.fixture
def two_shard_store(video_file, tmp_path):
    return make_store(tmp_path / "store", {"a": video_file, "b": video_file}, clips_per_shard=1)


def compute_encoder_id(encoder_name):
    return load_encoder(encoder_name).encoder_id


def compute_legacy_fingerprint(encoder_name):
    return load_encoder(encoder_name).compute_legacy_fingerprint()


def write_legacy_vectors(clip_store, encoder_name):
    """Index `clip_store` as 0.2.0 did, keyed by the weights' fingerprint and without a checksum."""
    encoder_id = replace(
        compute_encoder_id(encoder_name),
        fingerprint=compute_legacy_fingerprint(encoder_name),
        checksum="",
    )
    embed_missing_shards(StoredVectors(clip_store, encoder_id))


def assert_vectors_match_encoder(clip_store, encoder_name):
    vector_entries = list(
        StoredVectors(clip_store, compute_encoder_id(encoder_name)).read_vectors()
    )
    assert [entry.clip for entry in sorted(vector_entries, key=lambda entry: entry.clip)] == [
        "a",
        "b",
    ]
    for entry in vector_entries:
        expected_vectors = load_encoder(encoder_name).embed_images(
            clip_store.frames(entry.clip, "fps").jpegs
        )
        np.testing.assert_allclose(entry.vectors, expected_vectors, atol=1e-3)


def test_encoder_id_equals_legacy_fingerprint_with_openai_settings(clip_directory, tmp_path):
    explicit_defaults = {"interpolation": "bicubic", "resize_mode": "shortest", "size": 32}
    encoder_id = compute_encoder_id(
        copy_clip_model(clip_directory, tmp_path, preprocess_cfg=explicit_defaults)
    )
    assert encoder_id.fingerprint == compute_legacy_fingerprint(clip_directory)
    assert encoder_id.checksum == compute_encoder_id(clip_directory).checksum


def test_encoder_id_depends_on_each_frame_setting(clip_directory, tmp_path):
    encoder_ids = [
        compute_encoder_id(copy_clip_model(clip_directory, tmp_path, **overrides))
        for overrides in [{}, *NON_OPENAI_SETTINGS]
    ]
    assert len({encoder_id.fingerprint for encoder_id in encoder_ids}) == len(encoder_ids)
    assert len({encoder_id.checksum for encoder_id in encoder_ids}) == len(encoder_ids)


def test_fingerprint_depends_on_head_width(tmp_path):
    vision_config = {"layers": 1, "width": 64}
    text_config = {"layers": 1, "width": 8, "vocab_size": 8}
    config = {
        "embed_dim": 8,
        "quick_gelu": True,
        "vision_cfg": vision_config,
        "text_cfg": text_config,
    }
    original_directory = create_random_clip_model(tmp_path / "original", config)
    changed_directory = copy_clip_model(
        original_directory, tmp_path / "changed", vision_cfg={"head_width": 32}
    )
    assert compute_encoder_id(original_directory).fingerprint == compute_legacy_fingerprint(
        original_directory
    )
    assert (
        compute_encoder_id(changed_directory).fingerprint
        != compute_encoder_id(original_directory).fingerprint
    )


def test_encoder_checksum_is_equal_for_bf16_copy(clip_directory, tmp_path):
    copied_directory = copy_clip_model(clip_directory, tmp_path)
    edit_clip_weights(
        copied_directory,
        lambda weights: weights.update(
            {name: weight.bfloat16() for name, weight in weights.items()}
        ),
    )
    assert (
        compute_encoder_id(copied_directory).checksum == compute_encoder_id(clip_directory).checksum
    )


@pytest.mark.parametrize("change_kind", ["preprocessing", "unsampled_weight"])
def test_search_rejects_stale_vectors_after_encoder_change(
    two_shard_store, clip_directory, tmp_path, change_kind
):
    encoder_name = copy_clip_model(clip_directory, tmp_path / "clip")
    frame_count = index(two_shard_store.location, model=encoder_name).embedded
    if change_kind == "preprocessing":
        copy_clip_model(clip_directory, encoder_name, **SQUASH_SETTINGS)
    else:
        edit_clip_weights(encoder_name, change_unsampled_weight)
        assert compute_legacy_fingerprint(encoder_name) == compute_legacy_fingerprint(
            clip_directory
        )
    with pytest.raises(StoreError, match=r"another encoder: .* had other weights or preprocessing"):
        vidray.search(two_shard_store.location, "red", model=encoder_name)
    assert index(two_shard_store.location, model=encoder_name).embedded == frame_count
    assert_vectors_match_encoder(two_shard_store, encoder_name)
    assert_vectors_match_encoder(two_shard_store, clip_directory)


def test_search_reuses_legacy_vectors_of_non_openai_encoder(
    two_shard_store, clip_directory, tmp_path
):
    encoder_name = copy_clip_model(clip_directory, tmp_path / "clip", **SQUASH_SETTINGS)
    write_legacy_vectors(two_shard_store, encoder_name)
    hits = vidray.search(two_shard_store.location, "red", model=encoder_name)
    assert len(hits) == 2
    ensure_index(two_shard_store, encoder_name)
    assert index(two_shard_store.location, model=encoder_name).embedded == 0
    assert vidray.search(two_shard_store.location, "red", model=encoder_name) == hits
    assert_vectors_match_encoder(two_shard_store, encoder_name)
    with pytest.raises(StoreError, match="made by another encoder"):
        vidray.search(two_shard_store.location, "red", model=clip_directory)


def test_index_migrates_legacy_vectors_without_embedding(two_shard_store, clip_directory, tmp_path):
    encoder_name = copy_clip_model(clip_directory, tmp_path / "clip", **SQUASH_SETTINGS)
    write_legacy_vectors(two_shard_store, encoder_name)
    assert index(two_shard_store.location, model=encoder_name).embedded == 0


def test_search_rejects_legacy_vectors_with_different_settings(
    two_shard_store, clip_directory, tmp_path
):
    write_legacy_vectors(two_shard_store, clip_directory)
    encoder_name = copy_clip_model(clip_directory, tmp_path / "clip", **SQUASH_SETTINGS)
    with pytest.raises(StoreError, match="made by another encoder"):
        vidray.search(two_shard_store.location, "red", model=encoder_name)
    assert index(
        two_shard_store.location, model=encoder_name
    ).embedded == two_shard_store.count_total_frames("fps")
    assert_vectors_match_encoder(two_shard_store, encoder_name)
    assert_vectors_match_encoder(two_shard_store, clip_directory)


@pytest.mark.parametrize("model_kind", ["siglip", "generator", "endpoint", "hub_id", "missing"])
def test_index_search_and_evaluation_reject_non_encoder(
    two_shard_store, blip_directory, tmp_path, model_kind
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "siglip"}))
    model = {
        "siglip": str(tmp_path),
        "generator": blip_directory,
        "endpoint": "http://127.0.0.1:8000/v1#model",
        "hub_id": "google/siglip2-base-patch16-224",
        "missing": str(tmp_path / "absent"),
    }[model_kind]
    for run_command in (
        lambda: index(two_shard_store.location, model=model),
        lambda: vidray.search(two_shard_store.location, "red", model=model),
        lambda: get_task_class("retrieval").read_model_spec(model),
    ):
        with pytest.raises(ModelError, match="Name a vidray export, or a CLIP"):
            run_command()
    assert not (Path(two_shard_store.location) / "vectors").exists()
