"""Measures the data wait time of training steps, and the collation throughput of one core."""

import os
import time

import numpy as np
from commands import run_vidray
from timing import Result, format_duration, time_interleaved

from vidray.schema import convert_table_to_samples
from vidray.tasks import get_task_class
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.tracking import get_tracking_uri

MAX_WAIT_FRACTION = 0.05
CLIP_COUNT = 32
COLLATED_RECIPES = ("sevit-laptop", "violet-pretrain", "violet-tiny")


def ensure_recipe_store(recipe_name, inputs):
    is_qa = load_recipe(recipe_name, ["store=unused"]).task == "qa"
    return inputs.ensure_store(
        "questions" if is_qa else "captions", inputs.scale_input_size(CLIP_COUNT, 4), "train"
    )


def measure_collation(recipe_name, inputs):
    store = ensure_recipe_store(recipe_name, inputs)
    recipe = load_recipe(recipe_name, [f"store={store.location}"])
    task = get_task_class(recipe.task)(store, "train", recipe.model)
    # Keep one sample per clip, since a batch from a large store rarely contains a clip twice.
    samples = list(
        {sample.clip: sample for sample in convert_table_to_samples(task.load_samples())}.values()
    )
    task.collate_batch(samples, seed=0)
    collation_calls = {"vidray": lambda: len(task.collate_batch(samples, seed=1).samples)}
    [timing] = time_interleaved(
        collation_calls, inputs.get_repeat_count(3), clock=time.process_time
    ).values()
    return Result(
        f"Task.collate, {recipe_name}",
        f"{timing.first_output / timing.median_seconds:,.0f} clips/s per core",
        note="JPEGs are decoded in the step" if recipe.model.family == "sevit" else "",
        runs={"vidray": timing.run_seconds},
    )


def measure_data_wait(inputs):
    from mlflow import MlflowClient

    recipe_name, *overrides = inputs.options.fed_recipe
    store, step_count, home_directory = (
        ensure_recipe_store(recipe_name, inputs),
        inputs.scale_input_size(20, minimum=3),
        inputs.reset_home(),
    )
    settings = [f"store={store.location}", f"max_steps={step_count}", *overrides]
    run_id = run_vidray("train", recipe_name, *settings, home=home_directory)["run_id"]
    os.environ["VIDRAY_HOME"] = str(home_directory)
    mlflow_client = MlflowClient(get_tracking_uri())

    def read_metric_history(metric_name):
        metric_points = sorted(
            mlflow_client.get_metric_history(run_id, metric_name), key=lambda point: point.step
        )
        return [point.value for point in metric_points]

    wait_seconds, step_seconds = (
        read_metric_history("data_wait_seconds"),
        read_metric_history("step_seconds"),
    )
    # The first step waits for the loaders to start, which a real run amortises over an epoch.
    wait_fraction = sum(wait_seconds[1:]) / sum(step_seconds[1:])
    return Result(
        f"Training input, {recipe_name}, steps 2 to {len(step_seconds)}",
        f"{wait_fraction:.1%} waiting",
        f"the step: {format_duration(np.median(step_seconds[1:]))}",
        target=f"under {MAX_WAIT_FRACTION:.0%}",
        meets_target=wait_fraction < MAX_WAIT_FRACTION,
        note=f"the first step waited {format_duration(wait_seconds[0])}; "
        f"with it, {sum(wait_seconds) / sum(step_seconds):.1%}",
        runs={"data_wait_seconds": wait_seconds, "step_seconds": step_seconds},
    )


def measure_row(inputs):
    for recipe_name in COLLATED_RECIPES:
        yield measure_collation(recipe_name, inputs)
    yield measure_data_wait(inputs)
