from unittest.mock import patch

import pytest

from support.colours import create_colour_store


@pytest.fixture(scope="session")
def solid_color_store(clip_directory, tmp_path_factory):
    """An indexed store of one-colour clips, with every kind of label."""
    from vidray_pipelines.index.build import index

    store = create_colour_store(tmp_path_factory.mktemp("colours"))
    with patch("vidray_pipelines.cluster.connection.is_ray_available", return_value=False):
        index(store.location, model=clip_directory)
    return store


@pytest.fixture
def local_execution(monkeypatch):
    """Makes small jobs run in this process, as they do when Ray has not been started."""
    monkeypatch.setattr("vidray_pipelines.cluster.connection.is_ray_available", lambda: False)
