"""The routes for questions, captions and search, compared with the offline functions."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import vidray
from support.client import QUESTIONS, is_same_answer
from support.processes import wait_until


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"selector": "uniform", "k": 2},
        {"selector": "mmr", "fusion": "fid"},
        {"selector": "none"},
        {"options": ["red", "a green screen"]},
    ],
)
def test_ask_equals_offline_answer(client, video_id, video_paths, sevit_export, options):
    answer_options = options.get("options", ())
    answerer = vidray.Answerer(sevit_export, **({} if answer_options else options))
    for url_encoded_id, path in (
        (video_id, video_paths[0]),
        ("directory/a%20clip%3F", video_paths[1]),
    ):
        expected_answer = answerer.ask(path, QUESTIONS[1], options=answer_options)
        assert is_same_answer(
            client.ask_question(url_encoded_id, QUESTIONS[1], **options), expected_answer
        )


def test_caption_equals_offline_caption(client, video_id, video_paths, sevit_export):
    body = client.request_json("POST", f"/v1/videos/{video_id}/caption")
    assert is_same_answer(body, vidray.caption(video_paths[0], model=sevit_export))


def test_ask_returns_relevance_of_every_frame(client, video_id, video_paths, sevit_export):
    relevance = client.ask_question(video_id)["relevance"]
    all_frames = vidray.ask(video_paths[0], QUESTIONS[0], model=sevit_export, k=64).evidence
    assert dict(zip(relevance["seconds"], relevance["scores"], strict=True)) == pytest.approx(
        {frame.seconds: frame.score for frame in all_frames}, abs=1e-5
    )


def test_search_covers_store_and_uploads(client, video_id, store_location, sevit_export):
    hits = client.search_videos("a blue screen")
    store_hits = [hit for hit in hits if hit["clip"] != video_id]
    assert [(hit["clip"], hit["seconds"], hit["score"]) for hit in store_hits] == [
        (hit.clip, hit.seconds, pytest.approx(hit.score, abs=1e-5))
        for hit in vidray.search(store_location, "a blue screen", model=sevit_export)
    ]
    assert [hit["name"] for hit in hits if hit["clip"] == video_id] == ["0.mp4"]


def test_ask_returns_404_if_video_is_deleted_while_queued(client, video_paths):
    video_id = client.add_video(video_paths[0])
    with ThreadPoolExecutor() as executor, client.backend.generator.block_calls():
        future = executor.submit(client.post_question, video_id)
        wait_until(lambda: client.get_metric("vidray_queue_depth", stage="generator"))
        client.delete(f"/v1/videos/{video_id}")
    assert future.result().status_code == 404


def test_ask_returns_503_above_max_pending_and_serves_queued_requests(client, video_id):
    with ThreadPoolExecutor() as executor, client.backend.generator.block_calls():
        futures = [executor.submit(client.ask_question, video_id) for _ in range(3)]
        wait_until(lambda: client.get_metric("vidray_queue_depth", stage="generator") == 3)
        response = client.post_question(video_id)
    assert len({future.result()["answer"] for future in futures}) == 1
    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")


def test_metrics_count_stages_requests_and_cache_hits(client, video_id):
    def read_counters():
        return [
            client.get_metric("vidray_stage_seconds_count", stage="retriever"),
            client.get_metric("vidray_stage_seconds_count", stage="generator"),
            client.get_metric("vidray_request_seconds_count", route="ask", status="200"),
            client.get_metric("vidray_feature_cache_hits_total"),
            client.get_metric("vidray_feature_cache_misses_total"),
        ]

    client.ask_question(video_id)
    initial_counts = read_counters()
    client.ask_question(video_id)
    count_pairs = zip(read_counters(), initial_counts, strict=True)
    assert [count - initial_count for count, initial_count in count_pairs] == [1, 1, 1, 3, 0]
