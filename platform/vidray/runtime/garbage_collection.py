"""Garbage collector settings that shorten the imports of torch and transformers."""

import atexit
import gc

IMPORT_GC_THRESHOLD = 100_000
_DEFAULT_THRESHOLDS = gc.get_threshold()


def raise_gc_threshold() -> None:
    """Raise the garbage collector's threshold to `IMPORT_GC_THRESHOLD`.

    Call it in vidray's processes, before importing torch. The imports create millions of
    long-lived objects, which every collection would scan.
    """
    gc.set_threshold(IMPORT_GC_THRESHOLD)
    atexit.register(gc.freeze)


def freeze_gc_objects() -> None:
    """Exempt live objects from collection; restore `_DEFAULT_THRESHOLDS` so tensors are freed."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_DEFAULT_THRESHOLDS)
