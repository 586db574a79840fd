"""Draws a contact sheet: one row of frames per clip, below its title and label."""

import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from vidray.visualization.grid import CELL_WIDTH, ImageGrid, load_font

FRAMES_PER_ROW = 4
_TILE_HEIGHT, _MARGIN, _LINE_HEIGHT, _FONT_SIZE = 160, 8, 20, 14


def draw_contact_sheet(rows: Sequence[tuple[str, str, Sequence[bytes]]], path: Path) -> None:
    """Save `rows`, each a title, a label and at most `FRAMES_PER_ROW` JPEGs, as one image."""
    row_height = _TILE_HEIGHT + 2 * _LINE_HEIGHT + 2 * _MARGIN
    grid = ImageGrid((len(rows), FRAMES_PER_ROW), row_height, _MARGIN, top=_MARGIN)
    text_width, tile_size = grid.image.width - 2 * _MARGIN, (CELL_WIDTH, _TILE_HEIGHT)
    for row_index, (title, label, jpegs) in enumerate(rows):
        x, y = grid.get_cell_origin(row_index, 0)
        grid.draw_text(x, y, _truncate_text(title, text_width), _FONT_SIZE, "#555555")
        grid.draw_text(x, y + _LINE_HEIGHT, _truncate_text(label, text_width), _FONT_SIZE)
        for column_index, jpeg in enumerate(jpegs):
            x, y = grid.get_cell_origin(row_index, column_index)
            tile = ImageOps.pad(Image.open(io.BytesIO(jpeg)), tile_size, color="#eeeeee")
            grid.image.paste(tile, (x, y + 2 * _LINE_HEIGHT))
    grid.save_image(path)


def _truncate_text(text: str, max_width: int) -> str:
    text = " ".join(text.split())[:400]
    while load_font(_FONT_SIZE).getlength(text) > max_width:
        text = text[:-4] + "..."
    return text
