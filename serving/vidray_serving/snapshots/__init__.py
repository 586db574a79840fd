"""Private copies of served model directories, which a write to the original cannot affect."""

from vidray_serving.snapshots.creation import create_snapshot
from vidray_serving.snapshots.snapshot import ModelSnapshot, get_snapshot_root, prune_snapshots

__all__ = ["ModelSnapshot", "create_snapshot", "get_snapshot_root", "prune_snapshots"]
