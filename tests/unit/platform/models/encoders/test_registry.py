"""Registering a custom encoder class in `ENCODER_REGISTRY`."""

import pytest

import vidray
from support.stores import make_store, write_color_video
from vidray.errors import ModelError
from vidray.models.encoders import ENCODER_REGISTRY, load_encoder
from vidray.models.export import ModelSpec
from vidray.models.sevit.config import SevitConfig
from vidray_pipelines.index.build import index


@pytest.fixture
def encoder_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODER_REGISTRY, "color_config.json", "support.toy_encoder:ColorEncoder")
    directory = tmp_path / "encoder"
    directory.mkdir()
    (directory / "color_config.json").write_text("{}")
    return str(directory)


def test_index_and_search_use_registered_encoder(encoder_directory, tmp_path):
    video_paths = {
        color_codes: write_color_video(tmp_path / f"{color_codes}.mp4", color_codes)
        for color_codes in ("rrg", "brr")
    }
    store = make_store(tmp_path / "store", video_paths)
    assert index(store.location, model=encoder_directory).embedded == 6
    for query_text, expected_clip_id, expected_second in [
        ("a green wall", "rrg", 2),
        ("blue", "brr", 0),
    ]:
        [hit] = vidray.search(store.location, query_text, model=encoder_directory, top=1)
        assert (hit.clip, int(hit.seconds), hit.score) == (expected_clip_id, expected_second, 1.0)


def test_ask_retrieves_with_registered_encoder(encoder_directory, blip_directory, tmp_path):
    config = SevitConfig(generator=blip_directory, retriever=encoder_directory, max_output_tokens=2)
    answerer = vidray.Answerer(ModelSpec(config), selector="topk", k=1)
    answer = answerer.ask(write_color_video(tmp_path / "video.mp4", "rgb"), "what is green?")
    assert [int(evidence.seconds) for evidence in answer.evidence] == [1]


def test_registered_encoder_reports_missing_capabilities(encoder_directory):
    encoder = load_encoder(encoder_directory)
    with pytest.raises(ModelError, match="cannot be trained"):
        encoder.load_trainable_text_encoder()
    with pytest.raises(ModelError, match="no patch features"):
        encoder.load_patch_encoder()
