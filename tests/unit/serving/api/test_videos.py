"""The routes that upload, list and delete videos, and those that return their frames and files."""

import errno
import os

import pytest

from support.serving_files import list_upload_files
from support.serving_inputs import write_textured_video
from vidray.frames.decode import read_jpegs
from vidray.schema import FrameSettings


def test_list_videos_pages_through_uploads_then_store(client, video_id):
    pages = [
        client.request_json("GET", f"/v1/videos?offset={offset}&limit=2")
        for offset in (0, 2, 10**30)
    ]
    page_ids = [[video["id"] for video in page["videos"]] for page in pages]
    assert page_ids == [[video_id, "directory/a clip?"], ["other"], []]
    assert pages[0]["total"] == 3
    video_info = client.get_video(video_id)
    assert (video_info["duration"], video_info["frames"]) == (6, 6)


def test_get_frame_returns_nearest_stored_jpeg(client, video_id, video_paths):
    decoded_clip = read_jpegs(video_paths[0], FrameSettings())
    for frame_seconds, jpeg in zip(decoded_clip.seconds, decoded_clip.jpegs, strict=True):
        assert client.get(f"/v1/frames/{video_id}?seconds={frame_seconds}").content == jpeg
    assert client.get(f"/v1/frames/{video_id}?seconds=999").content == decoded_clip.jpegs[-1]


def test_get_file_limits_range_size(client, video_id, video_paths, monkeypatch):
    content, path = video_paths[0].read_bytes(), f"/v1/files/{video_id}"
    assert client.get(path).content == content
    monkeypatch.setattr("vidray_serving.api.videos.MAX_PART_BYTES", 100)
    for byte_range, start_offset, end_offset in (
        ("0-", 0, 100),
        ("5-9", 5, 10),
        ("-7", len(content) - 7, None),
    ):
        response = client.get(path, headers={"Range": f"bytes={byte_range}"})
        assert (response.status_code, response.content) == (206, content[start_offset:end_offset])
    for headers in ({}, {"Range": "bytes=99999999-"}, {"Range": "lines=1-2"}):
        assert client.get(path, headers=headers).status_code == 416


def test_upload_escapes_name_and_limits_its_length(client, video_paths, caplog):
    def upload_file(file_name):
        header = (
            f'--b\r\nContent-Disposition: form-data; name="file"; filename="{file_name}"\r\n\r\n'
        )
        content = header.encode() + video_paths[0].read_bytes() + b"\r\n--b--\r\n"
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        return client.post("/v1/videos", content=content, headers=headers)

    response = upload_file("a" * 256)
    assert (response.status_code, "the limit is 255" in response.text) == (400, True)
    upload_info = upload_file("a\x1b[2J\x07\x9b\u202e.mp4").json()
    video_infos = [upload_info, client.wait_until_indexed(upload_info["id"])]
    video_infos += [hit for hit in client.search_videos() if hit["clip"] == upload_info["id"]]
    assert [video_info["name"] for video_info in video_infos] == [r"a\x1b[2J\x07\x9b\u202e.mp4"] * 3
    assert client.delete(f"/v1/videos/{upload_info['id']}").status_code == 204
    assert "\x1b[2J" not in "".join(caplog.messages)


def test_upload_of_non_video_fails_with_reason(client):
    video_info = client.wait_until_indexed(client.upload_video(__file__, "../<b>é.mp4"))
    assert (video_info["status"], video_info["name"]) == ("failed", "../<b>é.mp4")
    assert video_info["reason"].startswith("not a video")
    response = client.post_question(video_info["id"])
    assert (response.status_code, "not a video" in response.text) == (409, True)
    assert client.delete(f"/v1/videos/{video_info['id']}").status_code == 204


def test_upload_of_empty_or_oversized_file_leaves_no_files(client):
    initial_paths = list_upload_files(client)
    assert client.post("/v1/videos", files={"file": ("a", b"")}).status_code == 400
    request = client.build_request("POST", "/v1/videos", files={"file": ("a", bytes(2**21))})
    headers = {"Content-Type": request.headers["Content-Type"]}
    chunked_response = client.post("/v1/videos", content=iter(request.stream), headers=headers)
    for response in (client.send(request), chunked_response):
        assert (response.status_code, "limit is 1 MB" in response.text) == (413, True)
    assert list_upload_files(client) == initial_paths


@pytest.mark.parametrize(
    "writer_name",
    ["starlette.datastructures.UploadFile.write", "vidray_serving.library.source_file.sync_path"],
)
def test_upload_on_full_disk_returns_507_and_leaves_no_files(
    client, video_id, video_paths, monkeypatch, writer_name
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    initial_paths = list_upload_files(client)
    monkeypatch.setattr(writer_name, raise_disk_full)
    response = client.post("/v1/videos", files={"file": ("a.mp4", video_paths[0].read_bytes())})
    assert (response.status_code, "disk is full" in response.text) == (507, True)
    assert list_upload_files(client) == initial_paths
    assert client.ask_question(video_id)["evidence"]


def test_delete_removes_files_features_and_hits(client, tmp_path):
    initial_paths = list_upload_files(client)
    video_id = client.add_video(write_textured_video(tmp_path / "a.mp4", seed=9))
    client.ask_question(video_id)
    new_paths = list_upload_files(client) - initial_paths
    assert any(path.name.startswith("features-") for path in new_paths)
    assert video_id in client.get_searchable_ids()
    assert client.delete(f"/v1/videos/{video_id}").status_code == 204
    assert list_upload_files(client) == initial_paths
    assert video_id not in client.backend.open_index(client.service.release)
    assert client.get(f"/v1/videos/{video_id}").status_code == 404
