"""Building the rows of an MLflow table of sample predictions and their frames."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vidray.schema import View
from vidray.store import Store
from vidray.tasks import Prediction

PREDICTION_TABLE_PATH = "sample-predictions.json"
MAX_ROW_COUNT = 8
MAX_FRAMES_PER_ROW = 5
THUMBNAIL_PIXELS = 160


def select_table_predictions(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Select up to `MAX_ROW_COUNT` evenly spaced `predictions`, the same samples in each epoch."""
    sampled_predictions = predictions[:: max(1, len(predictions) // MAX_ROW_COUNT)][:MAX_ROW_COUNT]
    return [prediction for prediction in sampled_predictions if "prediction" in prediction]


def build_table_rows(
    predictions: Sequence[Prediction], store: Store, view: View, step: int = 0
) -> list[dict[str, Any]]:
    """Return one row per item of `predictions`. Its `frames` cell is a PIL image."""
    return [
        {
            "step": step,
            "id": prediction["id"],
            "text": prediction["text"],
            "expected": " | ".join(prediction.get("answers") or [prediction["clip"]]),
            "prediction": prediction["prediction"],
            "frames": _render_thumbnails(_read_jpegs(prediction, store, view)),
        }
        for prediction in predictions
    ]


def _read_jpegs(prediction: Prediction, store: Store, view: View) -> Sequence[bytes]:
    """Read `prediction`'s evidence frames or, for retrieval, frames of its top-ranked clip."""
    if "evidence" not in prediction:
        frame_count = store.frame_count(prediction["prediction"], view)
        frame_indices = np.unique(np.linspace(0, frame_count - 1, MAX_FRAMES_PER_ROW).astype(int))
        return store.frames(prediction["prediction"], view, frame_indices.tolist()).jpegs
    frames = store.frames(prediction["clip"], view)
    evidence = prediction["evidence"][:MAX_FRAMES_PER_ROW]
    timestamps = np.array(frames.seconds)
    nearest_indices = (abs(timestamps - frame["seconds"]).argmin() for frame in evidence)
    return [frames.jpegs[index] for index in sorted(nearest_indices)]


def _render_thumbnails(jpegs: Sequence[bytes]) -> Image.Image:
    image = Image.new("RGB", (THUMBNAIL_PIXELS * max(1, len(jpegs)), THUMBNAIL_PIXELS), "white")
    for index, jpeg in enumerate(jpegs):
        thumbnail = ImageOps.contain(Image.open(io.BytesIO(jpeg)), (THUMBNAIL_PIXELS,) * 2)
        image.paste(thumbnail, (THUMBNAIL_PIXELS * index, 0))
    return image
