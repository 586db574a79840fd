"""Decoding a source's videos into a store. docs/ingest.md is the manual."""

from typing import TYPE_CHECKING

from vidray.runtime.garbage_collection import lazy_exports

if TYPE_CHECKING:
    from vidray_pipelines.ingest.options import DownloadPolicy
    from vidray_pipelines.ingest.pipeline import ingest
    from vidray_pipelines.ingest.repair import verify_store
    from vidray_pipelines.ingest.report import IngestReport

__all__ = ["DownloadPolicy", "IngestReport", "ingest", "verify_store"]

# Export lazily, because every worker process imports this package.
__getattr__ = lazy_exports(
    {
        "DownloadPolicy": "vidray_pipelines.ingest.options",
        "IngestReport": "vidray_pipelines.ingest.report",
        "ingest": "vidray_pipelines.ingest.pipeline",
        "verify_store": "vidray_pipelines.ingest.repair",
    }
)
