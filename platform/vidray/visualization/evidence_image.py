"""Draws an answer above its evidence frames."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from vidray.schema import Answer, Evidence, Prompt
from vidray.visualization.grid import CELL_WIDTH, ImageGrid

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_MAX_COLUMNS, _MARGIN, _LINE_HEIGHT = 5, 10, 28


def format_timestamp(seconds: float) -> str:
    """Format `seconds` as minutes and seconds, such as `1:05.3`."""
    minutes, deciseconds = divmod(round(seconds * 10), 600)
    return f"{minutes}:{deciseconds / 10:04.1f}"


def format_evidence(evidence: Evidence) -> str:
    """Format `seconds`, `score` and the optional `share` of `evidence` as one line."""
    share_text = "" if evidence.share is None else f"  share {evidence.share:.0%}"
    return f"{format_timestamp(evidence.seconds)}  score {evidence.score:.3f}{share_text}"


def save_evidence_image(prompt: Prompt, answer: Answer, jpegs: Sequence[bytes], path: Path) -> None:
    """Save `answer.text` above `jpegs`, one per `answer.evidence` item, by timestamp, to `path`."""
    frames = sorted(zip(answer.evidence, jpegs, strict=True), key=lambda frame: frame[0].seconds)
    max_size = CELL_WIDTH, CELL_WIDTH
    images = [ImageOps.contain(Image.open(io.BytesIO(jpeg)), max_size) for _, jpeg in frames]
    column_count = min(max(len(frames), 3), _MAX_COLUMNS)
    line_length = (_MARGIN + column_count * (CELL_WIDTH + _MARGIN)) // 12
    headings = [answer.text] if prompt.is_caption else [f"Q: {prompt.text}", f"A: {answer.text}"]
    lines = [line for heading in headings for line in textwrap.wrap(heading, line_length)]
    row_height = max((image.height for image in images), default=0) + _LINE_HEIGHT + _MARGIN
    grid_shape = math.ceil(len(frames) / column_count), column_count
    grid = ImageGrid(grid_shape, row_height, _MARGIN, top=2 * _MARGIN + _LINE_HEIGHT * len(lines))
    for index, line in enumerate(lines):
        grid.draw_text(_MARGIN, _MARGIN + _LINE_HEIGHT * index, line, font_size=22)
    for index, ((evidence, _), image) in enumerate(zip(frames, images, strict=True)):
        x, y = grid.get_cell_origin(*divmod(index, column_count))
        grid.image.paste(image, (x, y))
        grid.draw_text(x, y + image.height + 4, format_evidence(evidence), font_size=15)
    grid.save_image(path)
