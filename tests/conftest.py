import logging
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from vidray.runtime.garbage_collection import raise_gc_threshold
from vidray.runtime.logs import ROOT_LOGGER_NAMES

raise_gc_threshold()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# `huggingface_hub` reads `HF_HUB_CACHE` and `HF_HUB_OFFLINE` on import.
# Tests download nothing and use no real weights.
HUB_CACHE = tempfile.TemporaryDirectory(prefix="vidray-hub-")
os.environ.update(HF_HUB_CACHE=HUB_CACHE.name, HF_HUB_OFFLINE="1")


def pytest_configure(config):
    config.addinivalue_line("markers", "shares_ray: uses the session's Ray")


def pytest_itemcollected(item):
    if "cluster" in item.fixturenames:
        item.add_marker("shares_ray")


@pytest.fixture(scope="session", autouse=True)
def vidray_home(tmp_path_factory):
    """A temporary `VIDRAY_HOME`, with `RAY_ADDRESS` and the `MLFLOW_*_URI` variables unset."""
    directory = tmp_path_factory.mktemp("home")
    os.environ["VIDRAY_HOME"] = str(directory)
    # Comparisons with references need fp32. The tests of bf16 request it explicitly.
    os.environ["VIDRAY_PRECISION"] = "fp32"
    for variable_name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        os.environ.pop(variable_name, None)
    return directory


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory `VIDRAY_TEST_DATA`, with real clips and official annotation files."""
    if not os.environ.get("VIDRAY_TEST_DATA"):
        pytest.skip("VIDRAY_TEST_DATA is not set")
    directory = Path(os.environ["VIDRAY_TEST_DATA"]).resolve()
    assert directory.is_dir(), f"VIDRAY_TEST_DATA names {directory}, which is not a directory"
    return directory


@pytest.fixture(scope="session")
def cluster(vidray_home):
    """One embedded Ray cluster for the whole run."""
    import ray.data

    from vidray_pipelines.cluster import connect_to_cluster

    # At Ray's default niceness, busy test threads would delay the start of workers.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    connect_to_cluster()
    ray.data.DataContext.get_current().execution_no_progress_timeout_s = 300
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def clip_directory(tmp_path_factory):
    from support.models import create_tiny_clip_model

    return create_tiny_clip_model(tmp_path_factory.mktemp("models") / "clip")


@pytest.fixture(scope="session")
def blip_directory(tmp_path_factory):
    from support.models import create_tiny_blip

    return create_tiny_blip(tmp_path_factory.mktemp("models") / "blip")


@pytest.fixture(scope="session")
def sevit_export(tmp_path_factory, blip_directory, clip_directory):
    """The directory of an exported SeViT."""
    from support.serving_inputs import export_model

    return export_model(tmp_path_factory.mktemp("models") / "model", blip_directory, clip_directory)


@pytest.fixture
def video_file(tmp_path):
    """A short video."""
    from support.serving_inputs import write_textured_video

    return write_textured_video(tmp_path / "a.mp4")


@pytest.fixture(scope="session")
def bert_directory(tmp_path_factory):
    from support.violet import save_tiny_bert

    return save_tiny_bert(tmp_path_factory.mktemp("models") / "bert")


@pytest.fixture(scope="session")
def teacher_directories(tmp_path_factory, clip_directory):
    from support.violet import save_tiny_teachers

    return save_tiny_teachers(tmp_path_factory.mktemp("teachers"), clip_directory)


@pytest.fixture(autouse=True)
def default_logging():
    """Resets the loggers after each test, since in-process commands call `configure_logging`."""
    yield
    for logger in map(logging.getLogger, ROOT_LOGGER_NAMES):
        logger.setLevel(logging.NOTSET)
        logger.handlers, logger.propagate = [], True
