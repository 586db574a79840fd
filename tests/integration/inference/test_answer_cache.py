"""`ask` returns the same answer with and without the cache, after model changes and corruption."""

import json
import shutil
from pathlib import Path

import pytest

import vidray
from support.clip_variants import change_unsampled_weight, copy_clip_model, edit_clip_weights
from vidray.models.export import ModelSpec
from vidray.models.sevit.config import SevitConfig


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "cache"


@pytest.fixture
def sevit_config(blip_directory, clip_directory, tmp_path):
    return SevitConfig(
        generator=str(shutil.copytree(blip_directory, tmp_path / "blip")),
        retriever=copy_clip_model(clip_directory, tmp_path / "clip"),
        max_output_tokens=2,
    )


def ask_question(sevit_config, video_path):
    return vidray.Answerer(ModelSpec(sevit_config)).ask(video_path, "what colour?")


def read_cache_entries(cache_directory):
    return {path: path.read_bytes() for path in cache_directory.iterdir()}


@pytest.mark.parametrize("entry_prefix", ["video", "features"])
@pytest.mark.parametrize("padding", [b"", b"\0"], ids=["truncated", "zeroed"])
def test_ask_recomputes_corrupt_cache_entries(
    sevit_config, video_file, cache_directory, entry_prefix, padding
):
    expected_answer, cache_entries = (
        ask_question(sevit_config, video_file),
        read_cache_entries(cache_directory),
    )
    entry_paths = list(cache_directory.glob(f"{entry_prefix}-*"))
    assert entry_paths
    for path in entry_paths:
        half_size = len(cache_entries[path]) // 2
        path.write_bytes(cache_entries[path][:-half_size] + padding * half_size)
    assert ask_question(sevit_config, video_file) == expected_answer
    assert read_cache_entries(cache_directory) == cache_entries


def change_generator_mean(sevit_config, clip_directory):
    path = Path(sevit_config.generator) / "processor_config.json"
    settings = json.loads(path.read_text())
    settings["image_processor"]["image_mean"] = [0.1, 0.1, 0.1]
    path.write_text(json.dumps(settings))


def change_generator_heads(sevit_config, clip_directory):
    path = Path(sevit_config.generator) / "config.json"
    settings = json.loads(path.read_text())
    settings["vision_config"]["num_attention_heads"] = 4
    path.write_text(json.dumps(settings))


def change_retriever_mean(sevit_config, clip_directory):
    copy_clip_model(
        clip_directory, sevit_config.retriever, preprocess_cfg={"mean": [0.1, 0.1, 0.1]}
    )


def change_retriever_weight(sevit_config, clip_directory):
    edit_clip_weights(sevit_config.retriever, change_unsampled_weight)


@pytest.mark.parametrize(
    "change_model",
    [change_generator_mean, change_generator_heads, change_retriever_mean, change_retriever_weight],
)
def test_ask_ignores_stale_cache_entries_after_model_change(
    sevit_config, video_file, clip_directory, monkeypatch, change_model
):
    original_answer = ask_question(sevit_config, video_file)
    change_model(sevit_config, clip_directory)
    answer = ask_question(sevit_config, video_file)
    monkeypatch.setenv("VIDRAY_CACHE_GB", "0")
    assert answer == ask_question(sevit_config, video_file) != original_answer
