"""The id of a manifest's clip: its path or URL, and its trim as in `a.mp4#t=4,12.5`."""

import re

_FLOAT_PATTERN = r"\d+(?:\.\d+)?(?:e[-+]\d+)?"
TRIM_PATTERN = rf"#t=({_FLOAT_PATTERN})(?:,({_FLOAT_PATTERN}))?$"


def format_clip_id(path: str, start: float | None, end: float | None) -> str:
    """Return `path` with the trim from `start` to `end` seconds, if there is one."""
    if not start and end is None:
        return path
    return f"{path}#t={start or 0:.12g}" + ("" if end is None else f",{end:.12g}")


def parse_clip_id(clip_id: str) -> tuple[str, float | None, float | None]:
    """Split `clip_id` into the arguments of `format_clip_id`. A `start` of 0 becomes None."""
    if not (match := re.search(TRIM_PATTERN, clip_id)):
        return clip_id, None, None
    return clip_id[: match.start()], float(match[1]) or None, float(match[2]) if match[2] else None
