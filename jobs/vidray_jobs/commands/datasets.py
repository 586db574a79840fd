"""The commands `datasets` and `score`."""

from typing import TYPE_CHECKING, Annotated

import typer

from vidray.datasets.catalog import Dataset, list_datasets
from vidray.errors import DatasetError
from vidray_jobs.output import JsonFlag, print_result, stdout

if TYPE_CHECKING:
    from vidray.metrics.grading import Grade

app = typer.Typer()

_INFERRED_DEFAULT = "inferred from the predictions' ids"


@app.command("datasets")
def run_datasets(as_json: JsonFlag = False) -> None:
    """List the benchmarks that `ingest --dataset` reads, with the files that each expects."""
    print_result({"datasets": list_datasets()}, as_json, _print_datasets)


@app.command("score")
def run_score(
    predictions: Annotated[
        str, typer.Argument(help="Saved by `evaluate`, or in a benchmark's own format.")
    ],
    store: Annotated[
        str | None, typer.Argument(help="The store or manifest with the reference answers.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(help="Score against this dataset's official files instead.")
    ] = None,
    annotations: Annotated[str | None, typer.Option(help="The directory of those files.")] = None,
    task: Annotated[
        str | None,
        typer.Option(help="qa, choice, caption or retrieval.", show_default=_INFERRED_DEFAULT),
    ] = None,
    split: Annotated[str | None, typer.Option(show_default=_INFERRED_DEFAULT)] = None,
    benchmark: Annotated[str | None, typer.Option(show_default=_INFERRED_DEFAULT)] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Skip the items that have no prediction.")
    ] = False,
    meteor: Annotated[
        bool, typer.Option("--meteor", help="Add METEOR to the scores of captions.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Grade a predictions file."""
    from vidray.metrics.grading import grade

    labels_location = store or annotations
    if not labels_location or (annotations and (store or not dataset)):
        raise DatasetError(
            "No reference answers were given. Pass a store or manifest after the predictions, "
            "or --dataset NAME --annotations DIR."
        )
    result = grade(
        predictions,
        labels_location,
        dataset=dataset,
        task=task,
        split=split,
        benchmark=benchmark,
        partial=partial,
        meteor=meteor,
    )
    print_result(result, as_json, _print_grade)


def _print_datasets(result: dict[str, list[Dataset]]) -> None:
    for dataset in result["datasets"]:
        stdout.print(dataset.name, style="bold")
        stdout.print(f"  {'videos':<17}{dataset.videos}")
        for benchmark in dataset.benchmarks:
            requirement_text = f" (needs {benchmark.needs})" if benchmark.needs else ""
            stdout.print(f"  {benchmark.name:<17}{', '.join(benchmark.files)}{requirement_text}")
    stdout.print_lines("", "vidray ingest VIDEOS STORE --dataset NAME --annotations DIR")


def _print_grade(result: "Grade") -> None:
    title = f"{result.benchmark} {result.task}, {result.split} split: {result.count:,} scored"
    stdout.print(title.strip(), style="bold")
    name_width = max(map(len, result.metrics))
    for name, value in result.metrics.items():
        stdout.print(f"  {name:<{name_width}}  {value:6.2f}")
    if result.missing:
        stdout.print(f"Left out: {result.missing:,} items that have no prediction.")
    if result.unmatched:
        stdout.print(f"Left out: {result.unmatched:,} predictions for other or unknown ids.")
