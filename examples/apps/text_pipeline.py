"""A sentiment pipeline that says when a text is unlike those it serves. Both files have one text on each line.

python examples/apps/text_pipeline.py normal.txt new.txt
"""

import sys
from pathlib import Path

from transformers import pipeline

import rangead


def main(normal: str, new: str, model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english") -> None:
    classify = pipeline("text-classification", model, truncation=True)
    guard = rangead.fit(classify, Path(normal).read_text().splitlines())

    texts = Path(new).read_text().splitlines()
    answers, report = guard(texts, batch_size=8)
    for text, answer, flagged in zip(texts, answers, report.is_anomaly, strict=True):
        print("UNUSUAL" if flagged else answer["label"], text, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
