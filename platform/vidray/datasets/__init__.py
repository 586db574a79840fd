"""Readers that convert directories, manifests, tar shards and benchmarks to clips and samples."""

from typing import TYPE_CHECKING

from vidray.runtime.garbage_collection import lazy_exports

if TYPE_CHECKING:
    from vidray.datasets.source import Source, open_source

__all__ = ["Source", "open_source"]

__getattr__ = lazy_exports(dict.fromkeys(__all__, "vidray.datasets.source"))
