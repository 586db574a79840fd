"""Rejecting evaluation samples that duplicate a training sample."""

from dataclasses import replace

import pytest

from support.labelled_stores import QUESTION, build_question, write_store
from vidray.errors import DatasetError
from vidray.models.sevit.config import SevitConfig
from vidray.tasks import get_task_class
from vidray_pipelines.evaluate import evaluate, require_held_out_split


def test_evaluate_rejects_renamed_copy_of_training_sample(tmp_path, sevit_export):
    write_store(tmp_path, [build_question("rg", "train")])
    duplicate_sample = build_question(
        "rg_copy", "test", " What  colour is the VIDEO ", answer="green"
    )
    store = write_store(tmp_path, [duplicate_sample, build_question("gb", "test")], source="second")
    with pytest.raises(DatasetError, match=r"(?s)^1 of .*test-rg_copy: the same as train-rg in"):
        evaluate(store.location, "qa", model=sevit_export)


@pytest.mark.parametrize(
    ("training_fields", "scored_fields", "split"),
    [
        ({}, {"text": "who is it?"}, "test"),
        ({}, {"clip": "rgb"}, "test"),
        ({"options": ["red", "green"]}, {"options": ["red", "blue"]}, "test"),
        ({"benchmark": "msvd-qa"}, {"benchmark": "msvd-qa"}, "test"),
        ({}, {}, "train"),
    ],
)
def test_held_out_check_accepts_other_samples_benchmarks_and_the_training_split(
    tmp_path, training_fields, scored_fields, split
):
    samples = [
        replace(build_question("rg", "train", QUESTION), **training_fields),
        replace(build_question("rg", "test", QUESTION), **scored_fields),
    ]
    task = get_task_class("qa")(write_store(tmp_path, samples), split, SevitConfig())
    require_held_out_split(task)
    assert len(task.load_samples()) == 1
