"""Stores, exports, registered models and libraries of 0.2.0 give the results that it recorded."""

from unittest.mock import Mock

import mlflow
import pytest

import vidray
from compatibility import observations
from compatibility.comparison import approximate_floats
from support.serving import run_local_service
from support.videos import write_video
from vidray.models.encoders.clip import ClipEncoder
from vidray_pipelines.index.build import index
from vidray_pipelines.ingest import ingest
from vidray_pipelines.tracking import get_tracking_uri, resolve_model

REGISTERED_MODEL = "models:/sevit-laptop@champion"
MODELS = ["exports/sevit", "exports/violet", REGISTERED_MODEL]


@pytest.fixture(autouse=True)
def local_execution(monkeypatch):
    monkeypatch.setattr("vidray_pipelines.cluster.connection.is_ray_available", lambda: False)


def resolve_model_directory(root, model_name):
    return resolve_model(model_name) if model_name == REGISTERED_MODEL else root / model_name


def test_store_returns_recorded_clips_frames_and_samples(root, expected):
    assert observations.describe_store(root / "store") == expected["store"]


@pytest.mark.parametrize("model_name", ["pretrained/clip", *MODELS])
def test_search_returns_recorded_hits(root, expected, model_name):
    hits = observations.describe_hits(root / "store", resolve_model_directory(root, model_name))
    assert hits == approximate_floats(expected["hits"][model_name])


def test_index_reuses_stored_vectors(root, expected):
    report = index(root / "store", model=root / "pretrained/clip")
    frame_count = sum(clip["fps_frames"] for clip in expected["store"]["clips"].values())
    assert (report.frames, report.embedded) == (frame_count, 0)


def test_ingest_of_new_source_keeps_stored_clips_and_vectors(root, expected, tmp_path):
    write_video(tmp_path / "new/new.mp4", [(200, 200, 0)] * 3)
    ingest(tmp_path / "new", root / "store")
    store_description = observations.describe_store(root / "store")
    new_clip = store_description["clips"].pop("new.mp4")
    assert store_description == expected["store"]

    model_directory = root / "pretrained/clip"
    assert index(root / "store", model=model_directory).embedded == new_clip["fps_frames"]
    for text, expected_hits in expected["hits"]["pretrained/clip"].items():
        hits = vidray.search(root / "store", text, top=100, model=model_directory)
        existing_clip_hits = [
            [hit.clip, hit.seconds, hit.score] for hit in hits if hit.clip != "new.mp4"
        ]
        expected_rows = [list(hit.values()) for hit in expected_hits]
        assert existing_clip_hits[: len(expected_rows)] == approximate_floats(expected_rows)


@pytest.mark.parametrize("model_name", MODELS)
def test_model_returns_recorded_answers(root, expected, model_name):
    answers = observations.describe_answers(resolve_model_directory(root, model_name), root)
    assert answers == approximate_floats(expected["answers"][model_name])


def test_resolve_model_accepts_every_uri_form(root, expected):
    run_id = expected["runs"]["sevit-laptop"]["finished_run_id"]
    uris = ["models:/sevit-laptop/1", "models:/sevit-laptop/latest", f"runs:/{run_id}/model"]
    assert set(map(resolve_model, uris)) == {resolve_model(REGISTERED_MODEL)}


def test_pyfunc_returns_recorded_answer(root, expected, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri())
    question = observations.QUESTIONS[0]
    row = {"video": str(root / observations.QUERY_VIDEO), "question": question}
    [prediction] = mlflow.pyfunc.load_model(REGISTERED_MODEL).predict(row).to_dict("records")
    answer = observations.describe_answer(prediction["answer"], prediction["evidence"])
    assert answer == approximate_floats(expected["answers"][REGISTERED_MODEL][question])


def test_moved_home_returns_recorded_answers(moved_root, expected):
    directory = resolve_model(REGISTERED_MODEL)
    assert directory.startswith(str(moved_root))
    answers = observations.describe_answers(directory, moved_root)
    assert answers == approximate_floats(expected["answers"][REGISTERED_MODEL])
    mlflow_client = mlflow.MlflowClient(get_tracking_uri())
    assert mlflow_client.get_model_version_download_uri("sevit-laptop", "1") == directory


def test_library_serves_uploads_without_indexing_again(root, expected, monkeypatch):
    embed_images_mock = Mock(side_effect=AssertionError("An upload was indexed again."))
    monkeypatch.setattr(ClipEncoder, "embed_images", embed_images_mock)
    with run_local_service(model=root / "exports/sevit", library=root / "library") as client:
        assert observations.describe_library(client) == approximate_floats(expected["library"])
    embed_images_mock.assert_not_called()
