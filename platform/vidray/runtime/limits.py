"""Upper limits on numeric options. They are far above typical values, and detect typos."""

import math
from numbers import Integral, Real

from vidray.errors import VidrayError
from vidray.schema import FrameSettings

MAX_FRAME_COUNT = 4096
MAX_FPS = 1000
MAX_SHORT_SIDE = 8192
MAX_SEARCH_RESULTS = 100_000
"""The upper limit of `top` and `shortlist`."""
MAX_SAMPLE_COUNT = 1_000_000_000
"""The upper limit of `limit` and `val_limit`."""
MAX_WORKERS = 4096
"""The upper limit of workers, index shards, codec threads and concurrent requests to one host."""
MAX_BATCH_SIZE = 65_536
MAX_EPOCHS = 100_000
MAX_STEPS = 1_000_000_000
MAX_SEED = 2**64 - 1
MAX_TOKENS = 1_048_576
MAX_BEAMS = 64
MAX_LAYER_WIDTH = 8192
"""The upper limit of layer widths and of the LoRA rank."""
MAX_LAYER_COUNT = 256
MAX_TIMEOUT_SECONDS = 86_400
MAX_RETRIES = 100
MAX_FILE_MEGABYTES = 1_048_576


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    """Raise `VidrayError` for `name` unless `value` is an integer in [`minimum`, `maximum`]."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= int(value) <= maximum):  # type: ignore[call-overload]
        range_text = f"from {minimum:,}" + (f" to {maximum:,}" if maximum < math.inf else "")
        raise VidrayError(f"{name} must be a whole number {range_text}, not {value!r:.40}.")


def validate_positive_number(name: str, value: object, maximum: float) -> None:
    """Raise `VidrayError` for `name` unless `value` is above 0 and at most `maximum`."""
    if isinstance(value, bool) or not (
        isinstance(value, Real) and value <= maximum and not value <= 0
    ):
        raise VidrayError(f"{name} must be above 0 and at most {maximum:,}, not {value!r:.40}.")


def validate_frame_settings(settings: FrameSettings) -> None:
    """Check `settings` for a new store. Those of an existing store or model are not checked."""
    validate_integer("count", settings.count, 1, MAX_FRAME_COUNT)
    validate_positive_number("fps", settings.fps, MAX_FPS)
    validate_integer("short_side", settings.short_side, 1, MAX_SHORT_SIDE)
    validate_integer("quality", settings.quality, 1, 100)
