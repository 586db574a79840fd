"""A grid of labelled frames: the layout of evidence images and contact sheets."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from vidray.errors import VidrayError

# Pillow's default font has no glyphs for accented letters such as é.
_DEJAVU_SANS_PATH = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
CELL_WIDTH = 256


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load a `size`-pixel font with Latin, Greek and Cyrillic glyphs, but no CJK glyphs."""
    return ImageFont.truetype(str(distribution("matplotlib").locate_file(_DEJAVU_SANS_PATH)), size)


class ImageGrid:
    """A white image with `shape` (rows, columns) cells below y = `top`. Lengths are in pixels."""

    def __init__(self, shape: tuple[int, int], row_height: int, margin: int, top: int) -> None:
        self._row_height, self._margin, self._top = row_height, margin, top
        self.image = Image.new("RGB", self.get_cell_origin(*shape), "white")

    def get_cell_origin(self, row: int, column: int) -> tuple[int, int]:
        """Return the x and y of the top left corner of the cell at `row`, `column`."""
        x = self._margin + column * (CELL_WIDTH + self._margin)
        return x, self._top + row * self._row_height

    def draw_text(self, x: int, y: int, text: str, font_size: int, color: str = "black") -> None:
        """Draw one line of `text` with its top left corner at `x`, `y`."""
        ImageDraw.Draw(self.image).text((x, y), text, color, load_font(font_size))

    def save_image(self, path: Path) -> None:
        """Write `image` in the format of the suffix of `path`, creating parent directories."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.image.save(path)
        except (OSError, ValueError) as error:
            raise VidrayError(
                f"Cannot write the image {path}: {error}. Name a writable .jpg or .png file."
            ) from error
