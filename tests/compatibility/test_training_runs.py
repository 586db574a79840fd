"""`train` resumes or reuses the runs that release 0.2.0 started from shipped recipes."""

import pytest
from mlflow import MlflowClient

from compatibility.comparison import approximate_floats
from compatibility.observations import load_run_recipe
from support.training_workers import train_in_process
from vidray_pipelines.tracking import get_tracking_uri
from vidray_pipelines.train.run import dry_run, train

pytestmark = pytest.mark.usefixtures("cluster")
SHIPPED_RECIPES = ["sevit-laptop", "violet-tiny"]


def get_metric_history(run_id, metric_name):
    metric_points = MlflowClient(get_tracking_uri()).get_metric_history(run_id, metric_name)
    return sorted((point.step, point.value) for point in metric_points)


@pytest.mark.parametrize("recipe_name", SHIPPED_RECIPES)
def test_dry_run_finds_interrupted_run(root, expected, recipe_name):
    work_summary = dry_run(load_run_recipe(recipe_name, root, f"name={recipe_name}-interrupted"))[
        "work"
    ]
    assert work_summary["resumes_at_step"] == expected["runs"][recipe_name]["interrupted_step"]


@pytest.mark.parametrize("recipe_name", SHIPPED_RECIPES)
def test_train_reuses_finished_run(root, expected, recipe_name):
    result = train(load_run_recipe(recipe_name, root), reuse=True)
    assert (result.reused, result.run_id) == (
        True,
        expected["runs"][recipe_name]["finished_run_id"],
    )


def test_train_finds_runs_in_moved_home_directory(moved_root, expected):
    recipe_name, expected_run = "sevit-laptop", expected["runs"]["sevit-laptop"]
    work_summary = dry_run(
        load_run_recipe(recipe_name, moved_root, f"name={recipe_name}-interrupted")
    )["work"]
    assert work_summary["resumes_at_step"] == expected_run["interrupted_step"]
    result = train(load_run_recipe(recipe_name, moved_root), reuse=True)
    assert result.run_id == expected_run["finished_run_id"]
    assert result.model.startswith(str(moved_root))


@pytest.mark.parametrize("recipe_name", SHIPPED_RECIPES)
def test_interrupted_run_resumes_with_losses_of_uninterrupted_run(root, expected, recipe_name):
    expected_run = expected["runs"][recipe_name]
    with train_in_process():
        result = train(load_run_recipe(recipe_name, root, f"name={recipe_name}-interrupted"))
    assert result.run_id == expected_run["interrupted_run_id"]
    start_steps = [step for step, _ in get_metric_history(result.run_id, "start/step")]
    assert start_steps == [0, expected_run["interrupted_step"]]
    losses = [loss for _, loss in get_metric_history(result.run_id, "loss")]
    assert losses == approximate_floats(expected_run["losses"])
    metrics = {key: result.metrics[key] for key in expected_run["metrics"]}
    assert metrics == approximate_floats(expected_run["metrics"])
