"""Token scores of distilgpt2, fitted on SST-2, against its own perplexity."""

import ast
import heapq
import inspect
from collections.abc import Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from transformers import AutoModelForCausalLM, AutoTokenizer

import rangead
from benchmarks.harness import Run, show
from benchmarks.results import metrics
from benchmarks.text import OTHER_TEXTS, lines

MODEL = "distilbert/distilgpt2"
TRAINING_TEXTS, TEST_TEXTS, SPAN = 2000, 200, 5
GERMAN = (
    "der zug nach hamburg hat heute zwanzig minuten verspätung, bitte beachten sie die durchsagen "
    "am bahnsteig. wir haben gestern im garten gearbeitet und danach mit den nachbarn gegessen. "
    "die rechnung muss bis ende des monats bezahlt werden, sonst kommt eine mahnung."
)


def measure(run: Run) -> dict[str, list]:
    tokenizer, model = (AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).eval())
    tokenizer.pad_token, random = tokenizer.eos_token, np.random.default_rng(0)

    def tokens(name: str, count: int) -> list[list[int]]:
        texts = random.permutation([row["text"] for row in lines(run, name)])[:count].tolist()
        return sorted(tokenizer(texts)["input_ids"], key=len)

    def batches(sequences: list[list[int]]) -> Iterator[dict]:
        return (
            dict(tokenizer.pad({"input_ids": sequences[at : at + 8]}, return_tensors="pt"))
            for at in range(0, len(sequences), 8)
        )

    # The head's 50,257 logits are half of a pass, and the guard does not read them.
    monitor = rangead.fit_tokens(
        model, (batch | {"logits_to_keep": 1} for batch in batches(tokens("sst2_train", TRAINING_TEXTS)))
    )

    @torch.no_grad()
    def scored(sequences: list[list[int]]) -> list[tuple]:
        """For each sequence: its score, its flag, its token scores and its tokens' surprise."""
        results = []
        for batch in batches(sequences):
            output, report = monitor(**batch)
            surprise = -output.logits[:, :-1].log_softmax(2).gather(2, batch["input_ids"][:, 1:, None])[:, :, 0]
            for row, size in enumerate(batch["attention_mask"].sum(1)):
                results.append(
                    (
                        report.score[row],
                        report.is_anomaly[row],
                        report.token_score[row, 1:size],
                        surprise[row, : size - 1],
                    )
                )
        return results

    test = tokens("sst2_test", 2 * TEST_TEXTS)
    normal, others = scored(test), {name: tokens(name, TEST_TEXTS) for name in OTHER_TEXTS}
    found = []
    for name, sequences in others.items():
        odd = scored(sequences)
        picks = (lambda result: result[0], lambda result: result[3].mean())
        rows = (metrics(list(map(pick, normal)), list(map(pick, odd))) for pick in picks)
        found.append([name, *("{recall:.2f} / {auroc:.3f}".format(**row) for row in rows)])

    hosts = [text_ids for text_ids in test if len(text_ids) >= 10][::3]
    code = " ".join(ast.unparse(ast.parse(inspect.getsource(heapq.merge)).body[0].body[1:]).split())
    donors = {
        "the other English texts": [
            text_ids[1 : 1 + SPAN] for found in others.values() for text_ids in found if len(text_ids) > SPAN
        ],
        "German": sliding_window_view(tokenizer.encode(GERMAN), SPAN).tolist(),
        "Python code": sliding_window_view(tokenizer.encode(code), SPAN).tolist(),
    }

    def pointing(spans: list[list[int]]) -> list[float]:
        """How often the highest score, the highest surprise and a random token lie in the span."""
        starts = [int(random.integers(2, len(text_ids) - 2)) for text_ids in hosts]
        spliced = [
            text_ids[:at] + spans[random.integers(len(spans))] + text_ids[at:]
            for text_ids, at in zip(hosts, starts, strict=True)
        ]
        hits = [
            [0 <= 1 + result[part].argmax() - at < SPAN for part in (2, 3)]
            for result, at in zip(scored(spliced), starts, strict=True)
        ]
        return [*np.mean(hits, axis=0), np.mean([SPAN / (len(text_ids) - 1) for text_ids in spliced])]

    prompt = torch.tensor(test[len(test) // 2])[None]
    cached, plain = (
        monitor.generate(prompt, max_new_tokens=20, use_cache=caching, pad_token_id=0)[1].token_score
        for caching in (True, False)
    )
    thirds = np.array_split(np.array([(result[0], result[1]) for result in normal], float), 3)
    return {
        "texts": found,
        "span": [[name, *pointing(spans)] for name, spans in donors.items()],
        "cache": [[f"{(cached - plain).nan_to_num().abs().max():.0e}"]],
        "length": [
            [name, *third.mean(axis=0)] for name, third in zip(("short", "middle", "long"), thirds, strict=True)
        ],
    }


def main(run: Run) -> None:
    results = run.cached(("language", "rangead"), measure, run)
    show("SST-2 against other texts: caught at 1% / AUROC", ["", "rangead", "perplexity"], results["texts"])
    show(
        "The highest token lies in an inserted span",
        ["five tokens of", "rangead", "surprise", "chance"],
        results["span"],
    )
    show("Generating without the cache", ["largest change in a token's score"], results["cache"])
    show("Normal sequences by length", ["", "mean score", "flagged at 1%"], results["length"])
