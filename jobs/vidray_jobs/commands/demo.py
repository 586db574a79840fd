"""The command `demo`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vidray_jobs.commands.index import print_hits
from vidray_jobs.output import (
    JsonFlag,
    print_metrics,
    print_result,
    redirect_stdout_to_stderr,
    stdout,
)

app = typer.Typer()


@app.command("demo")
def run_demo(
    directory: Annotated[
        Path | None,
        typer.Argument(help="A directory of short videos.", show_default="sample clips"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run everything on a few real clips: ingest, index, fine-tune, evaluate and ask."""
    from vidray_jobs.demo.run import demo

    with redirect_stdout_to_stderr():
        result = demo(directory)
    print_result(result, as_json, _print_demo_result)


def _print_demo_result(result: Any) -> None:
    from vidray.visualization.evidence_image import format_evidence

    stdout.print_lines("", f"Search: {result.query}", style="bold")
    print_hits({"hits": result.hits})
    for demo_answer in result.answers:
        stdout.print_lines(
            "", f"{Path(demo_answer.video).name}: {demo_answer.question}", style="bold"
        )
        stdout.print(f"  {demo_answer.answer}", style="bold green")
        for line in (*map(format_evidence, demo_answer.evidence), demo_answer.picture):
            stdout.print(f"    {line}")
    stdout.print_lines("", "Scores on a few model-labelled samples (no benchmark)", style="bold")
    print_metrics(result.metrics)
    stdout.print_lines("", f"Store: {result.store}", f"Model: {result.model}")
    if result.mlflow.startswith("http"):
        stdout.print(f"MLflow: {result.mlflow}")
    else:
        mlflow_path = str(Path(sys.executable).with_name("mlflow"))
        command = shlex.join([mlflow_path, "ui", "--backend-store-uri", result.mlflow])
        stdout.print_lines(f"MLflow: run {command}", "        and open http://127.0.0.1:5000")
