"""The commands `ask` and `caption`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import vidray
from vidray_jobs.commands.options import FrameCount, Fusion, Model, Selector
from vidray_jobs.output import JsonFlag, print_result, stdout

app = typer.Typer()

VideoArgument = Annotated[Path, typer.Argument(help="A local video or image.")]
EvidenceImage = Annotated[Path | None, typer.Option(help="Save the frames as an image.")]


@app.command("ask")
def run_ask(
    video: VideoArgument,
    question: Annotated[str, typer.Argument(help="The question, within quotes.")],
    model: Model = None,
    selector: Selector = None,
    k: FrameCount = None,
    fusion: Fusion = None,
    option: Annotated[list[str] | None, typer.Option(help="A possible answer; repeat it.")] = None,
    evidence_image: EvidenceImage = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a question about a video, and list the frames used as evidence."""
    answer = vidray.ask(
        video,
        question,
        model=_resolve_model(model),
        selector=selector,
        k=k,
        fusion=fusion,
        options=option or (),
        evidence_image=evidence_image,
    )
    print_result({"answer": answer.text, "evidence": answer.evidence}, as_json, _print_answer)


@app.command("caption")
def run_caption(
    video: VideoArgument,
    model: Model = None,
    selector: Selector = None,
    k: FrameCount = None,
    fusion: Fusion = None,
    evidence_image: EvidenceImage = None,
    as_json: JsonFlag = False,
) -> None:
    """Describe a video in a sentence."""
    answer = vidray.caption(
        video,
        model=_resolve_model(model),
        selector=selector,
        k=k,
        fusion=fusion,
        evidence_image=evidence_image,
    )
    print_result({"caption": answer.text, "evidence": answer.evidence}, as_json, _print_answer)


def _resolve_model(model: str | None) -> str | None:
    from vidray_pipelines.tracking import resolve_model

    return resolve_model(model)


def _print_answer(result: dict[str, Any]) -> None:
    from vidray.visualization.evidence_image import format_evidence

    text, evidence = result.values()
    stdout.print_lines(*text.expandtabs().split("\n"), style="bold")
    for frame in evidence:
        stdout.print(f"  {format_evidence(frame)}")
