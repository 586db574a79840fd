"""Saving a split's predictions incrementally, and checking that they are complete."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pyarrow import fs

from vidray.runtime.home import get_home_directory
from vidray.runtime.progress import console
from vidray.schema import Sample
from vidray.storage.atomic_writes import create_write_error
from vidray.storage.streams import open_atomic_stream
from vidray.tasks import Prediction
from vidray_pipelines.tracking import Run
from vidray_pipelines.tracking.client import TrackingError


def order_predictions(
    samples: Sequence[Sample], predictions: Iterable[Prediction]
) -> list[Prediction]:
    """Return `predictions` in the order of `samples`. Raise if an id is missing or duplicated."""
    prediction_list = list(predictions)
    if Counter(prediction["id"] for prediction in prediction_list) != Counter(
        {sample.id for sample in samples}
    ):
        raise RuntimeError(
            f"{len(prediction_list)} predictions do not match the {len(samples)} samples."
        )
    predictions_by_id = {prediction["id"]: prediction for prediction in prediction_list}
    return [predictions_by_id[sample.id] for sample in samples]


class PredictionFile:
    """A JSON Lines file, appended after each batch so that predictions survive a failure."""

    def __init__(self, run_id: str, name: str) -> None:
        self.path = get_home_directory("runs", run_id) / f"{name}.jsonl"
        self.lines: dict[str, Prediction] = {}

    def append_predictions(self, predictions: Sequence[Prediction]) -> int:
        """Append `predictions`, skipping ids that a retry repeats. Return the number appended."""
        new_predictions = {
            prediction["id"]: prediction
            for prediction in predictions
            if prediction["id"] not in self.lines
        }
        try:
            with self.path.open("ab") as file:
                file.write(_encode_lines(new_predictions.values()))
        except OSError as error:
            raise create_write_error(str(self.path), error) from error
        self.lines |= new_predictions
        return len(new_predictions)

    def sort_lines(self, samples: Sequence[Sample]) -> list[Prediction]:
        """Rewrite the file in the order of `samples`, and return its lines."""
        predictions = order_predictions(samples, self.lines.values())
        with open_atomic_stream(fs.LocalFileSystem(), str(self.path)) as stream:
            stream.write(_encode_lines(predictions))
        return predictions


@contextmanager
def open_prediction_files(run: Run, names: Iterable[str]) -> Iterator[dict[str, PredictionFile]]:
    """Yield a file for each of `names`.

    If the block raises, log the non-empty files to `run` and print their paths.
    """
    prediction_files = {
        variant_name: PredictionFile(run.id, variant_name) for variant_name in names
    }
    try:
        yield prediction_files
    except BaseException:
        for prediction_file in prediction_files.values():
            if prediction_file.lines:
                console.print(
                    f"The {len(prediction_file.lines):,} finished predictions "
                    f"are in {prediction_file.path}"
                )
                with suppress(TrackingError):
                    run.log_file(prediction_file.path)
        raise


def _encode_lines(predictions: Iterable[Prediction]) -> bytes:
    return "".join(f"{json.dumps(prediction)}\n" for prediction in predictions).encode()
