"""The Arrow store of JPEG frames and their labels. docs/store.md describes the format."""

from vidray.store.reader import Store

__all__ = ["Store"]
