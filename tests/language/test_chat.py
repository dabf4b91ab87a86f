"""The user's message is what a chat guard judges."""

import json

import pytest
import tiny_apps as tiny
import torch
import transformers as hf
from models import assert_same_report
from tiny_apps import FOREIGN, sentences

import rangead

pytestmark = pytest.mark.filterwarnings("ignore")
ODD = "x1 x2 x3 x4 x5 x6 x7"


def chat(*texts, system="a b"):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


@pytest.fixture(scope="module")
def guard():
    torch.manual_seed(0)
    model, tokenizer = tiny.llama()
    return rangead.fit_tokens(model, list(map(chat, sentences(2000))), tokenizer)


@pytest.fixture
def tokenised(guard):
    def tokens(conversations):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
        found = guard.source.prompter.tokenizer.apply_chat_template(conversations, **options)
        return {name: found[name] for name in ("input_ids", "attention_mask")}

    return tokens


CONTEXTS = {
    "as at fit": chat,
    "a string": lambda text: text,
    "another system prompt": lambda text: chat(text, system=f"a b . {ODD}"),
    "a second turn": lambda text: chat("w1 w2 w3", ODD, text),
    "a greeting": lambda text: chat(f"Hi, {text} Thanks"),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_context_raises_no_alarm_and_hides_none(guard, context):
    normal, odd = (list(map(CONTEXTS[context], texts)) for texts in (sentences(500), sentences(50, FOREIGN)))
    assert guard.report(normal).is_anomaly.float().mean() < 0.03
    assert guard.report(odd).is_anomaly.all()


def test_only_the_last_message_is_judged(guard):
    first, second = sentences(2)
    assert guard([chat(first, "a", ODD), chat(first, ODD)])[1].is_anomaly.tolist() == [True, False]
    assert guard(chat(ODD, "a", second))[1].score < 0.3 * guard(chat(ODD))[1].score


def test_messages_and_their_tokens_score_alike_in_any_batch(guard, tokenised):
    conversations = [chat("w1 w2 w3"), chat("w1", "a b", ODD), chat(*sentences(1), system="b")]
    output, report = guard(**tokenised(conversations))
    assert_same_report(guard(conversations)[1], report)
    assert_same_report(guard.report(conversations[::-1]), report[[2, 1, 0]])
    for row, conversation in enumerate(conversations):
        assert_same_report(guard(conversation)[1], report[[row]])
    alone = tokenised(conversations[1:2])
    assert torch.equal(guard(**alone)[0].logits, guard.model(**alone).logits) and len(output.logits) == 3
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["token_score"][0][0] is None


def test_an_empty_message_is_not_called_normal(guard):
    assert guard(["", "w1 w2 w3 w4 w5 w6"])[1].is_anomaly.tolist() == [True, False]


def test_generate_gives_the_verdict_first_and_then_each_token(guard, tokenised):
    prompts, events = list(map(chat, sentences(20))), []
    tokens, report = guard.generate(
        prompts,
        max_new_tokens=5,
        min_new_tokens=5,
        on_verdict=events.append,
        on_token=lambda *newest: events.append(newest),
    )
    assert torch.equal(tokens, guard.model.generate(**tokenised(prompts), max_new_tokens=5, min_new_tokens=5))
    verdict, *streamed = events
    assert_same_report(verdict, guard.report(prompts))
    assert_same_report(report, verdict)
    ids, scores, _ = (torch.stack(part, dim=1) for part in zip(*streamed, strict=True))
    assert torch.equal(ids, tokens[:, -5:-1]) and report.is_anomaly.sum() <= 1
    torch.testing.assert_close(scores, report.token_score[:, -5:-1], rtol=1e-3, atol=1e-3)


def test_a_refused_prompt_costs_one_pass_and_gets_no_token(guard, tokenised):
    passes, prompt = [], tokenised([chat(ODD)])
    with guard.model.register_forward_hook(lambda *_: passes.append(1)):
        tokens, report = guard.generate(**prompt, refuse=True, max_new_tokens=9)
    assert len(passes) == 1 and torch.equal(tokens, prompt["input_ids"]) and report.is_anomaly.all()
    both = tokenised([chat(ODD), chat("w1 w2 w3 w4 w5 w6 w7")])
    tokens, report = guard.generate(**both, refuse=True, max_new_tokens=4)
    assert report.is_anomaly.tolist() == [True, False] and not tokens[0, both["input_ids"].shape[1] :].any()
    assert torch.equal(tokens[1], guard.model.generate(**both, max_new_tokens=4)[1])


def test_a_watch_gets_one_verdict_for_each_generate(guard):
    reports, tokenizer = [], guard.source.prompter.tokenizer
    pipe = hf.pipeline("text-generation", model=guard.model, tokenizer=tokenizer, max_new_tokens=4, do_sample=False)
    conversations = [chat(*sentences(1)), chat(ODD)]
    with guard.watch(reports.append):
        answers = pipe(conversations)
    assert answers == pipe(conversations) and len(reports) == 2
    assert_same_report(reports[1], guard(conversations[1])[1])


def test_a_saved_guard_needs_its_tokenizer(guard, tmp_path):
    guard.save(tmp_path / "guard")
    with rangead.load(tmp_path / "guard", guard.model, tokenizer=guard.source.prompter.tokenizer) as loaded:
        torch.testing.assert_close(vars(loaded([ODD])[1]), vars(guard([ODD])[1]), equal_nan=True)
    for tokenizer in (None, tiny.tokenizer(additional_special_tokens=["then"])):
        with pytest.raises(ValueError, match="the tokenizer that it was fitted with"):
            rangead.load(tmp_path / "guard", guard.model, tokenizer=tokenizer)


def test_what_is_no_message(guard):
    with pytest.raises(TypeError, match="each input is a string"):
        guard.report([3])
    with pytest.raises(ValueError, match="no message of the user's"):
        guard([{"role": "system", "content": "a"}])
    with pytest.raises(ValueError, match="at least 30"):
        rangead.fit_tokens(guard.model, sentences(5), guard.source.prompter.tokenizer)
