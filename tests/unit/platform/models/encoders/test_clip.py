"""The optimized CLIP towers, compared with open_clip's forward pass."""

from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.frames import create_random_jpegs
from support.models import create_tiny_clip_model
from vidray.errors import ModelError
from vidray.models.encoders import TextEncoder, load_encoder
from vidray.models.encoders.clip_towers import tokenize_windows
from vidray.models.inputs.transforms import open_jpeg
from vidray.models.layers.int8 import Int8Linear, should_use_int8
from vidray.runtime.devices import resolve_dtype


@pytest.fixture(scope="module")
def reference_clip(clip_directory):
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{clip_directory}")
    return model.eval().requires_grad_(False), transform


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize("image_size", [(57, 40), (41, 90), (20, 20)])
def test_embed_images_matches_open_clip(
    reference_clip, clip_directory, monkeypatch, image_size, precision, tolerance
):
    monkeypatch.setenv("VIDRAY_PRECISION", precision)
    reference_model, transform = reference_clip
    jpegs = create_random_jpegs(6, size=image_size) * 2
    pixels = torch.stack([transform(open_jpeg(jpeg)) for jpeg in jpegs])
    frame_counts = []
    vectors = load_encoder(clip_directory).embed_images(jpegs, frame_counts.append)
    np.testing.assert_allclose(
        vectors, reference_model.encode_image(pixels, normalize=True), atol=tolerance
    )
    assert sum(frame_counts) == len(jpegs)


def test_embed_texts_matches_open_clip(reference_clip, clip_directory):
    texts = ["a dog", "Çà et là: two people dance on a stage!", "word " * 75]
    expected_vectors = reference_clip[0].encode_text(open_clip.tokenize(texts), normalize=True)
    encoder = load_encoder(clip_directory)
    np.testing.assert_allclose(encoder.embed_texts(texts), expected_vectors, atol=1e-5)
    np.testing.assert_allclose(encoder.embed_texts(texts[:1]), expected_vectors[:1], atol=1e-5)


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(3, 99), max_size=30), min_size=1), st.integers(3, 12))
def test_tokenize_windows_includes_every_token_once(token_sequences, context_length):
    tokenizer = SimpleNamespace(sot_token_id=1, eot_token_id=2, encode=list)
    tokens, window_weights = tokenize_windows(tokenizer, token_sequences, context_length)
    assert tokens.shape[1] <= context_length
    for token_sequence, query_weights in zip(token_sequences, window_weights, strict=True):
        windows = tokens[query_weights > 0]
        assert windows[windows > 2].tolist() == token_sequence
        assert query_weights.sum().item() == pytest.approx(1)


def test_embed_questions_matches_default_implementation(clip_directory):
    encoder, questions = load_encoder(clip_directory), ["who sings?", "what is red?"]
    expected_vectors = TextEncoder.embed_questions(encoder, questions, 0.7)
    torch.testing.assert_close(encoder.embed_questions(questions, 0.7), expected_vectors)


def test_fingerprint_depends_only_on_image_weights(clip_directory, tmp_path):
    encoder = load_encoder(clip_directory)
    text_encoder = encoder.load_trainable_text_encoder().bfloat16().requires_grad_(False)
    text_encoder.clip.text_projection.neg_()
    text_encoder.save_pretrained(tmp_path / "tuned")
    fingerprint = encoder.encoder_id.fingerprint
    assert load_encoder(str(tmp_path / "tuned")).encoder_id.fingerprint == fingerprint
    assert (
        load_encoder(create_tiny_clip_model(tmp_path / "other", seed=1)).encoder_id.fingerprint
        != fingerprint
    )


def test_encoder_loads_weights_lazily(tmp_path):
    directory = create_tiny_clip_model(tmp_path / "clip")
    (tmp_path / "clip" / "open_clip_model.safetensors").unlink()
    encoder = load_encoder(directory)
    with pytest.raises(ModelError, match="has no open_clip_model"):
        encoder.preload_image_tower()


def test_load_encoder_names_missing_config_file(tmp_path):
    with pytest.raises(ModelError, match="has no open_clip_config"):
        load_encoder(str(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_linear_is_accurate_and_batch_independent(dtype, monkeypatch):
    monkeypatch.delenv("VIDRAY_PRECISION")
    if not should_use_int8(torch.empty(0, dtype=resolve_dtype(torch.device("cpu")))):
        pytest.skip("this CPU has no int8 instructions")
    torch.manual_seed(0)
    inputs = (torch.randn(4, 50, 64) * torch.tensor([1e-3, 1, 1e3, 0])[:, None, None]).to(dtype)
    weight, bias = torch.randn(32, 64).to(dtype), torch.zeros(32, dtype=dtype)
    int8_linear, expected_output = Int8Linear(), inputs.double() @ weight.double().T
    error_norms = (int8_linear(inputs, weight, bias) - expected_output).norm(dim=-1)
    assert (error_norms <= 0.03 * expected_output.norm(dim=-1)).all()
    assert torch.equal(
        int8_linear(inputs[1:2], weight, bias), int8_linear(inputs, weight, bias)[1:2]
    )
