"""The commands `index` and `search`."""

from typing import Annotated, Any

import typer

from vidray.runtime.terminal import escape_control_characters
from vidray_jobs.commands.options import EncoderModel, ShortlistSize, StoreArgument, Workers
from vidray_jobs.output import JsonFlag, print_result, redirect_stdout_to_stderr, stdout

app = typer.Typer()


@app.command("index")
def run_index(
    store: StoreArgument,
    model: EncoderModel = None,
    workers: Workers = None,
    as_json: JsonFlag = False,
) -> None:
    """Embed a store's frames for retrieval. Frames that have vectors are skipped."""
    from vidray_pipelines.index.build import index

    with redirect_stdout_to_stderr():
        result = index(store, model=model, workers=workers)
    print_result(
        result,
        as_json,
        lambda index_report: stdout.print(
            f"{index_report.frames} frames indexed, {index_report.embedded} of them new."
        ),
    )


@app.command("search")
def run_search(
    store: StoreArgument,
    text: Annotated[str, typer.Argument(help="A description of the moment.")],
    top: Annotated[int, typer.Option(help="The number of clips to list.")] = 10,
    model: EncoderModel = None,
    shortlist: ShortlistSize = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the moments that match a description, one per clip."""
    from vidray_pipelines.index.search import search

    with redirect_stdout_to_stderr():
        hits = search(store, text, top=top, model=model, shortlist=shortlist)
    print_result({"hits": hits}, as_json, print_hits)


def print_hits(result: dict[str, Any]) -> None:
    """Print the score, time and clip id of each of `result["hits"]`."""
    from vidray.visualization.evidence_image import format_timestamp

    for hit in result["hits"]:
        clip_id = escape_control_characters(hit.clip)
        stdout.print(f"{hit.score:.3f}  {format_timestamp(hit.seconds):>7}  {clip_id}")
