"""The commands `ingest` and `inspect`."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vidray.errors import VidrayError
from vidray.frames.limits import DECODE_TIMEOUT_SECONDS
from vidray.runtime.home import get_home_directory
from vidray.runtime.limits import MAX_FILE_MEGABYTES, validate_positive_number
from vidray.runtime.terminal import escape_control_characters
from vidray.schema import FrameSettings
from vidray_jobs.commands.options import StoreArgument
from vidray_jobs.output import JsonFlag, print_result, redirect_stdout_to_stderr, stdout
from vidray_pipelines.ingest.options import DownloadPolicy

if TYPE_CHECKING:
    from vidray_pipelines.ingest import IngestReport

app = typer.Typer()

MEGABYTE = 2**20
MAX_PRINTED_REJECTS = 10
MANIFEST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")


def _create_frame_option(help_text: str, field_name: str) -> Any:
    return typer.Option(
        help=help_text,
        show_default=str(getattr(FrameSettings, field_name)),
        rich_help_panel="Frames (fixed when the store is created)",
    )


def _create_download_option(help_text: str, minimum: float | None = None) -> Any:
    return typer.Option(help=help_text, min=minimum, rich_help_panel="Downloads")


@app.command("ingest")
def run_ingest(
    source: Annotated[str, typer.Argument(help="A directory of videos, or a manifest.")],
    store: StoreArgument,
    dataset: Annotated[
        str | None, typer.Option(help="A benchmark that `vidray datasets` lists.")
    ] = None,
    annotations: Annotated[str | None, typer.Option(help="The benchmark's label files.")] = None,
    split: Annotated[
        str | None,
        typer.Option(help="The split of all samples.", show_default="from the file name"),
    ] = None,
    replace: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="A stored source whose labels this one replaces."),
    ] = None,
    add: Annotated[
        bool, typer.Option("--add", help="Keep the stored labels that conflict with these too.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the clips that the source no longer names.")
    ] = False,
    decoder: Annotated[str, typer.Option(help="pyav or decord.")] = "pyav",
    timeout: Annotated[
        float, typer.Option(help="The decoder's timeout, in seconds without progress.")
    ] = DECODE_TIMEOUT_SECONDS,
    retry_rejects: Annotated[
        bool, typer.Option("--retry-rejects", help="Try rejected clips again.")
    ] = False,
    count: Annotated[
        int | None, _create_frame_option("Frames per clip in the count view.", "count")
    ] = None,
    fps: Annotated[
        float | None, _create_frame_option("Frames per second in the fps view.", "fps")
    ] = None,
    short_side: Annotated[
        int | None, _create_frame_option("Pixels on a frame's short side.", "short_side")
    ] = None,
    quality: Annotated[int | None, _create_frame_option("JPEG quality.", "quality")] = None,
    allow_private: Annotated[
        bool, _create_download_option("Follow URLs to private addresses too.")
    ] = DownloadPolicy.allow_private,
    max_download_mb: Annotated[
        float, _create_download_option("The maximum size of a file.", 0)
    ] = DownloadPolicy.max_bytes // MEGABYTE,
    per_host: Annotated[
        int, _create_download_option("Simultaneous requests to one host.", 1)
    ] = DownloadPolicy.per_host,
    download_timeout: Annotated[
        float, _create_download_option("The read timeout, in seconds.", 0.01)
    ] = DownloadPolicy.timeout_seconds,
    download_retries: Annotated[
        int, _create_download_option("Retries after a transient failure.", 0)
    ] = DownloadPolicy.retries,
    as_json: JsonFlag = False,
) -> None:
    """Decode videos into a store. Run it again to resume, or to add new and changed files."""
    from vidray.store.writer import read_frame_settings
    from vidray_pipelines.ingest import ingest

    validate_positive_number("--max-download-mb", max_download_mb, MAX_FILE_MEGABYTES)
    frame_options: dict[str, Any] = {
        "count": count,
        "fps": fps,
        "short_side": short_side,
        "quality": quality,
    }
    overrides = {name: value for name, value in frame_options.items() if value is not None}
    with redirect_stdout_to_stderr():
        result = ingest(
            source,
            store,
            dataset=dataset,
            annotations=annotations,
            split=split,
            replace=replace,
            add=add,
            prune=prune,
            settings=dataclasses.replace(read_frame_settings(store), **overrides)
            if overrides
            else None,
            decoder=decoder,
            timeout_seconds=timeout,
            downloads=DownloadPolicy(
                allow_private=allow_private,
                max_bytes=int(max_download_mb * MEGABYTE),
                per_host=per_host,
                timeout_seconds=download_timeout,
                retries=download_retries,
            ),
            retry_rejects=retry_rejects,
        )
    print_result(result, as_json, _print_ingest_report)
    if result.mostly_failed:
        raise VidrayError(result.describe_failure())
    _raise_for_corrupt_clips(result.store, result.corrupt)


def _raise_for_corrupt_clips(store_location: str, clip_ids: list[str]) -> None:
    if clip_ids:
        raise VidrayError(
            f"The frames of {_format_clip_count(len(clip_ids))} in {store_location} are missing or "
            f"corrupt, such as {clip_ids[0]!r}. "
            f"Run: vidray verify {shlex.quote(store_location)} --repair"
        )


def _print_ingest_report(result: "IngestReport") -> None:
    processed_text = f"{result.processed:,} read in this run"
    stdout.print(f"{_format_clip_count(result.clips)} in {result.store} ({processed_text})")
    stdout.print(f"Samples: {_format_counts(result.samples)}")
    if result.ignored_files:
        suffix_counts = {name or "no suffix": count for name, count in result.ignored_files.items()}
        stdout.print(f"Ignored, being neither videos nor images: {_format_counts(suffix_counts)}")
    if not result.samples and not result.ignored_files.keys().isdisjoint(MANIFEST_SUFFIXES):
        stdout.print("If one of those holds labels, pass it as the source, not the directory.")
    for name in result.replaced:
        stdout.print(f"Replaced the source {escape_control_characters(name)}")
    if result.removed:
        stdout.print(
            f"Removed {_format_clip_count(result.removed)} that the source no longer gives"
        )
    if result.unlisted:
        stdout.print(
            f"Kept {_format_clip_count(result.unlisted)} that the source no longer gives; "
            "--prune removes them"
        )
    if result.kept:
        stdout.print(
            f"Kept the stored frames of {_format_clip_count(len(result.kept))} "
            "with unreadable files:"
        )
        for kept_clip in result.kept[:MAX_PRINTED_REJECTS]:
            _print_failure_reason(kept_clip.id, kept_clip.reason)
    if result.repaired:
        stdout.print(
            f"Decoded {_format_clip_count(result.repaired)} again, whose stored frames were corrupt"
        )
    if result.absent_files:
        stdout.print(f"Annotation files not found: {', '.join(result.absent_files)}")
    if result.rejected:
        samples_text = (
            f", with {result.rejected_samples:,} samples" if result.rejected_samples else ""
        )
        stdout.print(f"Rejected {_format_clip_count(len(result.rejected))}{samples_text}:")
        for reject in result.rejected[:MAX_PRINTED_REJECTS]:
            _print_failure_reason(reject.id, reject.reason)
        if len(result.rejected) > MAX_PRINTED_REJECTS:
            stdout.print("  ... `vidray inspect STORE --rejects` lists them all")


@app.command("inspect")
def run_inspect(
    store: StoreArgument,
    sheet: Annotated[
        Path | None, typer.Option(help="The contact sheet's path.", show_default="in VIDRAY_HOME")
    ] = None,
    clips: Annotated[int, typer.Option(help="Clips on the sheet.", min=0, max=200)] = 8,
    rejects: Annotated[bool, typer.Option("--rejects", help="List every reject.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a store's counts, durations and rejects, and draw a contact sheet."""
    from vidray.inspection import save_contact_sheet, summarise
    from vidray.store import Store

    opened_store = Store.open(store)
    result: dict[str, Any] = dataclasses.asdict(summarise(opened_store)) | {"contact_sheet": None}
    if clips and result["clips"] and not result["corrupt_clips"]:
        sheet = sheet or get_home_directory("sheets") / f"{opened_store.fingerprint}.jpg"
        save_contact_sheet(opened_store, sheet, clips)
        result["contact_sheet"] = str(sheet.absolute())
    if rejects:
        result["rejected"] = opened_store.rejects().to_pylist()
    print_result(result, as_json, _print_summary)
    _raise_for_corrupt_clips(result["store"], result["corrupt_clips"])


def _print_summary(summary: dict[str, Any]) -> None:
    duration_text = ", ".join(
        f"{name} {value:,.1f} s" for name, value in summary["seconds"].items()
    )
    benchmark_lines = [
        f"{name}: {_format_counts(split_counts)}"
        for name, split_counts in summary["benchmarks"].items()
    ]
    values_by_title = {
        "Store": summary["store"],
        "Sources": escape_control_characters(", ".join(summary["sources"])),
        "Settings": _format_counts(summary["settings"]),
        "Clips": f"{summary['clips']:,} ({summary['images']:,} images)",
        "Duration": duration_text or "no videos",
        "Frames": _format_counts(summary["frames"]),
        "Samples": _format_counts(summary["samples"]),
        "Kinds": _format_counts(summary["kinds"]),
        "Labels": benchmark_lines or "none",
        "Rejects": _format_counts(summary["rejects"]),
        "Withheld": f"{summary['rejected_samples']:,} samples of rejected clips",
        "Corrupt": _format_clip_count(len(summary["corrupt_clips"])),
        "Retired": f"{summary['retired_bytes'] / MEGABYTE:,.1f} MB, until `vidray compact`",
        "Sheet": summary["contact_sheet"] or "none",
    }
    for title, value in values_by_title.items():
        first_line, *remaining_lines = value if isinstance(value, list) else [value]
        stdout.print_lines(
            f"{title:<10}{first_line}", *(f"{'':<10}{line}" for line in remaining_lines)
        )
    for reject in summary.get("rejected", []):
        _print_failure_reason(reject["id"], reject["reason"])


def _print_failure_reason(clip_id: str, reason: str) -> None:
    stdout.print(escape_control_characters(f"  {clip_id}: {reason}"))


def _format_clip_count(clip_count: int) -> str:
    return f"{clip_count:,} clip{'s' * (clip_count != 1)}"


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none"
