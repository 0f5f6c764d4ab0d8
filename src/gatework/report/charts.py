"""Colormaps, PNG encoding and SVG line charts, without a plotting library."""

import base64
import struct
import zlib
from typing import NamedTuple

import numpy as np

# The colorblind-safe Okabe-Ito palette.
LINE_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_COLORMAP_SIZE = 15
MAX_TOKEN_LABELS = 50  # A longer x axis is labeled with indices instead of tokens.
_MAX_POINTS = 400


def _make_colormap(*stops: str) -> list[str]:
    channels = np.array([list(bytes.fromhex(stop)) for stop in stops]).T
    positions = np.linspace(0, len(stops) - 1, _COLORMAP_SIZE)
    colors = np.stack([np.interp(positions, range(len(stops)), channel) for channel in channels], 1)
    return ["#" + row.tobytes().hex() for row in colors.round().astype(np.uint8)]


SEQUENTIAL = _make_colormap("ffffff", "b5e0d3", "3f9f94", "0b3c49")
DIVERGING = _make_colormap("9c3d00", "f3a561", "ffffff", "7db7e3", "0a4a85")


def quantize_values(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map values in [`low`, `high`] to colormap indices."""
    scaled = (np.nan_to_num(values).clip(low, high) - low) / (high - low)
    return (scaled * (_COLORMAP_SIZE - 1)).round().astype(np.uint8)


def encode_png(pixels: np.ndarray, colormap: list[str]) -> str:
    """Encode (height, width) colormap indices as the data URL of a 4-bit palette PNG."""
    height, width = pixels.shape
    padded = np.pad(pixels, [(0, 0), (2, width % 2)])  # Each row starts with filter type 0 (none).
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 4, 3, 0, 0, 0),
        b"PLTE" + bytes.fromhex("".join(color[1:] for color in colormap)),
        b"IDAT" + zlib.compress((padded[:, ::2] << 4 | padded[:, 1::2]).tobytes()),
        b"IEND",
    ]
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()


class Chart(NamedTuple):
    """Polylines in a 1000 x 100 SVG viewBox."""

    lines: list[tuple[str, str, str]]  # name, color, SVG points
    y_ticks: list[str]  # evenly spaced, from the top
    x_ticks: list[tuple[float, str]]  # percentage of the width, label


def make_chart(series: dict[str, np.ndarray], y_ticks: list[str], x_labels: list[str]) -> Chart:
    """Each series has one value in [0, 1] per x label. Long series are averaged in bins."""
    count = len(x_labels)
    starts = np.linspace(0, count, min(count, _MAX_POINTS), endpoint=False).astype(int)
    sizes = np.diff(starts, append=count)
    xs, lines = 1000 * (starts + sizes / 2) / count, []
    for (name, values), color in zip(series.items(), LINE_COLORS):
        ys = 100 - 100 * np.add.reduceat(np.nan_to_num(values).clip(0, 1), starts) / sizes
        lines.append((name, color, " ".join(f"{x:.0f},{y:.1f}" for x, y in zip(xs, ys))))
    ticks = np.linspace(0, count - 1, count if count <= MAX_TOKEN_LABELS else 8).round().astype(int).tolist()
    return Chart(lines, y_ticks, [(round(100 * (i + 0.5) / count, 2), x_labels[i]) for i in ticks])
