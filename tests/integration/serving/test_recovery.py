"""Corrupt files and crashes: derived files are rebuilt, and other uploads are unaffected."""

import json
import os
import threading

import pytest
import safetensors.numpy

from support.processes import find_processes, wait_until
from support.serving import run_local_service
from support.serving_files import flip_bit, truncate_file
from support.serving_inputs import write_textured_video
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray_serving import ServeSettings
from vidray_serving.library import Library
from vidray_serving.releases.last_good import LastGoodStore


def write_nested_json(path):
    path.write_bytes(b"[" * 100_000)


def change_frame_count(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"frames": 7}))


def find_tensor_offset(path, tensor_name):
    content = path.read_bytes()
    header_size = int.from_bytes(content[:8], "little")
    start_offset, _ = json.loads(content[8 : 8 + header_size])[tensor_name]["data_offsets"]
    return 8 + header_size + start_offset


def get_video_statuses(client):
    videos = client.request_json("GET", "/v1/videos")["videos"]
    return {video["id"]: video["status"] for video in videos}


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_textured_video(tmp_path_factory.mktemp("video") / "a.mp4")


@pytest.fixture(scope="module")
def client(sevit_export, tmp_path_factory):
    with run_local_service(
        model=sevit_export, library=tmp_path_factory.mktemp("library")
    ) as client:
        yield client


@pytest.fixture(scope="module")
def intact_video_id(client, video_path):
    return client.add_video(video_path)


@pytest.fixture
def upload(client, video_path, intact_video_id):
    """A second upload of the content of `intact_video_id`. Teardown deletes this upload."""
    upload = client.service.catalog.get_upload(client.add_video(video_path))
    yield upload
    assert client.delete(f"/v1/videos/{upload.id}").status_code == 204
    assert not list(upload.directory.parents[1].rglob(upload.id))


@pytest.mark.parametrize(
    ("suffix", "corrupt_file"),
    [
        ("frames", truncate_file),
        ("frames", os.remove),
        ("json", truncate_file),
        ("json", write_nested_json),
        ("json", change_frame_count),
        ("progress", write_nested_json),
    ],
)
def test_corrupt_derived_file_is_rebuilt(client, intact_video_id, upload, suffix, corrupt_file):
    expected_info = client.get_video(upload.id)
    corrupt_file(upload.directory / f"{client.service.release.library_key}.{suffix}")
    assert get_video_statuses(client)[intact_video_id] == "ready"
    assert intact_video_id in client.get_searchable_ids()
    assert client.wait_until_indexed(upload.id) == expected_info
    assert client.ask_question(upload.id) == client.ask_question(intact_video_id)
    assert client.get_searchable_ids() == {intact_video_id, upload.id}


@pytest.mark.parametrize("route", ["ask", "frames"])
def test_corrupted_jpeg_is_never_used(client, intact_video_id, upload, route):
    path = upload.get_frames_path(client.service.release.library_key)
    expected_content = safetensors.numpy.load_file(path)["jpegs"].tobytes()
    start_offset = find_tensor_offset(path, "jpegs")
    for end_offset in safetensors.numpy.load_file(path)["offsets"][1:]:
        flip_bit(path, start_offset + end_offset - 50)
    if route == "ask":
        response = client.post_question(upload.id)
    else:
        response = client.get(f"/v1/frames/{upload.id}")
    assert (response.status_code, response.headers["Retry-After"]) == (409, "1")
    assert client.wait_until_indexed(upload.id)["status"] == "ready"
    assert safetensors.numpy.load_file(path)["jpegs"].tobytes() == expected_content
    assert client.ask_question(upload.id) == client.ask_question(intact_video_id)


@pytest.mark.parametrize("file_name", ["source", "video.json"])
@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_bit, os.remove])
def test_corrupt_source_fails_only_its_upload(
    client, intact_video_id, upload, file_name, corrupt_file
):
    path = upload.directory / file_name
    content = path.read_bytes()
    corrupt_file(path)
    for response in (client.get(f"/v1/files/{upload.id}"), client.post_question(upload.id)):
        assert (response.status_code, f"{file_name} is corrupt" in response.text) == (409, True)
    assert f"{upload.id}/{file_name} is corrupt" in client.get_video(upload.id)["reason"]
    assert get_video_statuses(client) == {intact_video_id: "ready", upload.id: "failed"}
    assert client.get_searchable_ids() == {intact_video_id}
    assert upload.id not in client.backend.open_index(client.service.release)
    path.write_bytes(content)
    assert client.ask_question(upload.id) == client.ask_question(intact_video_id)
    corrupt_file(path)


def test_corrupted_source_is_not_indexed_again(client, upload):
    flip_bit(upload.source_file.path)
    truncate_file(upload.get_frames_path(client.service.release.library_key))
    assert "source is corrupt: its checksum" in client.wait_until_indexed(upload.id)["reason"]


def test_service_starts_with_every_kind_of_file_corrupt(sevit_export, video_path, library):
    with run_local_service(model=sevit_export, library=library) as client:
        video_ids = [client.add_video(video_path) for _ in range(6)]
        library_key, expected_body = (
            client.service.release.library_key,
            client.ask_question(video_ids[0]),
        )
    upload_directories = [library / "videos" / video_id for video_id in video_ids]
    file_names = "source", "video.json", f"{library_key}.frames", f"{library_key}.json"
    for directory, file_name in zip(upload_directories, file_names, strict=False):
        truncate_file(directory / file_name)
    frames_path = upload_directories[4] / f"{library_key}.frames"
    flip_bit(frames_path, find_tensor_offset(frames_path, "vectors"))
    for path in library.glob("*.json"):
        truncate_file(path)
    with run_local_service(model=sevit_export, library=library) as client:
        statuses = [client.wait_until_indexed(video_id)["status"] for video_id in video_ids]
        assert statuses == 2 * ["failed"] + 4 * ["ready"]
        assert list(map(client.ask_question, video_ids[2:])) == 4 * [expected_body]
        assert len({hit["score"] for hit in client.search_videos()}) == 1
        assert client.get_searchable_ids() == set(video_ids[2:])
        assert client.get("/healthz").status_code == 200
    assert json.loads((library / "library.json").read_text()) == {"format": 1}
    settings = ServeSettings(model=sevit_export, library=str(library))
    assert LastGoodStore(settings, {}).load_release().library_key == library_key


def test_restart_indexes_pending_upload_and_deletes_abandoned_upload(
    sevit_export, video_path, library
):
    with video_path.open("rb") as content:
        pending_upload = Library.open(library).add_upload(content, "pending.mp4")
    abandoned_directory = library / "scratch" / "abandoned"
    abandoned_directory.mkdir()
    (abandoned_directory / "source").write_bytes(b"partial content")
    os.utime(abandoned_directory, (0, 0))
    with Library.open(library).create_scratch_upload() as locked_upload:
        os.utime(locked_upload.directory, (0, 0))
        with run_local_service(model=sevit_export, library=library) as client:
            assert client.wait_until_indexed(pending_upload.id)["status"] == "ready"
            assert client.get_searchable_ids() == {pending_upload.id}
            wait_until(lambda: not abandoned_directory.exists())
        assert locked_upload.exists()


def test_hung_decoder_blocks_no_request_and_is_killed_on_deletion(
    sevit_export, video_path, library
):
    decode_event = threading.Event()

    class SignalingDecoder(IsolatedDecoder):
        def decode_clip(self, *arguments):
            decode_event.set()
            return super().decode_clip(*arguments)

    unrelated_processes = set(find_processes("decoder_process"))
    with run_local_service(
        model=sevit_export, library=library, decoder_class=SignalingDecoder
    ) as client:
        expected_body = client.ask_question(ready_video_id := client.add_video(video_path))
        [decoder_process] = set(find_processes("decoder_process")) - unrelated_processes
        decoder_process.suspend()
        decode_event.clear()
        blocked_video_id = client.upload_video(video_path)
        assert decode_event.wait(60)

        for video_id in (ready_video_id, client.add_video(video_path)):
            assert client.ask_question(video_id) == expected_body
        response = client.post_question(blocked_video_id)
        assert (response.status_code, response.headers["Retry-After"]) == (409, "1")
        client.delete(f"/v1/videos/{blocked_video_id}")
        wait_until(lambda: not decoder_process.is_running(), 10)
        assert not list(library.rglob(blocked_video_id))
