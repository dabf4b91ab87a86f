"""Whisper, which makes up words for sounds that are no speech. The folders hold mono 16-bit WAV files at 16 kHz.

python examples/apps/whisper.py normal_clips/ new_clips/
"""

import sys
from pathlib import Path

from scipy.io import wavfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import rangead


def main(normal: str, new: str, model: str = "openai/whisper-tiny") -> None:
    whisper, processor = WhisperForConditionalGeneration.from_pretrained(model), WhisperProcessor.from_pretrained(model)

    def spectrograms(folder: str):
        clips = [wavfile.read(path)[1] / 2**15 for path in sorted(Path(folder).iterdir())]
        return processor(clips, sampling_rate=16_000, return_tensors="pt").input_features

    guard = rangead.fit(whisper, spectrograms(normal), call=whisper.generate)

    tokens, report = guard(spectrograms(new))
    texts = processor.batch_decode(tokens, skip_special_tokens=True)
    for path, text, flagged in zip(sorted(Path(new).iterdir()), texts, report.is_anomaly, strict=True):
        print("UNUSUAL" if flagged else text, path.name, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
