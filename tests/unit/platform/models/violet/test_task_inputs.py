"""The samples and texts that the pre-training and retrieval tasks pass to VIOLETv2."""

from itertools import permutations

import pytest

from support.stores import make_store, write_color_video
from support.violet import create_tiny_violet_config
from vidray.models.config import TextReport
from vidray.schema import Sample, convert_table_to_samples
from vidray.tasks import get_task_class

SENTENCES = ["red", "a green screen", "blue"]


@pytest.fixture(scope="module")
def paragraph_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paragraphs")
    text = " ".join(SENTENCES)
    samples = [
        Sample("split", "clip", "caption", "train", text, SENTENCES, benchmark="didemo"),
        Sample("unsplit", "clip", "caption", "train", text, benchmark="didemo"),
    ]
    video_paths = {"clip": write_color_video(directory / "clip.mp4", "r")}
    return make_store(directory / "store", video_paths, samples)


@pytest.mark.parametrize("task_name", ["pretrain", "retrieval"])
def test_task_check_texts_reports_overlong_captions(paragraph_store, bert_directory, task_name):
    samples = [
        Sample("id", "clip", "caption", "train", "red " * token_count)
        for token_count in (8, 9, 511)
    ]

    def check_texts(**overrides):
        task = get_task_class(task_name)(
            paragraph_store, "train", create_tiny_violet_config(bert_directory, **overrides)
        )
        return task.check_texts(samples, is_training=True)

    assert list(check_texts().errors) == [2]
    assert check_texts().truncated_prompt_count == 0
    assert check_texts(max_input_tokens=10) == TextReport(truncated_prompt_count=2)


def test_didemo_training_draws_every_ordered_subset_of_sentences(paragraph_store, bert_directory):
    config = create_tiny_violet_config(bert_directory, side=32, frames=1)
    task = get_task_class("retrieval")(paragraph_store, "train", config)
    split_sample, unsplit_sample = convert_table_to_samples(task.select_examples())
    samples = [unsplit_sample, *[split_sample] * 120]
    batch = task.collate_batch(samples, seed=0)
    expected = {" ".join(order) for size in (1, 2, 3) for order in permutations(SENTENCES, size)}
    assert {sample.text for sample in batch.samples[1:]} == expected
    assert batch.samples[0] == unsplit_sample
    assert task.collate_batch(samples, seed=0).samples == batch.samples
    assert task.collate_batch([split_sample]).samples == [split_sample]
