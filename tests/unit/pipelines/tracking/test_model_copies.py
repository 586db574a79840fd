"""Downloading, verifying and repairing the local copies of remote models."""

import hashlib
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from support.mlflow_models import WEIGHTS_PATH, read_weights, register_source, write_export
from vidray.errors import ModelError
from vidray_pipelines.tracking import ModelCopies, resolve_model
from vidray_pipelines.tracking.client import create_client


@pytest.fixture
def remote_uri(client, tmp_path):
    """A version whose source is `tmp_path/remote`. MLflow downloads from a `file:` URI."""
    return register_source(client, write_export(tmp_path / "remote", "first").as_uri())


def test_resolve_model_reuses_intact_copy(remote_uri):
    weights_path = Path(resolve_model(remote_uri), WEIGHTS_PATH)
    file_status = weights_path.stat()
    assert (
        Path(resolve_model(remote_uri), WEIGHTS_PATH).stat().st_ctime_ns == file_status.st_ctime_ns
    )


CORRUPTION_FUNCTIONS = {
    "changed": lambda directory: (directory / WEIGHTS_PATH).write_text("fxrst"),
    "deleted": lambda directory: (directory / WEIGHTS_PATH).unlink(),
    "added": lambda directory: (directory / "generator/extra.bin").write_text("extra"),
    "record truncated": lambda directory: Path(f"{directory}.json").write_text("{"),
}


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize("corruption_name", CORRUPTION_FUNCTIONS)
def test_resolve_model_redownloads_corrupt_copy(remote_uri, tmp_path, corruption_name):
    directory = Path(resolve_model(remote_uri))
    model_copies = pickle.loads(pickle.dumps(ModelCopies.from_settings(directory)))
    for repair_copy in (lambda: resolve_model(remote_uri), model_copies.download_missing_copies):
        CORRUPTION_FUNCTIONS[corruption_name](directory)
        repair_copy()
        assert read_files(directory) == read_files(tmp_path / "remote")


def test_resolve_model_creates_separate_copy_for_overwritten_source(remote_uri, tmp_path):
    old_directory = Path(resolve_model(remote_uri))
    model_copies = ModelCopies.from_settings(old_directory)
    write_export(tmp_path / "remote", "later")
    assert read_weights(remote_uri) == "later"
    assert (old_directory / WEIGHTS_PATH).read_text() == "first"
    shutil.rmtree(old_directory)
    with pytest.raises(ModelError, match="changed since another node"):
        model_copies.download_missing_copies()


def test_resolve_model_caches_copies_per_tracking_server(
    client, empty_database, tmp_path, monkeypatch
):
    for server_name in ("first", "other"):
        server_uri = f"sqlite:///{shutil.copy(empty_database, tmp_path / f'{server_name}.db')}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server_uri)
        # Both models have the same location, file names and sizes. Like a pretrained generator,
        # neither has checksums.
        (write_export(tmp_path / "remote", server_name) / "vidray.json").unlink()
        create_client().create_registered_model("demo")
        create_client().create_model_version("demo", (tmp_path / "remote").as_uri())
        assert read_weights("models:/demo/1") == server_name


def test_model_copies_download_with_driver_uris_after_version_replacement(
    client, tmp_path, monkeypatch
):
    source_uri = write_export(tmp_path / "remote", "first").as_uri()
    deleted_uri, uri = register_source(client, source_uri), register_source(client, source_uri)
    resolve_model(deleted_uri)
    client.delete_registered_model(deleted_uri.split("/")[1])
    directory = Path(resolve_model(uri))
    model_copies = ModelCopies.from_settings(directory / "generator")
    shutil.rmtree(directory.parent)
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "node"))
    model_copies.download_missing_copies()
    assert (directory / WEIGHTS_PATH).read_text() == "first"


def test_resolve_model_deletes_partial_copy_after_failed_download(
    remote_uri, isolated_home, tmp_path, monkeypatch
):
    download_artifacts = LocalArtifactRepository.download_artifacts

    def download_truncated_files(repository, artifact_path, destination):
        path = download_artifacts(repository, artifact_path, destination)
        if Path(path).is_dir():
            Path(path, WEIGHTS_PATH).write_text("fi")
        return path

    with monkeypatch.context() as patches:
        patches.setattr(LocalArtifactRepository, "download_artifacts", download_truncated_files)
        with pytest.raises(ModelError, match=f"2 of the 5 bytes of {WEIGHTS_PATH}"):
            resolve_model(remote_uri)
    (tmp_path / "remote" / WEIGHTS_PATH).write_text("fxrst")
    with pytest.raises(ModelError, match=f"remote/{WEIGHTS_PATH} is corrupt"):
        resolve_model(remote_uri)
    assert not list((isolated_home / "models").iterdir())


def test_resolve_model_returns_complete_copy_to_concurrent_callers(remote_uri):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read_weights, [remote_uri] * 8)) == {"first"}


def test_download_hashes_each_weights_file_once(remote_uri, monkeypatch):
    hashed_names, file_digest = [], hashlib.file_digest

    def record_file_digest(file, algorithm):
        hashed_names.append(Path(file.name).name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_file_digest)
    resolve_model(remote_uri)
    assert hashed_names.count("weights.bin") == 1
