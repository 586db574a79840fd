"""One application on Ray Serve: under load, with killed actors, and during updates."""

import ipaddress
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
import yaml
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

import vidray
from support.client import QUESTIONS, Client, generate_traffic, is_same_answer
from support.models import create_tiny_blip
from support.processes import find_processes, wait_until
from support.serving_inputs import export_model, write_textured_video
from vidray.errors import VidrayError
from vidray_pipelines.index.pool import NAMESPACE
from vidray_pipelines.tracking import resolve_model, start_run
from vidray_serving import ServeSettings, start, stop
from vidray_serving.ray_backend import KEY_VALUE_ACTOR, ClusterKeyValueStore
from vidray_serving.releases.last_good import LastGoodStore

MODEL_ALIAS_URI = "models:/served@champion"


def register_champion_model(model_directory):
    with start_run("served", {}) as run:
        run.log_model(Path(model_directory), "served", "champion")


def list_actor_names():
    named_actors = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in named_actors if actor["namespace"] == NAMESPACE]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("serving")


@pytest.fixture(scope="module")
def client(cluster, solid_color_store, working_directory, blip_directory, clip_directory):
    register_champion_model(
        export_model(working_directory / "first", blip_directory, clip_directory)
    )
    settings = ServeSettings(
        model=MODEL_ALIAS_URI,
        store=solid_color_store.location,
        library=str(working_directory / "library"),
        shards=2,
        refresh_seconds=2,
        downscale_seconds=2,
    )
    try:
        with Client(start(settings, port=0)) as client:
            client.settings = settings
            yield client
        stop()
        assert not (serve.status().applications or serve.status().proxies)
    finally:
        serve.shutdown()
        for actor_name in list_actor_names():
            ray.kill(ray.get_actor(actor_name, NAMESPACE))


@pytest.fixture(scope="module")
def video_path(working_directory):
    return write_textured_video(working_directory / "a.mp4")


@pytest.fixture(scope="module")
def video_id(client, video_path):
    return client.add_video(video_path)


def compute_offline_answers(video_path):
    answerer = vidray.Answerer(resolve_model(MODEL_ALIAS_URI))
    return [answerer.ask(video_path, question) for question in QUESTIONS]


def send_questions(client, video_id, client_count):
    return generate_traffic(
        lambda request_index: (
            request_index % 3,
            client.ask_question(video_id, QUESTIONS[request_index % 3]),
        ),
        client_count,
    )


def wait_for_responses(responses, response_count):
    target_count = len(responses) + response_count
    wait_until(lambda: len(responses) >= target_count)


def test_service_answers_and_hits_equal_offline_results(
    client, video_id, video_path, solid_color_store
):
    assert is_same_answer(client.ask_question(video_id), compute_offline_answers(video_path)[0])
    hits = vidray.search(
        solid_color_store.location, "a red screen", top=99, model=resolve_model(MODEL_ALIAS_URI)
    )
    assert [
        (hit["clip"], hit["seconds"]) for hit in client.search_videos() if hit["clip"] != video_id
    ] == [(hit.clip, hit.seconds) for hit in hits]
    assert client.get("/healthz").status_code == 200


def test_service_binds_only_to_loopback(client):
    assert len(find_processes("ServeReplica:vidray")) == 4
    connections = []
    for process in (psutil.Process(), *find_processes("")):
        with suppress(psutil.Error):
            connections += process.net_connections()
    assert client.base_url.port in {connection.laddr.port for connection in connections}
    for ip_text in {
        endpoint.ip
        for connection in connections
        for endpoint in (connection.laddr, connection.raddr)
        if endpoint
    }:
        address = ipaddress.ip_address(ip_text)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, ip_text


def test_last_good_release_is_saved_again_after_key_value_actor_dies(client):
    last_good_store = LastGoodStore(client.settings, ClusterKeyValueStore())
    version = client.describe_service()["version"]
    assert wait_until(last_good_store.load_from_cluster).model.version == version
    old_actor = ray.get_actor(**KEY_VALUE_ACTOR)
    ray.kill(old_actor)
    wait_until(
        lambda: (
            last_good_store.load_from_cluster() and ray.get_actor(**KEY_VALUE_ACTOR) != old_actor
        )
    )
    assert last_good_store.load_from_cluster().model.version == version


def test_abandoned_upload_leaves_no_files(client, video_id, working_directory):
    initial_paths = set((working_directory / "library").rglob("*"))
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
            b'Content-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + bytes(2**21)
        )
        [api_process] = find_processes("ServeReplica:vidray:Api")

        def list_spool_files():
            spool_links = []
            for link in Path(f"/proc/{api_process.pid}/fd").iterdir():
                with suppress(OSError):
                    spool_links += [link] * str(link.readlink()).endswith("(deleted)")
            return spool_links

        wait_until(list_spool_files)
    wait_until(lambda: not list_spool_files())
    assert set((working_directory / "library").rglob("*")) == initial_paths


def test_upload_applies_backpressure(client):
    [proxy_process] = find_processes("ProxyActor")
    [api_process] = find_processes("ServeReplica:vidray:Api")
    upload_mb, memory_sizes_mb = 400, []

    def stream_body():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        for sent_mb in range(upload_mb):
            if sent_mb == upload_mb // 4:
                api_process.suspend()
                threading.Timer(0.7, api_process.resume).start()
            # Exclude shared pages, which belong to Ray's object store and are reused.
            memory_infos = proxy_process.memory_info(), api_process.memory_info()
            memory_sizes_mb.append(
                sum(memory_info.rss - memory_info.shared for memory_info in memory_infos) // 2**20
            )
            yield bytes(2**20)
        yield b"\r\n--b--\r\n"

    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    video_info = client.request_json("POST", "/v1/videos", content=stream_body(), headers=headers)
    video_id = video_info["id"]
    response = client.get(f"/v1/files/{video_id}", headers={"Range": "bytes=-1"})
    assert response.headers["Content-Range"].endswith(f"/{upload_mb * 2**20}")
    assert client.delete(f"/v1/videos/{video_id}").status_code == 204
    assert max(memory_sizes_mb) - memory_sizes_mb[0] < upload_mb / 4


def test_start_rejects_cluster_with_running_serve(client, video_id):
    with pytest.raises(VidrayError, match="Ray Serve already runs"):
        start(client.settings, port=0)
    assert client.ask_question(video_id)["evidence"]


def test_service_batches_autoscales_and_recovers_from_killed_actors(client, video_id, video_path):
    def count_generator_replicas():
        return client.get_metric("vidray_replicas", deployment="Generator")

    expected_answers = compute_offline_answers(video_path)
    expected_ids = client.get_searchable_ids()
    with send_questions(client, video_id, client_count=24) as responses:
        # On two cores, a busy replica would take the CPU time that the new replica needs to start.
        for thread in find_processes(":Generator")[0].threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
        wait_until(lambda: time.sleep(1) or count_generator_replicas() == 2, 300)
        for process in (find_processes(":Generator")[0], *find_processes("IndexShard")):
            process.kill()
        wait_for_responses(responses, 48)
    assert all(
        is_same_answer(body, expected_answers[question_index]) for question_index, body in responses
    )
    assert client.get_searchable_ids() == expected_ids
    batch_statistics = [
        client.get_metric(f"vidray_batch_size_{suffix}", stage="generator")
        for suffix in ("sum", "count")
    ]
    assert batch_statistics[0] > 2 * batch_statistics[1]
    wait_until(lambda: len(find_processes(":Generator")) == 1 and count_generator_replicas() == 1)


def test_upload_is_indexed_after_indexer_is_killed(client, video_id, video_path, working_directory):
    [indexer_process] = find_processes(":Indexer")
    [decoder_process] = indexer_process.children()
    decoder_process.suspend()
    second_video_id = client.upload_video(video_path)
    wait_until(
        lambda: list(
            (working_directory / "library").glob(f"videos/{second_video_id}/????????????????.lock")
        )
    )
    assert client.ask_question(video_id)["evidence"]
    indexer_process.kill()
    with suppress(psutil.NoSuchProcess):
        decoder_process.kill()
    assert client.wait_until_indexed(second_video_id)["status"] == "ready"
    assert second_video_id in client.get_searchable_ids()
    assert client.delete(f"/v1/videos/{second_video_id}").status_code == 204
    assert second_video_id not in client.get_searchable_ids()


def test_rollout_after_alias_change_fails_no_request(
    client, video_id, video_path, working_directory, clip_directory
):
    old_answers = compute_offline_answers(video_path)
    old_version = client.describe_service()["version"]
    new_export = export_model(
        working_directory / "second",
        create_tiny_blip(working_directory / "blip", seed=1),
        clip_directory,
    )
    with send_questions(client, video_id, client_count=2) as responses:
        wait_for_responses(responses, 3)
        register_champion_model(new_export)
        wait_until(lambda: responses[-1][1]["version"] != old_version)
    new_answers = compute_offline_answers(video_path)
    assert [answer.text for answer in new_answers] != [answer.text for answer in old_answers]
    for question_index, body in responses:
        assert is_same_answer(
            body, (old_answers if body["version"] == old_version else new_answers)[question_index]
        )


def test_serve_config_update_fails_no_request(client, video_id, video_path):
    config = yaml.safe_load((Path(__file__).parents[3] / "infra" / "serve.yaml").read_text())
    # Omit `http_options` to keep the running proxy, which is bound to loopback.
    del config["http_options"]
    settings = client.settings.model_dump(include={"model", "store", "library"})
    config["applications"][0]["args"] |= settings | {"shards": 1}
    expected_answers = compute_offline_answers(video_path)
    expected_ids = client.get_searchable_ids()
    old_replicas = find_processes("ServeReplica:vidray")

    def ask_question_after_delay(request_index):
        time.sleep(0.1)
        return client.ask_question(video_id)

    with generate_traffic(ask_question_after_delay, client_count=1) as responses:
        # `serve deploy` calls `deploy_apps` through the dashboard, which embedded Ray lacks.
        _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
        wait_until(lambda: not any(process.is_running() for process in old_replicas), 400)
        wait_for_responses(responses, 2)
    assert all(is_same_answer(body, expected_answers[0]) for body in responses)
    assert (client.describe_service()["shards"], client.get_searchable_ids()) == (1, expected_ids)
