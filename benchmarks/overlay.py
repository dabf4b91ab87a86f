"""The README's picture: drawn washers, one with a scratch, and the overlay that the default guard writes."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

import rangead
from benchmarks.harness import Run

SIDE, GOOD = 320, 100


def washer(random: np.random.Generator) -> Image.Image:
    """Turned steel on a mat. Its place, its grooves and the light differ each time."""
    y, x = np.mgrid[:SIDE, :SIDE] - SIDE / 2 - random.normal(0, 4, (2, 1, 1))
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    grooves = np.interp(radius, np.arange(SIDE), random.normal(0, 5, SIDE))
    steel = random.normal(165, 6) + 35 * np.cos(2 * angle + random.uniform(0.6, 1.4)) + grooves
    depth = np.minimum(radius - 45, 135 - radius)
    mat = 45 + 25 * gaussian_filter(random.normal(size=x.shape), 1.5)
    grey = mat + (steel * (0.75 + 0.05 * depth.clip(0, 5)) - mat) * depth.clip(0, 1) + random.normal(0, 2, x.shape)
    return Image.fromarray((grey[:, :, None] * [0.96, 1, 1.05]).clip(0, 255).astype(np.uint8))


def main(run: Run) -> None:
    random = np.random.default_rng(0)
    damaged = washer(random)
    ImageDraw.Draw(damaged).line([(196, 78), (214, 97), (226, 118), (243, 131)], (95, 98, 104), 2, "curve")
    with TemporaryDirectory() as name:
        files = [Path(name, f"{number}.png") for number in range(GOOD + 1)]
        for file in files:
            (damaged if file is files[-1] else washer(random)).save(file)
        ((table, _),) = rangead.fit_images(files[:-1]).scored(files[-1], masks=name)
        panels = [np.asarray(Image.open(file)) for file in (files[0], files[-1], f"{files[-1]}.overlay.png")]
    print(table.drop("file", "folder"))
    Image.fromarray(np.hstack(panels)).save(run.plots / "overlay.png", optimize=True)
