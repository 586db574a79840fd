"""The commands `evaluate` and `compare`."""

from typing import Annotated, Any

import typer

from vidray.tasks import TASKS
from vidray_jobs.commands.options import (
    FrameCount,
    Fusion,
    Model,
    Selector,
    ShortlistSize,
    StoreArgument,
    Workers,
)
from vidray_jobs.output import (
    JsonFlag,
    print_metrics,
    print_result,
    redirect_stdout_to_stderr,
    stdout,
)

app = typer.Typer()

SCORED_TASKS = [name for name, entry in TASKS.items() if not entry.evaluation_task]

Split = Annotated[str, typer.Option(help="The split to score.")]
Benchmark = Annotated[
    str | None, typer.Option(help="Required if the store has several benchmarks.")
]
Limit = Annotated[int | None, typer.Option(help="The size of a seeded sample.", show_default="all")]


@app.command("evaluate")
def run_evaluate(
    store: StoreArgument,
    task: Annotated[str, typer.Option(help=f"One of {', '.join(SCORED_TASKS)}.")],
    split: Split = "test",
    model: Model = None,
    selector: Selector = None,
    k: FrameCount = None,
    fusion: Fusion = None,
    shortlist: ShortlistSize = None,
    average_clips: Annotated[
        bool | None,
        typer.Option(help="Average VIOLETv2's scores over strided clips.", show_default="off"),
    ] = None,
    benchmark: Benchmark = None,
    limit: Limit = None,
    workers: Workers = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on a split of a store, and save its predictions."""
    from vidray_pipelines.evaluate import evaluate

    with redirect_stdout_to_stderr():
        result = evaluate(
            store,
            task,
            split=split,
            model=model,
            selector=selector,
            k=k,
            fusion=fusion,
            shortlist=shortlist,
            average_clips=average_clips,
            benchmark=benchmark,
            limit=limit,
            workers=workers,
        )
    print_result(result, as_json, _print_evaluation)


@app.command("compare")
def run_compare(
    store: StoreArgument,
    task: Annotated[str, typer.Option(help="A task of questions, such as choice.")] = "qa",
    split: Split = "test",
    model: Model = None,
    k: Annotated[int, typer.Option("-k", help="The number of frames per question.")] = 5,
    fusion: Fusion = None,
    benchmark: Benchmark = None,
    limit: Limit = None,
    workers: Workers = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare accuracy with no video, with uniform frames and with each selector."""
    from vidray_pipelines.compare.run import compare

    with redirect_stdout_to_stderr():
        result = compare(
            store,
            task=task,
            split=split,
            model=model,
            k=k,
            fusion=fusion,
            benchmark=benchmark,
            limit=limit,
            workers=workers,
        )
    print_result(result, as_json, _print_comparison)


def _print_comparison(result: Any) -> None:
    from vidray_pipelines.compare.report import format_markdown_table

    stdout.print_lines(f"{result.count} questions about {result.clips} clips, k={result.k}", "")
    stdout.print_lines(*format_markdown_table(result.results).split("\n"))
    stdout.print_lines("", f"Plot: {result.plot}", f"MLflow run: {result.run_id}")


def _print_evaluation(result: Any) -> None:
    print_metrics(result.metrics)
    if result.protocol:
        stdout.print(f"Scored by: {result.protocol}")
    stdout.print(f"{result.count} predictions saved in {result.predictions}")
