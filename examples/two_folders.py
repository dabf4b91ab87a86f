"""Guard a pretrained image model with one folder of normal images, and score another.

    python examples/two_folders.py NORMAL_FOLDER NEW_FOLDER [--model resnet18.a1_in1k]

Needs timm.
"""

import argparse
from pathlib import Path

import timm
from PIL import Image
from torch.utils.data import Dataset

import rangead


class Folder(Dataset):
    def __init__(self, folder: Path, transform) -> None:
        self.paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in Image.registered_extensions())
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def main(normal: Path, new: Path, model_name: str, report_path: Path) -> None:
    model = timm.create_model(model_name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    monitor = rangead.fit(model, Folder(normal, transform))

    images = Folder(new, transform)
    report = monitor.score(images)
    print(f"{report.is_anomaly.sum()} of {len(report)} images are flagged. The highest:")
    for index in report.score.argsort(descending=True)[:10].tolist():
        print(f"  input {index}, {images.paths[index].name}: score {report.score[index]:.1f}")
    rangead.write_report(report_path, monitor, images)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("normal", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="any timm model")
    parser.add_argument("--report", type=Path, default=Path("report.html"))
    options = parser.parse_args()
    main(options.normal, options.new, options.model, options.report)
