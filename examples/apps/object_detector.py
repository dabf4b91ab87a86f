"""An object detector whose code stays as it is, while a watch reports unusual photos.

python examples/apps/object_detector.py normal_photos/ new_photos/
"""

import sys
from pathlib import Path

from transformers import pipeline

import rangead


def main(normal: str, new: str, model: str = "facebook/detr-resnet-50") -> None:
    detect, reports = pipeline("object-detection", model), []
    guard = rangead.fit(detect, [str(path) for path in sorted(Path(normal).iterdir())])

    with guard.watch(reports.append):
        for path in sorted(Path(new).iterdir()):
            objects = detect(str(path))
            print("UNUSUAL" if reports.pop().is_anomaly[0] else f"{len(objects)} objects", path.name, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
