"""Registering a custom generator class in `GENERATOR_REGISTRY`."""

import json

import pytest

import vidray
from support.stores import write_color_video
from vidray.errors import ModelError
from vidray.models.encoders import CLIP
from vidray.models.generators import GENERATOR_REGISTRY, load_trainable_generator


@pytest.fixture
def generator_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(GENERATOR_REGISTRY, "color", "support.toy_generator:ColorGenerator")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "color"}))
    return tmp_path


def test_ask_uses_registered_generator(generator_directory, clip_directory, tmp_path, monkeypatch):
    # The default encoder `CLIP` is a hub id, which resolves to a relative directory if one exists.
    (tmp_path / CLIP).parent.mkdir()
    (tmp_path / CLIP).symlink_to(clip_directory)
    monkeypatch.chdir(tmp_path)
    video_path = write_color_video(tmp_path / "video.mp4", "rgb")
    answer = vidray.ask(video_path, "which colors?", model=generator_directory, k=3)
    assert answer.text == "red green blue"
    assert len(answer.evidence) == 3


def test_registered_generator_without_loss_rejects_training(generator_directory):
    with pytest.raises(ModelError, match="can only answer"):
        load_trainable_generator(str(generator_directory))
