"""`search`, with the index on the cluster if `RAY_ADDRESS` specifies one."""

from pathlib import Path

from vidray.inference import search as inference_search
from vidray.retrieval.frame_index import Hit
from vidray_pipelines.cluster import has_cluster_address
from vidray_pipelines.cluster.paths import require_readable_path
from vidray_pipelines.tracking import resolve_model


def search(
    store: str | Path,
    text: str,
    *,
    top: int = 10,
    model: str | Path | None = None,
    shortlist: int | None = None,
) -> list[Hit]:
    """Run `vidray.search` on `store`. With a cluster at `RAY_ADDRESS`, actors hold the index."""
    open_index: inference_search.IndexOpener = inference_search.open_local_index
    if has_cluster_address():
        from vidray_pipelines.index.pool import open_index_pool

        require_readable_path(store, "The store")
        open_index = open_index_pool
    return inference_search.search(
        store, text, top=top, model=resolve_model(model), shortlist=shortlist, open_index=open_index
    )
