"""Finding image files, and reading them as they are meant to be seen."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rangead.support.atomic import PathLike
from rangead.support.notes import note

# Pillow knows more, among them some that it hands to other programs.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
# With those of photos that cannot be read, which must be flagged and not passed over.
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm",
    ".jp2", ".avif", ".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr",
}  # fmt: skip
MOST_PIXELS = 175_000_000
TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class Unreadable(ValueError):
    """Says why, without the file's name."""


def holds_images(path: Path) -> bool:
    return any(file.suffix.lower() in SUFFIXES for file in _files(path))


def image_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    """Files as they are named, and the images in and under each folder, in the order of their names."""
    roots, found, others = [given] if isinstance(given, str | os.PathLike) else given, [], []
    for root in map(Path, roots):
        if not root.exists():
            raise FileNotFoundError(f"{root} does not exist.")
        files = list(_files(root))
        images = [file for file in files if file.suffix.lower() in SUFFIXES]
        if root.is_dir() and not images:
            raise ValueError(f"The folder {root} has no images.")
        found += images
        others += [file for file in files if file.suffix.lower() not in SUFFIXES]
    if others:
        note(f"Passed over {len(others):,} files that are not images, such as {others[0]}.")
    return found


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _opened(path) as image:
        # Pillow turns a TIFF by itself.
        is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in TURNED
        return image.size[::-1] if is_turned else image.size


def read_pixels(path: Path, size: tuple[int, int]) -> np.ndarray:
    """`[row, column, red green or blue]` from 0 to 1, with the whole image stretched to this width and height."""
    with _opened(path) as file:
        file.draft(None, (2 * max(size), 2 * max(size)))  # a large JPEG decodes several times faster so
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion would cut these off at 255
            grey = Image.fromarray(np.asarray(image, np.float32) / (1 if image.mode == "F" else 65_535))
            return np.asarray(grey.resize(size, Image.Resampling.BILINEAR))[:, :, None].repeat(3, axis=2)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BILINEAR)) / np.float32(255)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"it has over {MOST_PIXELS // 10**6} million pixels"
    try:
        Image.init()
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Unreadable(too_large)
            if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's second frame is a preview
                raise Unreadable("it has several frames or pages; save each as a file of its own")
            yield image
    except Image.DecompressionBombError:
        raise Unreadable(too_large) from None
    except UnidentifiedImageError:
        raise Unreadable("it is empty, damaged, or in a format that is not supported") from None
    except Exception as error:  # each decoder has errors of its own
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from error


def _files(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Without hidden ones, such as the `._` companions that macOS leaves."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for child in sorted(path.iterdir()):
            yield from () if child.name.startswith(".") else _files(child, above | {real})
