"""The question tasks."""

import pytest

from support.stores import make_store, write_color_video
from vidray.models.interfaces import AnswerModel
from vidray.models.sevit.config import SevitConfig
from vidray.schema import Answer, Sample
from vidray.tasks import get_task_class

CONFIG = SevitConfig(selector="none")


class FrameCountModel(AnswerModel):
    """Answers with a capitalized sentence that contains `request.config.test_k`."""

    def generate_answers(self, requests, frame_source, crops=None):
        return [Answer(f"Dog{request.config.test_k}.", []) for request in requests]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_color_video(tmp_path_factory.mktemp("video") / "a.mp4", "r")


def create_task(directory, video_path, stored_split="test", split="test", benchmark=""):
    sample = Sample("q", "a", "qa", stored_split, "what?", ["dog"], benchmark=benchmark)
    store = make_store(directory / "store", {"a": video_path}, [sample])
    return get_task_class("qa")(store, split, CONFIG), sample


def predict_text(task, sample):
    return task.predict_batch(FrameCountModel(), task.collate_batch([sample]))[0]["prediction"]


@pytest.mark.parametrize(("split_alias", "split"), [("validation", "val"), ("Test", "test")])
def test_task_normalizes_split_name(tmp_path, video_path, split_alias, split):
    task, _ = create_task(tmp_path, video_path, split, split_alias)
    assert task.load_samples()["split"].to_pylist() == [split]


@pytest.mark.parametrize(
    ("benchmark", "expected_prediction"), [("msvd-qa", "dog10"), ("", "Dog10.")]
)
def test_prediction_is_normalized_only_for_benchmark(
    tmp_path, video_path, benchmark, expected_prediction
):
    assert (
        predict_text(*create_task(tmp_path, video_path, benchmark=benchmark)) == expected_prediction
    )


def test_config_variant_does_not_change_original_task(tmp_path, video_path):
    task, sample = create_task(tmp_path, video_path)
    assert predict_text(task.replace_config(CONFIG.apply_request_options(k=3)), sample) == "Dog3."
    assert predict_text(task, sample) == "Dog10."
