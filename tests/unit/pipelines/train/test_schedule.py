import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vidray_pipelines.train.recipe import Recipe
from vidray_pipelines.train.schedule import IMAGES_PER_VIDEO, SampleSource, Schedule


def create_schedule(sample_count, worker_count=1, **settings):
    recipe = Recipe(name="test", store="unused", **settings)
    micro_batch_size = recipe.micro_batch_size or recipe.batch_size
    return Schedule(recipe, [SampleSource(sample_count)], worker_count, micro_batch_size)


def list_batches_by_rank(schedule):
    return [list(schedule.iter_micro_batches(0, rank)) for rank in range(schedule.worker_count)]


def list_weighted_rows(micro_batches):
    return sorted(row for batch in micro_batches if batch.weight for row in batch.row_indices)


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 9), st.none() | st.integers(1, 5))
def test_epoch_weights_each_sample_once(sample_count, worker_count, batch_size, micro_batch_size):
    schedule = create_schedule(
        sample_count, worker_count, batch_size=batch_size, micro_batch_size=micro_batch_size
    )
    batches_by_rank = list_batches_by_rank(schedule)
    assert set(map(len, batches_by_rank)) == {
        schedule.steps_per_epoch * schedule.accumulation_steps
    }
    micro_batches = [batch for batches in batches_by_rank for batch in batches]
    assert all(len(batch.row_indices) for batch in micro_batches)
    assert list_weighted_rows(micro_batches) == list(range(sample_count))
    assert sum(batch.weight for batch in micro_batches) == pytest.approx(schedule.steps_per_epoch)


def test_epochs_are_shuffled_independently_and_limited_by_max_steps():
    schedule = create_schedule(20, batch_size=4, max_steps=7)
    first_epoch, second_epoch = (
        [batch.row_indices.tolist() for batch in schedule.iter_micro_batches(epoch, 0)]
        for epoch in range(2)
    )
    assert (schedule.epoch_count, len(first_epoch), len(second_epoch)) == (2, 5, 2)
    assert first_epoch[:2] != second_epoch


def test_learning_rate_warms_up_and_decays_linearly():
    schedule = create_schedule(10, batch_size=1, epochs=1, optimizer={"warmup": 0.2})
    expected_factors = [0.5, 1, *(i / 8 for i in range(8, 0, -1))]
    assert [schedule.compute_lr_factor(step) for step in range(10)] == pytest.approx(
        expected_factors
    )


def test_anneal_factor_is_zero_in_last_epoch():
    assert [create_schedule(10).compute_anneal_factor(epoch) for epoch in range(5)] == [
        1,
        0.75,
        0.5,
        0.25,
        0,
    ]
    assert create_schedule(10, epochs=1).compute_anneal_factor(0) == 0


@given(st.integers(0, 40), st.integers(1, 90), st.integers(1, 3), st.integers(1, 5))
def test_step_reads_same_source_on_all_ranks(
    video_count, image_count, rank_count, micro_batch_size
):
    batch_size = micro_batch_size * rank_count
    recipe = Recipe(name="test", store="unused", batch_size=batch_size)
    sources = [SampleSource(video_count), SampleSource(image_count, task_index=1, is_images=True)]
    schedule = Schedule(recipe, sources, rank_count, micro_batch_size)
    batches_by_step = list(zip(*list_batches_by_rank(schedule), strict=True))
    image_step_count = math.ceil(image_count / (IMAGES_PER_VIDEO * batch_size))
    assert len(batches_by_step) == math.ceil(video_count / batch_size) + image_step_count
    for step_batches in batches_by_step:
        [task_index] = {batch.task_index for batch in step_batches}
        assert {int(row >= video_count) for batch in step_batches for row in batch.row_indices} == {
            task_index
        }
    row_indices = list_weighted_rows(
        batch for step_batches in batches_by_step for batch in step_batches
    )
    assert row_indices == list(range(video_count + image_count))
