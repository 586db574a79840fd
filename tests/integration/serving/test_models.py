"""Serving VIOLETv2, a remote generator and a model from the MLflow registry."""

import json
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient

import vidray
from support.client import QUESTIONS, is_same_answer
from support.processes import wait_until
from support.serving import (
    assert_batch_equals_single_requests,
    create_answer_job,
    create_local_backend,
    run_answer_jobs,
    run_local_service,
)
from support.serving_inputs import create_indexed_store, write_textured_video
from support.violet import create_tiny_violet_config
from vidray.models.export import export_model
from vidray.models.registry import load_model
from vidray.schema import FrameSettings, Prompt
from vidray_pipelines.tracking import get_tracking_uri, start_run
from vidray_serving import ServeSettings
from vidray_serving.releases.release import ServedModel
from vidray_serving.workers.frame_source import BatchFrameSource

CLIP_IDS = ["1", "2", "3"]


@pytest.fixture(scope="module")
def violet_client(tmp_path_factory, bert_directory, clip_directory):
    directory = tmp_path_factory.mktemp("violet")
    violet_model = load_model(
        create_tiny_violet_config(bert_directory, shortlist_encoder=clip_directory), trainable=True
    )
    violet_model.network.untrained_heads.clear()
    export_model(violet_model, FrameSettings(), directory / "model")
    clip_paths = {
        clip_id: write_textured_video(directory / f"{clip_id}.mp4", seed=int(clip_id))
        for clip_id in CLIP_IDS
    }
    store_location = create_indexed_store(directory / "store", clip_paths, clip_directory)
    with run_local_service(
        model=directory / "model", store=store_location, library=directory / "library"
    ) as client:
        yield client


@pytest.fixture
def upload_id(violet_client, video_file):
    video_id = violet_client.add_video(video_file)
    yield video_id
    violet_client.delete(f"/v1/videos/{video_id}")


@pytest.mark.parametrize("shortlist", [None, 2])
def test_violet_search_equals_offline_search(violet_client, shortlist):
    settings, options = violet_client.service.settings, {"top": 2, "shortlist": shortlist}
    hits = violet_client.search_videos("a red screen", **options)
    assert [(hit["clip"], hit["score"]) for hit in hits] == [
        (hit.clip, pytest.approx(hit.score, abs=1e-5))
        for hit in vidray.search(settings.store, "a red screen", model=settings.model, **options)
    ]


def test_violet_answers_equal_offline_answers(violet_client, upload_id, video_file):
    client, model_directory = violet_client, violet_client.service.settings.model
    for options in ({}, {"k": 2}, {"options": ["red", "blue"]}):
        expected_answer = vidray.ask(video_file, QUESTIONS[0], model=model_directory, **options)
        assert is_same_answer(client.ask_question(upload_id, **options), expected_answer)
    body = client.request_json("POST", f"/v1/videos/{upload_id}/caption")
    assert is_same_answer(body, vidray.caption(video_file, model=model_directory))
    response = client.post(f"/v1/videos/{upload_id}/ask", json={"question": "a", "fusion": "fid"})
    assert (response.status_code, "does not apply" in response.text) == (400, True)
    assert client.get("/healthz").status_code == 200
    assert_batch_equals_single_requests(client, [upload_id, "1"], [{}, {"k": 2}])


def test_violet_search_skips_upload_with_corrupt_jpegs(violet_client, upload_id):
    upload = violet_client.service.catalog.get_upload(upload_id)
    frames_path = upload.get_frames_path(violet_client.service.release.library_key)
    # Only the reranker reads the JPEGs, so the index still returns the upload.
    frames_path.write_bytes(frames_path.read_bytes().replace(b"JFIF", b"XXXX"))
    assert violet_client.get_searchable_ids() == set(CLIP_IDS)
    assert violet_client.wait_until_indexed(upload_id)["status"] == "ready"


def test_violet_evicts_cached_tokens_of_deleted_upload(violet_client, upload_id):
    release = violet_client.service.release
    [model] = violet_client.backend.generator.worker.list_models()

    def is_clip_cached(clip_id):
        # An empty frame source raises KeyError if the model reads any frame.
        frame_source, pair_mask = BatchFrameSource(release, []), np.ones((1, 1), bool)
        try:
            model.score_clips(
                ["a"], frame_source, [clip_id], pair_mask, release.model.question_config
            )
        except KeyError:
            return False
        return True

    assert violet_client.get_searchable_ids() == {upload_id, *CLIP_IDS}
    assert is_clip_cached(upload_id)
    violet_client.delete(f"/v1/videos/{upload_id}")
    wait_until(lambda: not is_clip_cached(upload_id))
    assert all(map(is_clip_cached, CLIP_IDS))


class EndpointHandler(BaseHTTPRequestHandler):
    """Answers with the number of images, or with status 400 if the question contains "failure"."""

    def do_POST(self):
        request_body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        content_parts = request_body["messages"][0]["content"]
        self.server.questions.append(content_parts[-1]["text"])
        image_count = sum(part["type"] == "image_url" for part in content_parts)
        response_body = {"choices": [{"message": {"content": f"{image_count} frames"}}]}
        self.send_response(400 if "failure" in content_parts[-1]["text"] else 200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response_body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), EndpointHandler) as server:
        server.questions = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_remote_generator_failure_returns_502_for_failed_job_only(
    endpoint_server, clip_directory, video_file, library
):
    url = f"http://127.0.0.1:{endpoint_server.server_port}/v1#tiny"
    with run_local_service(model=url, retriever=clip_directory, library=library) as client:
        video_id = client.add_video(video_file)
        assert client.ask_question(video_id, k=4)["answer"] == "4 frames"
        # A pretrained model's default for captions is five frames, as in `vidray.caption`.
        assert (
            client.request_json("POST", f"/v1/videos/{video_id}/caption")["caption"] == "5 frames"
        )
        response = client.post(f"/v1/videos/{video_id}/ask", json={"question": "failure?"})
        assert response.status_code == 502

        endpoint_server.questions.clear()
        questions = "one?", "failure?", "two?"
        jobs = [
            create_answer_job(client, video_id, Prompt(question), k=2) for question in questions
        ]
        job_values = [result.value for result in run_answer_jobs(client.backend, jobs)]
        assert (job_values[0].text, job_values[1].status, job_values[2].text) == (
            "2 frames",
            502,
            "2 frames",
        )
        assert len(endpoint_server.questions) == 3


def test_registered_model_has_same_version_on_every_node(sevit_export, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "remote artifacts")
    # Artifacts at a URI are downloaded, as they are from a tracking server.
    MlflowClient().create_experiment("remote artifacts", (tmp_path / "artifacts").as_uri())
    with start_run("nodes", {}) as run:
        run.log_model(Path(sevit_export), "nodes", "champion")
    settings, backend = ServeSettings(model="models:/nodes@champion"), create_local_backend()
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "first"))
    served_model = pickle.loads(pickle.dumps(ServedModel.from_settings(settings)))
    for stage in (backend.indexer, backend.retriever, backend.generator):
        shutil.rmtree(tmp_path / "first")
        stage.worker.load_model(served_model)
    monkeypatch.setenv("VIDRAY_HOME", str(tmp_path / "second"))
    assert ServedModel.from_settings(settings).version == served_model.version
