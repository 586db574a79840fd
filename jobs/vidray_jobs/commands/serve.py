"""The command `serve`."""

import signal
import sys
from typing import Annotated

import typer
from typer import Option

from vidray_jobs.commands.options import Model
from vidray_jobs.output import JsonFlag, print_result, redirect_stdout_to_stderr, stdout

app = typer.Typer()


@app.command("serve")
def run_serve(
    model: Model = None,
    store: Annotated[str | None, Option(help="Also serve this store's clips.")] = None,
    port: Annotated[int, Option(help="The TCP port. 0 selects a free one.")] = 8000,
    host: Annotated[
        str, Option(help="An address other than loopback requires VIDRAY_API_KEY.")
    ] = "127.0.0.1",
    uploads: Annotated[
        bool, Option(help="Accept uploads. Otherwise only --store is served.")
    ] = True,
    library: Annotated[
        str | None, Option(help="The directory of uploads.", show_default="VIDRAY_HOME/library")
    ] = None,
    retriever: Annotated[
        str | None,
        Option(help="The encoder for a model that has none.", show_default="CLIP ViT-B/16"),
    ] = None,
    max_upload_mb: Annotated[int, Option(help="The maximum size of an upload.")] = 1024,
    max_pending: Annotated[int, Option(help="Queued requests above this get a 503.")] = 64,
    shards: Annotated[int, Option(help="The minimum number of index actors.")] = 1,
    allow_urls: Annotated[
        bool, Option("--allow-urls", help="Download the http(s) URLs in chat messages.")
    ] = False,
    allow_private: Annotated[
        bool, Option("--allow-private", help="Allow those URLs to resolve to private addresses.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run the HTTP service and its web page until Ctrl-C or SIGTERM."""
    from vidray.runtime.progress import console
    from vidray_pipelines.cluster import has_cluster_address
    from vidray_serving import ServeSettings, start, stop
    from vidray_serving.lifecycle import fetch_rollout_error

    settings = ServeSettings().with_overrides(
        model=model,
        store=store,
        uploads=uploads,
        library=library,
        retriever=retriever,
        max_upload_mb=max_upload_mb,
        max_pending=max_pending,
        shards=shards,
        allow_urls=allow_urls,
        allow_private=allow_private,
    )
    console.print("Starting. A model that is not on this machine yet is downloaded first.")
    with redirect_stdout_to_stderr():
        url = start(settings, host=host, port=port)
    try:
        if rollout_error := fetch_rollout_error(url):
            console.print(
                f"Serving the last working version, since the newest failed: {rollout_error}"
            )
        print_result(
            {"url": url}, as_json, lambda _: stdout.print(f"Serving at {url}. Ctrl-C stops it.")
        )
        sys.stdout.flush()
        with redirect_stdout_to_stderr():
            while True:
                signal.pause()
    finally:
        if has_cluster_address():
            with redirect_stdout_to_stderr():
                stop()
