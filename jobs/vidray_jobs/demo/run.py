"""The demo's stages, which use only the public Python API."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from vidray.errors import DatasetError
from vidray.inference.answerer import Answerer
from vidray.retrieval.frame_index import Hit
from vidray.runtime.home import get_home_directory
from vidray.runtime.progress import console
from vidray.schema import Evidence
from vidray_jobs.demo.labels import Row, label_directory, read_sample_rows
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.evaluate import evaluate
from vidray_pipelines.index.build import index
from vidray_pipelines.index.search import search
from vidray_pipelines.ingest import ingest
from vidray_pipelines.tracking import get_tracking_uri
from vidray_pipelines.train.run import train

FRAME_COUNT = 3
RECIPE_OVERRIDES = ["name=demo", "epochs=3", "batch_size=8", f"model.train_k={FRAME_COUNT}"]


@dataclass(frozen=True)
class DemoAnswer:
    video: str
    question: str
    answer: str
    evidence: list[Evidence]
    picture: str


@dataclass(frozen=True)
class DemoResult:
    store: str
    model: str
    metrics: dict[str, float]
    query: str
    hits: list[Hit]
    answers: list[DemoAnswer]
    mlflow: str


def demo(directory: str | Path | None = None) -> DemoResult:
    """Ingest, index, search, evaluate, fine-tune and ask, on `directory` or the sample clips."""
    manifest_rows = (
        read_sample_rows()
        if directory is None
        else label_directory(Path(directory).expanduser().resolve())
    )
    manifest_text = "".join(f"{json.dumps(row)}\n" for row in manifest_rows)
    output_directory = get_home_directory(
        "demo", hashlib.sha256(manifest_text.encode()).hexdigest()[:8]
    )
    manifest_path, store_location = (
        output_directory / "manifest.jsonl",
        str(output_directory / "store"),
    )
    manifest_path.write_text(manifest_text)

    console.print("1/5 Ingesting and indexing the clips")
    if rejected_clips := ingest(manifest_path, store_location).rejected:
        raise DatasetError(
            f"The demo cannot read {rejected_clips[0].id}: {rejected_clips[0].reason}"
        )
    index(store_location)
    query = next(row["caption"] for row in manifest_rows if row.get("caption"))
    hits = search(store_location, query, top=3)
    console.print("2/5 Evaluating the pretrained models")
    metrics = {
        "retrieval R@1": evaluate(store_location, "retrieval").metrics["r1"],
        "accuracy, pretrained": evaluate(store_location, "qa", k=FRAME_COUNT).metrics["accuracy"],
    }
    console.print("3/5 Fine-tuning")
    overrides = [f"store={store_location}", *RECIPE_OVERRIDES, f"model.test_k={FRAME_COUNT}"]
    tuned_model = train(load_recipe("sevit-laptop", overrides)).model
    console.print("4/5 Evaluating the fine-tuned model")
    metrics["accuracy, fine-tuned"] = evaluate(store_location, "qa", model=tuned_model).metrics[
        "accuracy"
    ]
    console.print("5/5 Asking")
    return DemoResult(
        store_location,
        tuned_model,
        metrics,
        query,
        hits,
        _answer_test_questions(tuned_model, manifest_rows, output_directory),
        get_tracking_uri(),
    )


def _answer_test_questions(model: str, rows: list[Row], output_directory: Path) -> list[DemoAnswer]:
    """Answer each video's first test question in `rows`; save evidence to `output_directory`."""
    questions_by_video: dict[str, str] = {}
    for row in rows:
        if row["split"] == "test" and row.get("question"):
            questions_by_video.setdefault(row["video"], row["question"])
    answerer, demo_answers = Answerer(model), []
    for answer_number, (video_path, question) in enumerate(questions_by_video.items(), start=1):
        image_path = output_directory / f"answer-{answer_number}.png"
        answer = answerer.ask(video_path, question, evidence_image=image_path)
        demo_answers.append(
            DemoAnswer(video_path, question, answer.text, answer.evidence, str(image_path))
        )
    return demo_answers
