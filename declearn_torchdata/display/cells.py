"""Draw one value as HTML: an image with its mask, a small plot, or text."""

import base64
import colorsys
import html
import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import printable

_THUMBNAIL = 192
_PLOT_WIDTH, _PLOT_HEIGHT, _PLOT_LINES = 240, 44, 8
_SHORTEST_SIGNAL = _SMALLEST_IMAGE = 8
_LONGEST_TEXT = 200


def text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = (
            value.item() if value.ndim == 0 else np.array2string(value, precision=4, threshold=12)
        )
    shown = f"{value:.7g}" if isinstance(value, float) else "" if value is None else str(value)
    cut = shown[:_LONGEST_TEXT] + "…" * (len(shown) > _LONGEST_TEXT)
    return html.escape(printable(cut))


def as_array(value: Any) -> Any:
    """Return numbers as an array, and anything else as it is."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    numbers = isinstance(value, list) and value and all(isinstance(v, int | float) for v in value)
    return np.asarray(value) if numbers or isinstance(value, Image.Image) else value


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size > 0


def as_image(value: Any) -> np.ndarray | None:
    """Return an `(H, W, C)` view of what looks like an image."""
    if not _is_numeric(value) or value.ndim not in (2, 3):
        return None
    if value.ndim == 2:
        elongated = max(value.shape) > 8 * min(value.shape)  # rather a signal with channels
        return None if elongated or min(value.shape) < _SMALLEST_IMAGE else value[..., None]
    channels_last = value.shape[2] <= 4 < value.shape[0]
    return value if channels_last else value.transpose(1, 2, 0)


def is_mask_of(value: Any, image: np.ndarray) -> bool:
    fits = _is_numeric(value) and value.shape in (image.shape[:2], (1, *image.shape[:2]))
    return bool(fits and value.dtype.kind in "biu" and len(np.unique(value)) <= 256)


def colour(index: int) -> tuple[int, ...]:
    """Step round the hues by the golden angle, so that near indices look unlike."""
    rgb = colorsys.hls_to_rgb((0.58 + index * 0.382) % 1, 0.5, 0.75)
    return tuple(round(255 * channel) for channel in rgb)


def picture(image: np.ndarray, mask: np.ndarray | None) -> str:
    pixels = image[..., :3] if image.shape[2] >= 3 else image[..., :1].repeat(3, axis=2)
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        low, high = pixels.min(), pixels.max()
        low, high = (0, 1) if low >= 0 and high <= 1 else (low, high)
        pixels = (pixels - low) * (255 / (high - low or 1))
    if mask is not None:
        ids, slots = np.unique(mask, return_inverse=True)
        tint = np.array([colour(int(i)) for i in ids])[slots.reshape(image.shape[:2])]
        pixels = 0.55 * pixels + 0.45 * tint
    thumbnail = Image.fromarray(np.ascontiguousarray(pixels, dtype=np.uint8))
    thumbnail.thumbnail((_THUMBNAIL, _THUMBNAIL))
    png = io.BytesIO()
    thumbnail.save(png, "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{image.shape[0]} by {image.shape[1]}" src="data:image/png;base64,{encoded}">'


def is_signal(value: Any) -> bool:
    return _is_numeric(value) and value.ndim in (1, 2) and max(value.shape) >= _SHORTEST_SIGNAL


def plot(signal: np.ndarray) -> str:
    lines = np.atleast_2d(signal).astype(np.float64)
    lines = (lines.T if lines.shape[0] > lines.shape[1] else lines)[:_PLOT_LINES]
    finite = lines[np.isfinite(lines)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    drawn = []
    for index, line in enumerate(lines):
        if len(line) > 2 * _PLOT_WIDTH:  # keep each stretch's extremes, so that spikes show
            starts = np.linspace(0, len(line), _PLOT_WIDTH, endpoint=False).astype(int)
            line = np.ravel([np.fmin.reduceat(line, starts), np.fmax.reduceat(line, starts)], "F")
        xs = np.linspace(0, _PLOT_WIDTH, len(line))
        ys = 2 + (high - line) / (high - low or 1) * (_PLOT_HEIGHT - 4)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True) if np.isfinite(y))
        drawn.append(f'<polyline points="{points}" fill="none" stroke="rgb{colour(index)}"/>')
    shape = " × ".join(map(str, signal.shape))
    return (
        f'<svg width="{_PLOT_WIDTH}" height="{_PLOT_HEIGHT}">{"".join(drawn)}</svg>'
        f"<small>{shape} values, {low:.4g} to {high:.4g}</small>"
    )
