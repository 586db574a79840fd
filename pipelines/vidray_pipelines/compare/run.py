"""`compare`: score every frame selector on the same questions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from vidray.errors import VidrayError
from vidray.metrics import answer_credit
from vidray.metrics.intervals import estimate_mean_and_gain
from vidray.retrieval.selectors import NO_VIDEO, SELECTORS
from vidray.runtime.home import get_home_directory
from vidray.runtime.progress import console
from vidray.schema import Sample, convert_table_to_samples
from vidray.tasks import TASKS, get_task_class
from vidray.tasks.questions import QuestionTask
from vidray_pipelines.compare.latency import measure_latencies
from vidray_pipelines.compare.report import SelectorResult, format_markdown_table, save_plot
from vidray_pipelines.evaluate import build_run_parameters, create_task
from vidray_pipelines.predict.predictions import PredictionFile, open_prediction_files
from vidray_pipelines.predict.run import open_predictor
from vidray_pipelines.predict.sample_failures import (
    FAILED_COUNT_METRIC,
    collect_failures,
    describe_failures,
    score_predictions,
)
from vidray_pipelines.tracking import Run, start_run

BASELINE_SELECTOR = "uniform"
LENGTH_METRIC_PREFIX = "accuracy/length/"


@dataclass(frozen=True)
class Comparison:
    """Each selector's result on `count` questions about `clips` clips. `plot` is a PNG's path."""

    count: int
    clips: int
    k: int
    results: list[SelectorResult]
    plot: str
    run_id: str


def compare(
    store: str | Path,
    *,
    task: str = "qa",
    split: str = "test",
    model: str | Path | None = None,
    k: int = 5,
    fusion: str | None = None,
    benchmark: str | None = None,
    limit: int | None = None,
    workers: int | None = None,
) -> Comparison:
    """Score `model` without video, and with `k` frames from each selector."""
    question_tasks = [name for name in TASKS if issubclass(get_task_class(name), QuestionTask)]
    if task not in question_tasks:
        raise VidrayError(
            f"compare scores questions, so the task is {' or '.join(question_tasks)}, not {task!r}."
        )
    request_options = {"k": k, "fusion": fusion}
    split_task = create_task(store, task, split, benchmark, model, limit, workers, request_options)
    if split_task.config.retriever is None:
        raise VidrayError(f"compare needs a model with a frame retriever, and {model} has none.")
    task_variants = {
        selector: split_task.replace_config(split_task.config.with_overrides(selector=selector))
        for selector in (NO_VIDEO, *SELECTORS)
    }
    examples = split_task.select_examples(limit)
    samples = convert_table_to_samples(examples)
    with start_run(f"compare-{task}", build_run_parameters(split_task, len(samples))) as run:
        with (
            open_prediction_files(run, task_variants) as prediction_files,
            open_predictor(split_task, task_variants, len(samples), workers) as predictor,
        ):
            predictions = predictor.predict_examples(examples, prediction_files)
            metrics = {
                selector: score_predictions(split_task, samples, selector_predictions)
                for selector, selector_predictions in predictions.items()
            }
            failed_ids = set().union(*map(collect_failures, predictions.values()))
            latencies = measure_latencies(predictor, failed_ids)
        results = _build_results(samples, prediction_files, metrics, latencies)
        plot_path = get_home_directory("runs", run.id) / "comparison.png"
        save_plot(results, plot_path)
        run.log_file(plot_path)
        _log_results(run, results)
    clip_count = len({sample.clip for sample in samples})
    return Comparison(len(samples), clip_count, k, results, str(plot_path), run.id)


def _build_results(
    samples: Sequence[Sample],
    prediction_files: Mapping[str, PredictionFile],
    metrics: Mapping[str, Mapping[str, float]],
    latencies: Mapping[str, float | None],
) -> list[SelectorResult]:
    sample_scores = {
        selector: [
            answer_credit(sample, prediction_file.lines[sample.id]["prediction"])
            for sample in samples
        ]
        for selector, prediction_file in prediction_files.items()
    }
    clip_ids = [sample.clip for sample in samples]
    baseline_scores = sample_scores[BASELINE_SELECTOR]
    results = []
    for selector, prediction_file in prediction_files.items():
        accuracy_by_length = {
            metric_name.removeprefix(LENGTH_METRIC_PREFIX): value
            for metric_name, value in metrics[selector].items()
            if metric_name.startswith(LENGTH_METRIC_PREFIX)
        }
        accuracy, gain = estimate_mean_and_gain(sample_scores[selector], baseline_scores, clip_ids)
        failures = collect_failures([prediction_file.lines[sample.id] for sample in samples])
        results.append(
            SelectorResult(
                selector,
                accuracy,
                gain,
                accuracy_by_length,
                latencies[selector],
                str(prediction_file.path),
                failures,
            )
        )
    return results


def _log_results(run: Run, results: Sequence[SelectorResult]) -> None:
    run.log_text(format_markdown_table(results), "comparison.md")
    run.log_text(json.dumps([asdict(result) for result in results]), "comparison.json")
    run.log_metrics({f"accuracy/{result.selector}": result.accuracy.value for result in results})
    for result in results:
        if result.failures:
            console.print_lines(*describe_failures(result.failures, f"With {result.selector}, "))
            run.log_metrics({f"{FAILED_COUNT_METRIC}/{result.selector}": len(result.failures)})
