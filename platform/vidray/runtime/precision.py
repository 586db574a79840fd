"""The `VIDRAY_PRECISION` setting, which can be read without importing torch."""

import os


def get_requested_precision() -> str:
    """Return the value of `VIDRAY_PRECISION`, or `auto` if it is unset."""
    return os.environ.get("VIDRAY_PRECISION") or "auto"
