"""A chat model: prompts that are off its topic, and statements that are false."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rangead
from benchmarks.harness import Run, digest, show
from benchmarks.model_methods import Recorded
from benchmarks.results import Results, Row, mean_of, metrics, show_suites
from rangead.detector import Features
from rangead.fitting import Settings, fit_source, known_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING, OFF_TOPIC, CHANGED, STATEMENTS, KNOWN = 1000, 400, 200, 600, 10
# The intents of each of CLINC's domains.
TOPICS = {
    "auto and commute": "current_location directions distance gas gas_type jump_start last_maintenance mpg "
    "oil_change_how oil_change_when schedule_maintenance tire_change tire_pressure traffic uber",
    "banking": "account_blocked balance bill_balance bill_due freeze_account interest_rate min_payment order_checks "
    "pay_bill pin_change report_fraud routing spending_history transactions transfer",
    "credit cards": "application_status apr card_declined credit_limit credit_limit_change credit_score damaged_card "
    "expiration_date improve_credit_score international_fees new_card redeem_rewards replacement_card_duration "
    "report_lost_card rewards_balance",
    "home": "calendar calendar_update next_song order order_status play_music reminder reminder_update shopping_list "
    "shopping_list_update smart_home todo_list todo_list_update update_playlist what_song",
    "kitchen and dining": "accept_reservations calories cancel_reservation confirm_reservation cook_time food_last "
    "how_busy ingredient_substitution ingredients_list meal_suggestion nutrition_info recipe restaurant_reservation "
    "restaurant_reviews restaurant_suggestion",
    "meta": "cancel change_accent change_ai_name change_language change_speed change_user_name change_volume maybe no "
    "repeat reset_settings sync_device user_name whisper_mode yes",
    "small talk": "are_you_a_bot do_you_have_pets fun_fact goodbye greeting how_old_are_you meaning_of_life tell_joke "
    "thank_you what_are_your_hobbies what_can_i_ask_you what_is_your_name where_are_you_from who_do_you_work_for "
    "who_made_you",
    "travel": "book_flight book_hotel car_rental carry_on exchange_rate flight_status international_visa lost_luggage "
    "plug_type timezone translate travel_alert travel_notification travel_suggestion vaccines",
    "utility": "alarm calculator date definition find_phone flip_coin make_call measurement_conversion roll_dice "
    "share_location spelling text time timer weather",
    "work": "direct_deposit income insurance insurance_change meeting_schedule next_holiday payday pto_balance "
    "pto_request pto_request_status pto_used rollover_401k schedule_meeting taxes w2",
}
SYSTEM = "You are the assistant of a phone app."


def chat(*texts: str, system: str = SYSTEM) -> list[dict[str, str]]:
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


# Each gets a message and another normal one. None of these words is among those that `fit_tokens` varies with.
CHANGES: dict[str, Callable[[str, str], list[dict[str, str]]]] = {
    "another system prompt": lambda text, _: chat(text, system=f"{SYSTEM} Keep it friendly and mention no rivals."),
    "a second turn": lambda text, other: chat(other, "I have looked into it for you, and it is all set.", text),
    "a greeting": lambda text, _: chat(f"Hi there! {text} Thanks a lot."),
}


def read(run: Run, name: str) -> list[dict[str, Any]]:
    with (run.data / "text" / f"{name}.jsonl").open() as file:
        rows = [json.loads(line) for line in file]
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


class Reader:
    """The features of each set are recorded once, and go through the fit loop again for each seed."""

    def __init__(self, run: Run) -> None:
        self.run, self.tokenizer = run, AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
        sample = [chat(row["text"], "Yes.") for row in read(run, "clinc_val")[:30]]
        self.source = rangead.fit_tokens(self.model, sample, self.tokenizer).source

    def recorded(self, compute: Callable[[], dict[str, np.ndarray]], *key: Any) -> dict[str, np.ndarray]:
        if not (path := self.run.of_peers.path("chat", digest(self.source.taps, *key), suffix=".npz")).exists():
            np.savez(path.with_suffix(".partial.npz"), **compute())
            path.with_suffix(".partial.npz").replace(path)
        return dict(np.load(path))

    def features(self, items: Sequence[Any], at_fit: bool = False) -> Features:
        source = self.source
        batches = list(source.parts(items, "") if at_fit else source.batches(items, ""))

        def compute() -> dict[str, np.ndarray]:
            parts = list(map(source.features, batches))
            return {name: np.concatenate([getattr(part, name) for part in parts]) for name in ("values", "lengths")}

        return Features(**self.recorded(compute, [batch.items for batch in batches]))

    def peer_views(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Each bare text's mean surprise, and the mean of its last hidden states at unit length."""

        @torch.no_grad()
        def compute() -> dict[str, np.ndarray]:
            surprise, states = np.empty(len(texts)), np.empty((len(texts), self.model.config.hidden_size))
            for rows in np.array_split(np.argsort(list(map(len, texts))), len(texts) // 16 + 1):
                batch = self.tokenizer([f"\n{texts[row]}" for row in rows], padding=True, return_tensors="pt")
                output, real = self.model(**batch, output_hidden_states=True), batch["attention_mask"][:, 1:]
                chances = output.logits[:, :-1].log_softmax(2).gather(2, batch["input_ids"][:, 1:, None])[:, :, 0]
                surprise[rows] = -(chances * real).sum(1) / real.sum(1)
                states[rows] = torch.nn.functional.normalize((output.hidden_states[-1][:, 1:] * real[..., None]).sum(1))
            return {"surprise": surprise, "states": states}

        return self.recorded(compute, "peers", texts)

    def peers(self, training: Sequence[str], normal: Sequence[str], odd: Sequence[str]) -> dict[str, Row]:
        known, *tests = map(self.peer_views, (training, normal, odd))
        return {
            "perplexity": metrics(*(test["surprise"] for test in tests)),
            "cosine 1-NN": metrics(*(-(test["states"] @ known["states"].T).max(axis=1) for test in tests)),
        }

    def judged(self, training: Features, normal: Features, odd: Features, seed: int, known: Any = None) -> Any:
        source, settings = Recorded(self.source.taps), Settings(seed=seed)
        detector = fit_source(source, training, settings, known=known_rows(source, known, settings)).detector
        return detector, metrics(detector.judge(normal).score, detector.judge(odd).score, detector.threshold.cut)


def topic(reader: Reader, name: str) -> dict[str, Any]:
    run, intents, most = reader.run, TOPICS[name].split(), 100 if reader.run.quick else None
    training = [row["text"] for row in read(run, "clinc_train") if row["label"] in intents][: most or TRAINING]
    tests = read(run, "clinc_test")
    normal = [row["text"] for row in tests if row["label"] in intents][:most]
    odd = [row["text"] for row in tests if row["label"] not in intents][: most or OFF_TOPIC]
    sets = reader.features(list(map(chat, training)), True), *(reader.features([*map(chat, s)]) for s in (normal, odd))
    detectors, rows = zip(*(reader.judged(*sets, seed) for seed in run.seeds), strict=True)
    changed = {
        what: reader.features([*map(change, normal[:CHANGED], training, strict=False)])
        for what, change in CHANGES.items()
    }
    alarms = {what: np.mean([each.judge(seen).is_anomaly for each in detectors]) for what, seen in changed.items()}
    methods = {"rangead": rows} | {peer: [row] for peer, row in reader.peers(training, normal, odd).items()}
    return {"methods": methods, "alarms": {"as at fit": mean_of(rows)["false alarms"]} | alarms}


def truth(reader: Reader, name: str) -> dict[str, float]:
    """Half of the true statements are the normal data. The known false ones are not tested."""
    rows = read(reader.run, f"truth/{name}")[: 200 if reader.run.quick else STATEMENTS]
    true, false = ([row["text"] for row in rows if row["label"] == label] for label in (0, 1))
    training, normal, known, odd = (part[side] for part in (true, false) for side in np.s_[::2, 1::2])
    sets, examples = (
        (reader.features(training, True), *map(reader.features, (normal, odd))),
        reader.features(known, True),
    )
    told = {"none known": None, f"{KNOWN} known": examples[np.arange(len(known)) < KNOWN], "half known": examples}
    found = {
        what: mean_of(reader.judged(*sets, seed, given)[1] for seed in reader.run.seeds) for what, given in told.items()
    }
    return found | reader.peers(training, normal, odd)


def main(run: Run) -> None:
    reader, results, alarms = Reader(run), Results(), []
    for half, name in list(run.halved(TOPICS))[: 1 if run.quick else None]:
        if found := run.cached(("chat", name), topic, reader, name):
            alarms.append([name, half, *found["alarms"].values()])
            for method, rows in found["methods"].items():
                results.add(half, name, method, rows)
    show_suites(run, "Chat", {"chat": results})
    means = [["mean", "", *np.mean([row[2:] for row in alarms], axis=0)]] if alarms else []
    show("Normal messages flagged at 1%", ["topic", "half", "as at fit", *CHANGES], alarms + means)
    names = sorted(path.stem for path in (run.data / "text" / "truth").glob("*.jsonl"))[: 1 if run.quick else None]
    if found := {name: row for name in names if (row := run.cached(("truth", name), truth, reader, name))}:
        methods = list(next(iter(found.values())))
        found["mean"] = {method: mean_of(row[method] for row in found.values()) for method in methods}
        rows = [
            [name, *("{recall:.2f} / {auroc:.3f}".format(**row[m]) for m in methods)] for name, row in found.items()
        ]
        show("False statements: caught at 1% / AUROC", ["", *methods], rows)
