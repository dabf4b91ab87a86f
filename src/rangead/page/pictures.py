"""An input and its heat map as small embedded pictures."""

import base64
import io

import numpy as np
from PIL import Image

from rangead.faults import channel_axis
from rangead.images.marks import HEAT, overlay

SIDE = 160


def with_heat(image: np.ndarray, heat: np.ndarray | None, marked: np.ndarray | None) -> list[str]:
    """Data URLs of an image and, given a heat map, of the image under it."""
    image = np.moveaxis(image, channel_axis(image[None]) - 1, 0)
    image = np.nan_to_num(image.astype(np.float32), nan=0, posinf=0, neginf=0)
    # The model's normalisation is unknown, so each image is stretched to the full range.
    pixels = np.moveaxis(image if len(image) == 3 else image.mean(axis=0, keepdims=True).repeat(3, 0), 0, -1)
    pixels = 255 * _stretched(pixels)
    if heat is None:
        return [_data_url(pixels)]
    if marked is not None:
        return [_data_url(pixels), _data_url(overlay(pixels, heat, marked))]
    opacity = 0.8 * _stretched(heat)[:, :, None]
    return [_data_url(pixels), _data_url((1 - opacity) * pixels.mean(axis=2, keepdims=True) * 0.7 + opacity * HEAT)]


def _stretched(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) or 1)


def _data_url(pixels: np.ndarray) -> str:
    picture, file = Image.fromarray(pixels.astype(np.uint8)), io.BytesIO()
    picture.thumbnail((2 * SIDE, 2 * SIDE))
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
