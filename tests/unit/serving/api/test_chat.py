"""The chat completions route, called through the official OpenAI client."""

import base64
from pathlib import Path

import openai
import pytest

import vidray
from support.client import QUESTIONS, is_same_answer
from support.serving_files import list_upload_files
from support.serving_inputs import write_textured_video


@pytest.fixture(scope="module")
def openai_client(client):
    options = {"api_key": "unused", "max_retries": 0, "http_client": client}
    return openai.OpenAI(base_url=f"{client.url}/v1", **options)


def create_completion(openai_client, url, message_text=QUESTIONS[0], **options):
    content_parts = [
        {"type": "video_url", "video_url": {"url": url}},
        {"type": "text", "text": message_text},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": content_parts},
    ]
    return openai_client.chat.completions.create(model="model", messages=messages, **options)


def extract_response_body(completion):
    return {"answer": completion.choices[0].message.content, **completion.model_extra}


def encode_data_url(path):
    return f"data:video/mp4;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def test_list_models_names_served_model(openai_client):
    assert [model_entry.id for model_entry in openai_client.models.list().data] == ["model"]


def test_chat_returns_offline_answer_and_evidence(
    openai_client, video_id, video_paths, sevit_export
):
    expected_answer = vidray.ask(video_paths[0], QUESTIONS[0], model=sevit_export, k=2)
    completion = create_completion(openai_client, video_id, temperature=0.5, extra_body={"k": 2})
    assert is_same_answer(extract_response_body(completion), expected_answer)
    chunks = list(create_completion(openai_client, video_id, stream=True, extra_body={"k": 2}))
    message_text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert is_same_answer({"answer": message_text, **chunks[-1].model_extra}, expected_answer)
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_chat_without_question_returns_caption(openai_client, client, video_id):
    expected_body = client.request_json("POST", f"/v1/videos/{video_id}/caption")
    completion = create_completion(openai_client, video_id, "")
    assert completion.choices[0].message.content == expected_body["caption"]


def test_chat_answers_data_url_and_deletes_its_files(openai_client, client, tmp_path):
    path = write_textured_video(tmp_path / "a.mp4", seed=7)
    initial_paths = list_upload_files(client)
    body = extract_response_body(create_completion(openai_client, encode_data_url(path)))
    assert list_upload_files(client) == initial_paths
    assert body == client.ask_question(client.add_video(path))


def test_chat_rejects_paths_and_invalid_data_urls(openai_client, video_paths):
    for url, expected_status, expected_message in [
        (str(video_paths[0]), 404, "no video"),
        (video_paths[0].as_uri(), 400, "must be a video's id"),
        ("data:video/mp4;base64,@@@", 400, "not valid base64"),
        ("data:text/plain,hello", 400, "must begin like"),
        (encode_data_url(__file__), 400, "not a video"),
    ]:
        with pytest.raises(openai.APIStatusError, match=expected_message) as error_info:
            create_completion(openai_client, url, stream=True)
        assert error_info.value.status_code == expected_status
