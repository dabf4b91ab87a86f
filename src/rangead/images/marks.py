"""Showing where an image is odd: boxes, a mask and an overlay."""

from pathlib import Path

import numpy as np
from PIL import Image

from rangead.images.reading import read_pixels, upright_size
from rangead.support.atomic import atomic_path

HEAT, OUTLINE = np.array([255, 60, 0]), np.array([255, 235, 0])
OVERLAY_SIDE = 1024


def boxes(marked: np.ndarray, size: tuple[int, int]) -> list[list[int]]:
    """Left, top, right and bottom of each marked region, in the pixels of an image of this width and height."""
    from scipy.ndimage import find_objects, label

    scale = np.tile(np.divide(size, marked.shape[::-1]), 2)
    ends = [(x.start, y.start, x.stop, y.stop) for y, x in find_objects(label(marked, np.ones((3, 3)))[0])]
    return (np.reshape(ends, (-1, 4)) * scale).round().astype(int).tolist()


def overlay(pixels: np.ndarray, scores: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """`pixels` from 0 to 255, tinted where they score well above their usual level, with the marks outlined."""
    from scipy.ndimage import binary_erosion

    usual = np.quantile(scores, 0.5)
    opacity = 0.55 * ((scores - usual) / max(scores.max() - usual, 1)).clip(0)[:, :, None] ** 2
    edge = marked & ~binary_erosion(marked, iterations=1 + max(marked.shape) // 400)
    return np.where(edge[:, :, None], OUTLINE, (1 - opacity) * pixels + opacity * HEAT)


def write_marks(path: Path, scores: np.ndarray, cut: float, stem: Path) -> None:
    """A mask of the image's own size, and an overlay, under names that start with `stem`."""

    def stretched(size: tuple[int, int]) -> np.ndarray:
        return np.asarray(Image.fromarray(scores).resize(size, Image.Resampling.BILINEAR))

    size = upright_size(path)
    shrink = min(1, OVERLAY_SIDE / max(size))
    small = max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))
    shown = overlay(255 * read_pixels(path, small).clip(0, 1), stretched(small), stretched(small) > cut)
    stem.parent.mkdir(parents=True, exist_ok=True)
    for kind, pixels in (("mask", np.uint8(255) * (stretched(size) > cut)), ("overlay", shown)):
        with atomic_path(f"{stem}.{kind}.png") as draft:
            Image.fromarray(pixels.astype(np.uint8)).save(draft, "PNG", compress_level=1)
