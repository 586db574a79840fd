"""Snapshots of model directories that are being overwritten, and their leases."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from support.models import create_tiny_blip, create_tiny_clip_model
from support.serving_files import MODEL_FORMATS, copy_model, list_snapshots
from support.serving_inputs import export_model
from vidray.errors import ModelError
from vidray_serving import ServeSettings
from vidray_serving.releases.release import ServedModel
from vidray_serving.snapshots import create_snapshot, creation, prune_snapshots


@pytest.fixture(autouse=True)
def isolated_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(creation, "MIN_UNCHANGED_SECONDS", 0)


@pytest.fixture(scope="module")
def new_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("new")
    component_directories = (
        create_tiny_blip(directory / "blip", seed=1),
        create_tiny_clip_model(directory / "clip", seed=1),
    )
    return export_model(directory / "model", *component_directories)


@pytest.fixture
def pretrained_directory(sevit_export, tmp_path):
    return copy_model(sevit_export, "pretrained", tmp_path / "served")


@pytest.mark.parametrize("model_format", MODEL_FORMATS)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_partial_copy_never_resolves_to_mixed_version(
    sevit_export, new_export, tmp_path, model_format, is_reversed
):
    served_directory = copy_model(sevit_export, model_format, tmp_path / "served")
    new_directory = copy_model(new_export, model_format, tmp_path / "new")
    settings = ServeSettings(model=str(served_directory))
    served_model = ServedModel.from_settings(settings)
    old_version = served_model.version
    new_version = ServedModel.from_settings(ServeSettings(model=str(new_directory))).version
    for path in sorted(filter(Path.is_file, new_directory.rglob("*")), reverse=is_reversed):
        shutil.copyfile(path, served_directory / path.relative_to(new_directory))
        with suppress(ModelError):
            served_model = ServedModel.from_settings(settings, served_model)
        assert served_model.version in (old_version, new_version)
    assert served_model.version == new_version != old_version


def test_snapshot_without_checksums_waits_for_writes_to_end(
    pretrained_directory, new_export, monkeypatch
):
    monkeypatch.setattr(creation, "MIN_UNCHANGED_SECONDS", 1000)
    old_snapshot = create_snapshot(pretrained_directory, None)
    shutil.copytree(Path(new_export, "generator"), pretrained_directory, dirs_exist_ok=True)
    with pytest.raises(ModelError, match="has not changed for 1000 s"):
        create_snapshot(pretrained_directory, old_snapshot)


def test_snapshot_without_checksums_accepts_partial_edit_after_touch(pretrained_directory):
    old_snapshot = create_snapshot(pretrained_directory, None)
    (pretrained_directory / "README.md").write_text("This file is not part of the model.")
    assert create_snapshot(pretrained_directory, old_snapshot) == old_snapshot
    with (pretrained_directory / "config.json").open("a") as config_file:
        config_file.write("\n")
    with pytest.raises(ModelError, match=r"partly replaced.*`touch` them"):
        create_snapshot(pretrained_directory, old_snapshot)
    for path in pretrained_directory.iterdir():
        path.touch()
    assert create_snapshot(pretrained_directory, old_snapshot).directory != old_snapshot.directory


def test_fetch_files_repairs_snapshot_only_from_unchanged_source(pretrained_directory, tmp_path):
    snapshot = create_snapshot(pretrained_directory, None)
    weight_bytes = (pretrained_directory / "model.safetensors").read_bytes()
    (snapshot.directory / "model.safetensors").write_bytes(bytes(len(weight_bytes)))
    snapshot.fetch_files()
    assert (snapshot.directory / "model.safetensors").read_bytes() == weight_bytes
    (pretrained_directory / "model.safetensors").write_bytes(bytes(len(weight_bytes)))
    with pytest.raises(ModelError, match=r"model\.safetensors has changed"):
        replace(snapshot, root=tmp_path / "other node").fetch_files()
    assert not list((tmp_path / "other node").glob("[!.]*"))


def test_prune_snapshots_deletes_only_expired_leases(sevit_export, new_export):
    snapshots = [create_snapshot(Path(directory), None) for directory in (sevit_export, new_export)]
    prune_snapshots(snapshots[:1])
    assert list_snapshots() == {snapshot.directory for snapshot in snapshots}
    for snapshot in snapshots:
        os.utime(snapshot.directory, (0, 0))
    prune_snapshots(snapshots[:1])
    prune_snapshots([])
    assert list_snapshots() == {snapshots[0].directory}
