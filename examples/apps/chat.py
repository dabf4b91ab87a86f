"""A chat model that refuses a message off its topic before it writes a word. Both files have one on each line.

python examples/apps/chat.py normal.txt new.txt
"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import rangead


def main(normal: str, new: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    assistant, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype="float32"),
        AutoTokenizer.from_pretrained(model),
    )
    guard = rangead.fit_tokens(assistant, Path(normal).read_text().splitlines(), tokenizer)

    for text in Path(new).read_text().splitlines():
        messages = [{"role": "system", "content": "You help our customers."}, {"role": "user", "content": text}]
        tokens, report = guard.generate(messages, refuse=True, max_new_tokens=20)
        reply = " ".join(tokenizer.decode(tokens[0], skip_special_tokens=True).rpartition("assistant")[2].split())
        print("UNUSUAL" if report.is_anomaly[0] else reply, text, sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
