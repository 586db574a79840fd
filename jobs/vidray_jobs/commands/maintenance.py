"""The commands `remove`, `compact` and `verify`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from vidray.errors import StoreError
from vidray.frames.limits import DECODE_TIMEOUT_SECONDS
from vidray.runtime.terminal import escape_control_characters
from vidray_jobs.commands.options import StoreArgument
from vidray_jobs.output import JsonFlag, print_result, redirect_stdout_to_stderr, stdout
from vidray_pipelines.ingest.options import DownloadPolicy

if TYPE_CHECKING:
    from vidray.store.compaction import CompactionReport
    from vidray.store.removal import RemovalReport
    from vidray_pipelines.ingest.repair import VerificationReport

app = typer.Typer()

MAX_PRINTED_CORRUPTION_ENTRIES = 20


@app.command("remove")
def run_remove(
    store: StoreArgument,
    source: Annotated[
        list[str] | None,
        typer.Option(help="A source, with its labels and the clips that only it names."),
    ] = None,
    clip: Annotated[
        list[str] | None, typer.Option(help="The id of a clip, with its labels in every source.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove sources or clips from a store. `vidray compact` then deletes their bytes."""
    from vidray.store.removal import remove_from_store

    print_result(
        remove_from_store(store, source=source or (), clip=clip or ()), as_json, _print_removal
    )


def _print_removal(result: "RemovalReport") -> None:
    for source_name in result.sources:
        stdout.print(f"Removed the source {escape_control_characters(source_name)}")
    stdout.print(f"Clips removed: {result.clips:,}")
    stdout.print(f"The bytes stay until you run: vidray compact {shlex.quote(result.store)}")


@app.command("compact")
def run_compact(store: StoreArgument, as_json: JsonFlag = False) -> None:
    """Delete the frames, vectors and labels of everything that was removed or replaced."""
    from vidray.store.compaction import compact_store

    print_result(compact_store(store), as_json, _print_compaction)


def _print_compaction(result: "CompactionReport") -> None:
    stdout.print(f"Shards rewritten: {result.rewritten_shards:,}")
    stdout.print(f"Size of {result.store}: {result.bytes_before:,} -> {result.bytes_after:,} bytes")


@app.command("verify")
def run_verify(
    store: StoreArgument,
    repair: Annotated[
        bool, typer.Option("--repair", help="Decode corrupt and missing clips again.")
    ] = False,
    decoder: Annotated[str, typer.Option(help="For --repair: pyav or decord.")] = "pyav",
    timeout: Annotated[
        float, typer.Option(help="For --repair: the decoder's timeout, in seconds.")
    ] = DECODE_TIMEOUT_SECONDS,
    allow_private: Annotated[
        bool, typer.Option(help="For --repair: follow URLs to private addresses too.")
    ] = DownloadPolicy.allow_private,
    as_json: JsonFlag = False,
) -> None:
    """Check a store's catalog, frames and vectors against their checksums."""
    from vidray.store import Store
    from vidray.store.verification import build_catalog_error_hint
    from vidray_pipelines.ingest import verify_store

    with redirect_stdout_to_stderr():
        result = verify_store(
            store,
            repair=repair,
            decoder=decoder,
            timeout_seconds=timeout,
            downloads=DownloadPolicy(allow_private=allow_private),
        )
    print_result(result, as_json, _print_verification)
    if not result.corrupt:
        return
    if not repair:
        error_hint = f"Run: vidray verify {shlex.quote(result.store)} --repair"
    elif result.corrupt[0].clip is None:
        error_hint = build_catalog_error_hint(Store.open(store), result.corrupt)
    else:
        error_hint = (
            "No source provides the original files of these clips. Ingest the files from their "
            "present location, with the same trims, and then run this command again; or run "
            "`vidray remove STORE --clip ID`."
        )
    raise StoreError(f"The store {result.store} is corrupt. {error_hint}")


def _print_verification(result: "VerificationReport") -> None:
    stdout.print(f"Clips verified in {result.store}: {result.clips:,}")
    for title, corruption_entries in (("Repaired", result.repaired), ("Corrupt", result.corrupt)):
        stdout.print(f"{title}: {len(corruption_entries):,}")
        for entry in corruption_entries[:MAX_PRINTED_CORRUPTION_ENTRIES]:
            corruption_location = f"{entry.clip} in {entry.file}" if entry.clip else entry.file
            stdout.print(escape_control_characters(f"  {corruption_location}: {entry.reason}"))
        if len(corruption_entries) > MAX_PRINTED_CORRUPTION_ENTRIES:
            stdout.print("  ... --json lists them all")
    if result.repaired:
        stdout.print("If the store is indexed, `vidray index` embeds the vectors that it lacks.")
