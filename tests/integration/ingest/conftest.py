import pytest

from support.ingestion import use_in_process_decoder, write_videos


@pytest.fixture
def decoded_names(monkeypatch):
    """The file names decoded so far, by a decoder that needs neither Ray nor a subprocess."""
    return use_in_process_decoder(monkeypatch)


@pytest.fixture
def video_directory(tmp_path):
    """A directory with the videos of `CLIP_COLORS`."""
    return write_videos(tmp_path / "data")


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "store"
