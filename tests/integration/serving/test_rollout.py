"""Rolling out new models and stores, and falling back to the last good release."""

import errno
import os
import shutil
import weakref
from unittest.mock import Mock

import numpy as np
import pytest

import vidray
from support.client import QUESTIONS, generate_traffic, is_same_answer
from support.clip_variants import change_unsampled_weight, edit_clip_weights
from support.models import create_tiny_blip, create_tiny_clip_model
from support.processes import wait_until
from support.serving import create_local_backend, run_local_service
from support.serving_files import MODEL_FORMATS, copy_model, list_snapshots
from support.serving_inputs import (
    create_indexed_store,
    export_model,
    replace_symlink,
    write_textured_video,
)
from support.stores import make_store
from vidray.errors import StoreError
from vidray.models.encoders import load_encoder
from vidray.schema import FrameSettings
from vidray_serving.library import Library


@pytest.fixture(autouse=True)
def short_rollout_delays(monkeypatch):
    monkeypatch.setattr("vidray_serving.snapshots.creation.MIN_UNCHANGED_SECONDS", 0)
    monkeypatch.setattr("vidray_serving.service.rollout.POLL_INTERVAL_SECONDS", 0.05)


@pytest.fixture(scope="module")
def new_export(tmp_path_factory):
    """An export whose generator, encoder and frame settings all differ from `sevit_export`'s."""
    directory = tmp_path_factory.mktemp("new")
    component_directories = (
        create_tiny_blip(directory / "blip", seed=1),
        create_tiny_clip_model(directory / "clip", seed=1),
    )
    return export_model(directory / "model", *component_directories, FrameSettings(fps=2.0))


def copy_export(source_export, output_directory, frame_settings=None):
    return export_model(
        output_directory, f"{source_export}/generator", f"{source_export}/retriever", frame_settings
    )


def test_rollout_with_new_encoder_fails_no_request_and_frees_old_version(
    sevit_export, new_export, model_link, video_file, library, monkeypatch
):
    old_answer, new_answer = (
        vidray.ask(video_file, QUESTIONS[0], model=path) for path in (sevit_export, new_export)
    )
    with run_local_service(model=model_link, library=library) as client:
        video_id, old_release, backend = (
            client.add_video(video_file),
            client.service.release,
            client.backend,
        )
        old_version, old_library_key = old_release.model.version, old_release.library_key
        stages = backend.indexer, backend.retriever, backend.generator
        workers = [stage.worker for stage in stages]
        old_model_refs = [
            model_ref for worker in workers for model_ref in map(weakref.ref, worker.list_models())
        ]
        assert len(old_model_refs) == 3 and list(library.rglob(f"{old_library_key}.frames"))
        with generate_traffic(lambda _: client.ask_question(video_id), client_count=2) as responses:
            wait_until(lambda: responses)
            replace_symlink(model_link, new_export)
            wait_until(lambda: responses[-1]["version"] != old_version)
        for body in responses:
            assert is_same_answer(
                body, old_answer if body["version"] == old_version else new_answer
            )
        assert client.get_video(video_id)["frames"] == 12
        assert client.get_searchable_ids() == {video_id}

        monkeypatch.setattr("vidray_serving.library.pruning.LEASE_SECONDS", 0)
        wait_until(lambda: not any(reference() for reference in old_model_refs))
        wait_until(lambda: not list(library.rglob(f"{old_library_key}*")))
        assert [len(worker.list_models()) for worker in workers] == [1, 1, 1]
        assert is_same_answer(client.ask_question(video_id), new_answer)


@pytest.mark.parametrize("is_legacy_library", [False, True])
def test_rollout_indexes_uploads_again_if_unsampled_weight_changes(
    sevit_export, model_link, video_file, library, tmp_path, monkeypatch, is_legacy_library
):
    encoder_name = str(shutil.copytree(f"{sevit_export}/retriever", tmp_path / "clip"))
    edit_clip_weights(encoder_name, change_unsampled_weight)
    changed_export = export_model(tmp_path / "changed", f"{sevit_export}/generator", encoder_name)
    with monkeypatch.context() as patch:
        if is_legacy_library:
            patch.setattr(Library, "claim_legacy_key", lambda *_: True)
        with run_local_service(model=sevit_export, library=library) as client:
            video_id, old_release = client.add_video(video_file), client.service.release
    with run_local_service(model=model_link, library=library) as client:
        assert client.service.release.library_key == old_release.library_key
        replace_symlink(model_link, changed_export)
        wait_until(lambda: client.service.release.model.version != old_release.model.version)
        new_release = client.service.release
    assert new_release.encoder_id.fingerprint == old_release.encoder_id.fingerprint
    upload = Library(library).find_upload(video_id)
    old_frames_file = upload.open_frames_file(old_release.library_key)
    new_frames_file = upload.open_frames_file(new_release.library_key)
    jpegs = new_frames_file.frames(video_id, "fps").jpegs
    expected_vectors = load_encoder(encoder_name).embed_images(jpegs)
    assert np.allclose(new_frames_file.read_vectors(video_id).vectors, expected_vectors, atol=1e-3)
    assert not np.allclose(
        old_frames_file.read_vectors(video_id).vectors, expected_vectors, atol=1e-3
    )


def test_rollout_reports_broken_version_and_keeps_last_good(
    sevit_export, model_link, video_file, library, tmp_path
):
    broken_export = shutil.copytree(sevit_export, tmp_path / "broken")
    (broken_export / "generator" / "model.safetensors").unlink()
    with run_local_service(model=model_link, library=library) as client:
        video_id = client.add_video(video_file)
        expected_body = client.ask_question(video_id)
        replace_symlink(model_link, broken_export)
        assert "model.safetensors is missing" in client.wait_for_rollout_error()
        assert client.ask_question(video_id) == expected_body
    with run_local_service(model=model_link, library=library) as client:
        assert "model.safetensors is missing" in client.describe_service()["rollout_problem"]
        assert client.ask_question(video_id) == expected_body
        replace_symlink(model_link, sevit_export)
        wait_until(lambda: not client.describe_service()["rollout_problem"])


def test_rollout_rejects_version_that_fails_ready_video(
    sevit_export, model_link, video_file, library, tmp_path
):
    unusable_export = copy_export(sevit_export, tmp_path / "unusable", FrameSettings(quality=0))
    with run_local_service(model=model_link, library=library) as client:
        video_id = client.add_video(video_file)
        expected_body = client.ask_question(video_id)
        replace_symlink(model_link, unusable_export)
        assert "1 ready videos fail" in client.wait_for_rollout_error()
        assert client.ask_question(video_id) == expected_body
    with run_local_service(model=model_link, library=library) as client:
        assert client.ask_question(video_id) == expected_body


def test_rollout_reports_full_disk(new_export, model_link, video_file, library, monkeypatch):
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with run_local_service(model=model_link, library=library) as client:
        video_id = client.add_video(video_file)
        monkeypatch.setattr(client.backend.indexer.worker, "index_upload", Mock(side_effect=error))
        replace_symlink(model_link, new_export)
        assert "No space" in client.wait_for_rollout_error()
        assert client.get_video(video_id)["status"] == "ready"


def test_rollout_serves_new_clips_once_indexed(
    sevit_export, clip_directory, video_file, library, tmp_path
):
    store_location = create_indexed_store(tmp_path / "store", {"a": video_file}, clip_directory)
    with run_local_service(model=sevit_export, store=store_location, library=library) as client:
        clip_paths = {"a": video_file, "b": write_textured_video(tmp_path / "b.mp4", seed=1)}
        make_store(store_location, clip_paths)
        assert "not indexed yet" in client.wait_for_rollout_error()
        assert client.get_searchable_ids() == {"a"}
        create_indexed_store(store_location, clip_paths, clip_directory)
        wait_until(lambda: client.get_searchable_ids() == {"a", "b"})
        expected_answer = vidray.ask(clip_paths["b"], QUESTIONS[0], model=sevit_export)
        assert is_same_answer(client.ask_question("b"), expected_answer)


def test_release_validates_only_store_view_that_model_reads(
    sevit_export, clip_directory, video_file, tmp_path
):
    make_store(tmp_path / "store", {"a": video_file}, settings=FrameSettings(count=4))
    store_location = create_indexed_store(tmp_path / "store", {"a": video_file}, clip_directory)
    with run_local_service(model=sevit_export, store=store_location, uploads=False) as client:
        assert is_same_answer(
            client.ask_question("a"), vidray.ask(video_file, QUESTIONS[0], model=sevit_export)
        )
    mismatched_store = make_store(
        tmp_path / "other", {"a": video_file}, settings=FrameSettings(fps=2.0)
    )
    with pytest.raises(StoreError, match="was trained on"):
        client.service.release.model.validate_store(mismatched_store)


def test_shard_count_follows_frame_count(sevit_export, video_file, library):
    with run_local_service(model=sevit_export, library=library, frames_per_shard=5) as client:
        video_id = client.add_video(video_file)
        wait_until(lambda: client.describe_service()["shards"] == 2)
        assert client.get_searchable_ids() == {video_id}
        client.delete(f"/v1/videos/{video_id}")
        wait_until(lambda: client.describe_service()["shards"] == 1)


def test_api_on_another_node_restores_last_good_release(
    sevit_export, model_link, video_file, clip_directory, tmp_path, monkeypatch
):
    store_location, key_value_store = (
        create_indexed_store(tmp_path / "store", {"a": video_file}, clip_directory),
        {},
    )
    options = {"model": model_link, "store": store_location, "uploads": False}
    with run_local_service(create_local_backend(key_value_store), **options) as client:
        expected_body = client.ask_question("a")
    clip_paths = {"a": video_file, "b": write_textured_video(tmp_path / "b.mp4", seed=1)}
    make_store(store_location, clip_paths)
    replace_symlink(model_link, tmp_path / "missing")
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "another node"))
    with run_local_service(create_local_backend(key_value_store), **options) as client:
        assert "no model directory" in client.describe_service()["rollout_problem"]
        assert (client.ask_question("a"), client.get_searchable_ids()) == (expected_body, {"a"})
        replace_symlink(model_link, sevit_export)
        create_indexed_store(store_location, clip_paths, clip_directory)
        wait_until(lambda: client.get_searchable_ids() == {"a", "b"})


@pytest.mark.parametrize("model_format", MODEL_FORMATS)
def test_rollout_serves_old_version_until_copy_completes(
    sevit_export,
    new_export,
    clip_directory,
    video_file,
    library,
    tmp_path,
    monkeypatch,
    model_format,
):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "home"))
    served_directory = copy_model(sevit_export, model_format, tmp_path / "served")
    new_directory = copy_model(new_export, model_format, tmp_path / "new")
    options = {"model": served_directory, "library": library}
    if model_format == "pretrained":
        limit_name = "vidray.models.generators.token_generator.MAX_PRETRAINED_OUTPUT_TOKENS"
        monkeypatch.setattr(limit_name, 4)
        options["retriever"] = shutil.copytree(clip_directory, tmp_path / "clip")
    with run_local_service(**options) as client:
        video_id = client.add_video(video_file)
        old_body = client.ask_question(video_id)
        for path in (
            *served_directory.rglob("*.safetensors"),
            *tmp_path.glob("clip/*.safetensors"),
        ):
            os.truncate(path, 1000)
        assert str(served_directory) in client.wait_for_rollout_error()
        assert client.ask_question(video_id) == old_body
        new_backend = create_local_backend()
        client.backend.retriever.worker = new_backend.retriever.worker
        client.backend.generator.worker = new_backend.generator.worker
        assert client.ask_question(video_id) == old_body
    with run_local_service(**options) as client:
        assert client.ask_question(video_id) == old_body
        if model_format == "pretrained":
            shutil.copytree(clip_directory, tmp_path / "clip", dirs_exist_ok=True)
        shutil.copytree(new_directory, served_directory, dirs_exist_ok=True)
        wait_until(lambda: client.describe_service()["version"] != old_body["version"])
        new_body = client.ask_question(video_id)
    assert new_body["answer"] != old_body["answer"]
    if model_format != "pretrained":
        assert is_same_answer(new_body, vidray.ask(video_file, QUESTIONS[0], model=new_directory))


def test_superseded_snapshot_is_deleted(sevit_export, new_export, library, tmp_path, monkeypatch):
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("vidray_serving.snapshots.snapshot.LEASE_SECONDS", 1)
    directory = copy_model(sevit_export, "format 2", tmp_path / "served")
    with run_local_service(model=directory, library=library):
        [old_directory] = list_snapshots()
        shutil.copytree(new_export, directory, dirs_exist_ok=True)
        wait_until(lambda: not old_directory.exists())
        assert len(list_snapshots()) == 1
