"""Functions that describe the user-visible content of stored data as JSON values.

`generate_release_data.py` records these values with the release that wrote the data, and the tests
compute them again with the current code. Both must be able to import this module, so it uses the
documented API only.
"""

import hashlib
from dataclasses import asdict
from pathlib import Path

import vidray
from vidray_jobs.recipe_files import load_recipe

QUESTIONS = ["what colour is the video?", "what is shown on the screen in this clip?"]
OPTIONS = ["red", "green", "blue", "a yellow screen"]
SEARCH_TEXTS = ["a red screen", "what is shown in this clip"]
QUERY_VIDEO = "videos/test-blue-0.mp4"
CLIP_COLUMNS = ["id", "duration", "is_image", "count_frames", "fps_frames"]
SAMPLE_COLUMNS = ["id", "clip", "kind", "split", "text", "answers", "options"]
UPLOAD_KEYS = ["id", "name", "status", "reason", "duration", "frames"]
HIT_KEYS = ["clip", "seconds", "score"]
EVIDENCE_KEYS = ["seconds", "score"]


def describe_store(store_directory):
    store = vidray.Store.open(store_directory)
    clips = store.clips().select(CLIP_COLUMNS).to_pylist()
    return {
        "clips": {clip["id"]: clip | describe_frames(store, clip["id"]) for clip in clips},
        "samples": store.samples().select(SAMPLE_COLUMNS).to_pylist(),
        "rejected_clip_ids": store.rejects()["id"].to_pylist(),
    }


def describe_frames(store, clip_id):
    frames_by_view = {view: store.frames(clip_id, view) for view in ("count", "fps")}
    return {
        view: {
            "seconds": list(map(float, frames.seconds)),
            "sha256": hashlib.sha256(b"".join(frames.jpegs)).hexdigest(),
        }
        for view, frames in frames_by_view.items()
    }


def describe_hits(store_directory, model):
    return {
        text: [
            select_keys(asdict(hit), HIT_KEYS)
            for hit in vidray.search(store_directory, text, top=4, model=model)
        ]
        for text in SEARCH_TEXTS
    }


def describe_answers(model, root):
    answerer, video_path = vidray.Answerer(model), Path(root, QUERY_VIDEO)
    answers = {question: answerer.ask(video_path, question) for question in QUESTIONS}
    answers["choice"] = answerer.ask(video_path, QUESTIONS[0], options=OPTIONS)
    answers["caption"] = answerer.caption(video_path)
    return {
        name: describe_answer(answer.text, map(asdict, answer.evidence))
        for name, answer in answers.items()
    }


def describe_library(client):
    """Describe the uploads of the service at the base URL of the `httpx.Client` `client`."""

    def post_json(path, **body):
        return client.post(path, json=body).raise_for_status().json()

    uploads = client.get("/v1/videos").raise_for_status().json()["videos"]
    response_bodies = {
        upload["id"]: post_json(f"/v1/videos/{upload['id']}/ask", question=QUESTIONS[0])
        for upload in uploads
        if upload["status"] == "ready"
    }
    hits = post_json("/v1/search", text=SEARCH_TEXTS[0], top=100)["hits"]
    return {
        "uploads": [select_keys(upload, UPLOAD_KEYS) for upload in uploads],
        "answers": {
            upload_id: describe_answer(body["answer"], body["evidence"])
            for upload_id, body in response_bodies.items()
        },
        "hits": [select_keys(hit, HIT_KEYS) for hit in hits],
    }


def describe_answer(text, evidence):
    return {"answer": text, "evidence": [select_keys(frame, EVIDENCE_KEYS) for frame in evidence]}


def select_keys(values, keys):
    """Return only `keys` of `values`, because later releases may add keys."""
    return {key: values[key] for key in keys}


def load_run_recipe(shipped_recipe, root, *overrides):
    """Load `shipped_recipe` with the overrides of its recorded runs, followed by `overrides`."""
    model_overrides = {
        "sevit-laptop": [
            f"model.generator={root}/pretrained/blip",
            f"model.retriever={root}/pretrained/clip",
            "epochs=2",
            "optimizer.learning_rate=5e-3",
        ],
        "violet-tiny": [
            "model.backbone={width: 4, depths: [1, 1, 1, 1], head_width: 4}",
            "model.backbone_init=random",
            f"model.text_init={root}/pretrained/bert",
            f"model.shortlist_encoder={root}/pretrained/clip",
            "model.side=32",
            "model.max_output_tokens=6",
        ],
    }
    run_overrides = [f"store={root}/store", "batch_size=4", "workers=1", "checkpoint_steps=1"]
    return load_recipe(
        shipped_recipe, [*run_overrides, *model_overrides[shipped_recipe], *overrides]
    )
