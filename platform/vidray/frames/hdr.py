"""Tone-maps HDR (HLG and PQ, ITU-R BT.2100) to SDR, which the models were trained on.

FFmpeg's scale filter gives the same colors below the highlights, but it takes seconds per clip
to build a lookup table, and either clips the highlights or darkens the entire image.
"""

from functools import cache

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc
from numpy.typing import NDArray

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

# Linear RGB values are relative to HDR reference white, which corresponds to SDR white.
_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_PQ_PEAK_NITS = 10_000
_KNEE_POINT = 0.6  # Only linear values above `_KNEE_POINT` are compressed, to below 1.
_LEVEL_COUNT = 2**16
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_ROWS_PER_CHUNK = 64


def apply_tone_mapping(
    hdr_pixels: NDArray[np.uint16], transfer: int, primaries: int
) -> NDArray[np.uint8]:
    """Convert `hdr_pixels` [H, W, 3] from 16-bit HDR RGB to 8-bit SDR RGB."""
    sdr_pixels = np.empty(hdr_pixels.shape, np.uint8)
    for start_row in range(0, len(hdr_pixels), _ROWS_PER_CHUNK):
        row_slice = slice(start_row, start_row + _ROWS_PER_CHUNK)
        linear_rgb = _build_linearization_table(transfer)[hdr_pixels[row_slice]]
        if transfer == ColorTrc.ARIB_STD_B67:
            # HLG is scene-referred, so apply the display's system gamma of 1.2.
            gain = _HLG_PEAK_NITS / _WHITE_NITS * (linear_rgb @ _BT2020_LUMINANCE) ** 0.2
            linear_rgb *= gain[..., None]
        if primaries != ColorPrimaries.BT709:
            linear_rgb = linear_rgb @ _BT2020_TO_BT709.T
        excess = np.maximum(linear_rgb - _KNEE_POINT, 0)
        linear_rgb = linear_rgb.clip(0, _KNEE_POINT) + excess / (1 + excess / (1 - _KNEE_POINT))
        sdr_pixels[row_slice] = 255 * linear_rgb ** (1 / 2.4) + 0.5
    return sdr_pixels


@cache
def _build_linearization_table(transfer: int) -> NDArray[np.float32]:
    """Map each 16-bit level of `transfer` to linear light (for HLG, relative to scene peak)."""
    signal = np.linspace(0, 1, _LEVEL_COUNT)
    if transfer == ColorTrc.ARIB_STD_B67:
        highlight_values = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, highlight_values).astype(np.float32)
    root = signal ** (1 / 78.84375)
    luminance = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    return (luminance * _PQ_PEAK_NITS / _WHITE_NITS).astype(np.float32)
