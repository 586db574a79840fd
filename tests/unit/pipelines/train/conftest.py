import pytest

from support.training_project import TrainingProject


@pytest.fixture
def project(tmp_path, monkeypatch, blip_directory, clip_directory):
    return TrainingProject(tmp_path, monkeypatch, blip_directory, clip_directory)
