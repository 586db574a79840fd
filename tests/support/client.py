"""An HTTP client for the service, and a load generator."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.processes import wait_until

QUESTIONS = ["what is shown?", "which colour is on the screen in this clip?", "is this red?"]


def is_same_answer(response_body, expected_answer):
    """Return whether `response_body` has the text and the evidence of `expected_answer`."""
    evidence = [pytest.approx(vars(frame), abs=1e-4) for frame in expected_answer.evidence]
    text = response_body.get("answer", response_body.get("caption"))
    return (text, response_body["evidence"]) == (expected_answer.text, evidence)


class Client(httpx.Client):
    """An HTTP client whose methods that return parsed JSON assert a successful status."""

    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=120, trust_env=False, **options)
        self.url = url

    def request_json(self, method, path, **options):
        response = self.request(method, path, **options)
        assert response.is_success, (response.status_code, response.text)
        return response.json()

    def upload_video(self, path, name=None):
        """Upload the file at `path` and return its video id, without waiting for indexing."""
        files = {"file": (name or Path(path).name, Path(path).read_bytes())}
        return self.request_json("POST", "/v1/videos", files=files)["id"]

    def get_video(self, video_id):
        return self.request_json("GET", f"/v1/videos/{video_id}")

    def wait_until_indexed(self, video_id):
        """Return the info of `video_id` once its status is `ready` or `failed`."""
        return wait_until(
            lambda: (video_info := self.get_video(video_id))["status"] != "indexing" and video_info,
            400,
        )

    def add_video(self, path, name=None):
        """Upload the file at `path`, and return its video id once its status is `ready`."""
        video_info = self.wait_until_indexed(self.upload_video(path, name))
        assert video_info["status"] == "ready", video_info
        return video_info["id"]

    def post_question(self, video_id):
        """Return the response to a question about `video_id`, without checking its status code."""
        return self.post(f"/v1/videos/{video_id}/ask", json={"question": QUESTIONS[0]})

    def ask_question(self, video_id, question=QUESTIONS[0], **options):
        request_body = {"question": question, **options}
        return self.request_json("POST", f"/v1/videos/{video_id}/ask", json=request_body)

    def search_videos(self, text="a red screen", top=100, **options):
        request_body = {"text": text, "top": top, **options}
        return self.request_json("POST", "/v1/search", json=request_body)["hits"]

    def get_searchable_ids(self):
        return {hit["clip"] for hit in self.search_videos()}

    def describe_service(self):
        return self.request_json("GET", "/v1/service")

    def wait_for_rollout_error(self):
        return wait_until(lambda: self.describe_service()["rollout_problem"])

    def get_metric(self, name, **labels):
        """Return the sum of the samples of the metric `name` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextmanager
def generate_traffic(send_request, client_count):
    """Call `send_request(request_index)` from `client_count` threads; yield their results."""
    results, stop_event = [], threading.Event()

    def run_client(request_index):
        while not stop_event.is_set():
            results.append(send_request(request_index))
            request_index += client_count

    with ThreadPoolExecutor(client_count) as executor:
        futures = [executor.submit(run_client, index) for index in range(client_count)]
        try:
            yield results
        finally:
            stop_event.set()
        for future in futures:
            future.result()
