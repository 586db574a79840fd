"""Each open_clip setting is applied as open_clip applies it, or rejected."""

import json
from dataclasses import asdict

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from open_clip.model import CLIPTextCfg, CLIPVisionCfg
from open_clip.transform import PreprocessCfg

from support.clip_variants import copy_clip_model
from support.frames import create_random_jpegs
from vidray.errors import ModelError
from vidray.models.encoders import load_encoder
from vidray.models.encoders.clip_config import (
    PreprocessConfig,
    TextConfig,
    VisionConfig,
    read_clip_config,
)
from vidray.models.export import resolve_encoder_name
from vidray.models.inputs.transforms import open_jpeg


def test_clip_config_defaults_match_open_clip():
    assert dict(VisionConfig()).items() <= asdict(CLIPVisionCfg()).items()
    assert dict(TextConfig()).items() <= asdict(CLIPTextCfg()).items()
    assert dict(PreprocessConfig(size=224)) == asdict(PreprocessCfg())


@pytest.mark.parametrize(
    "overrides",
    [
        {"preprocess_cfg": {"resize_mode": "squash", "size": [32, 32]}},
        {"preprocess_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3, "interpolation": "random"}},
        {"preprocess_cfg": {"mean": None, "std": None, "resize_mode": None}},
        {"model_cfg": {"quick_gelu": False}, "vision_cfg": {"head_width": 8}},
    ],
)
def test_embed_images_matches_open_clip_for_supported_settings(clip_directory, tmp_path, overrides):
    directory = copy_clip_model(clip_directory, tmp_path, **overrides)
    reference_model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{directory}")
    jpegs = create_random_jpegs(3)
    pixels = torch.stack([transform(open_jpeg(jpeg)) for jpeg in jpegs])
    expected_vectors = reference_model.eval().encode_image(pixels, normalize=True).detach()
    np.testing.assert_allclose(
        load_encoder(directory).embed_images(jpegs), expected_vectors, atol=1e-3
    )


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("preprocess_cfg", "interpolation", "bilinear"),
        ("preprocess_cfg", "resize_mode", "longest"),
        ("preprocess_cfg", "size", 48),
        ("preprocess_cfg", "mode", "L"),
        ("preprocess_cfg", "std", [0, 1, 1]),
        ("preprocess_cfg", "crop_pct", 0.9),
        ("vision_cfg", "image_size", [32, 48]),
        ("vision_cfg", "layers", [3, 4, 6, 3]),
        ("vision_cfg", "timm_model_name", "vit_base_patch16_siglip_224"),
        ("model_cfg", "custom_text", True),
    ],
)
@pytest.mark.parametrize("load_model", [resolve_encoder_name, load_encoder])
def test_load_error_names_unsupported_setting(
    clip_directory, tmp_path, section, key, value, load_model
):
    directory = copy_clip_model(clip_directory, tmp_path, **{section: {key: value}})
    with pytest.raises(ModelError, match=f"(?s)not a CLIP.*{section}.*{key}"):
        load_model(directory)


CONFIG_KEYS = st.sampled_from(
    ["model_cfg", "vision_cfg", "preprocess_cfg", "size", "mean", "image_size"]
)
CONFIG_DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.floats() | CONFIG_KEYS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(CONFIG_KEYS, values),
    max_leaves=8,
)


@settings(max_examples=50)
@given(document=CONFIG_DOCUMENTS)
def test_read_clip_config_rejects_document_without_architecture(tmp_path_factory, document):
    directory = tmp_path_factory.mktemp("clip")
    (directory / "open_clip_config.json").write_text(json.dumps(document))
    with pytest.raises(ModelError, match=r"open_clip_config\.json"):
        read_clip_config(str(directory))
