"""Finding the thinking, its steps and its reflections, in every family's format."""

import datetime
import json
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reflctrl import Control, ReflctrlError, Tags
from reflctrl.reasoning.chat import ChatFormat
from reflctrl.reasoning.phases import START, Phase
from reflctrl.reasoning.steps import Keywords, split_steps
from reflctrl.reasoning.tags import FAMILIES
from reflctrl.reasoning.transcript import Splitter, Transcript, thinking_of
from reflctrl.steering.rule import Rule

HARMONY = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>")
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
EMPTY_UNLESS_ASKED = "{%% if not enable_thinking %%}{{ %r }}{%% else %%}{{ %r }}{%% endif %%}"

# The template, the tokens that it adds, and what the model writes around its thinking.
FORMATS = {
    "R1 distills, QwQ": (tiny.OPENED, tiny.THINK, "", "</think>"),
    "Qwen3, SmolLM3": (tiny.MODEL_OPENS, tiny.THINK, "<think>\n", "</think>"),
    "GLM-4.7": (tiny.template("<think>", header="<|assistant|>"), tiny.THINK, "", "</think>"),
    "small Qwen3.5": (
        tiny.template(EMPTY_UNLESS_ASKED % ("<think>\n\n</think>\n\n", "<think>\n")),
        tiny.THINK,
        "",
        "</think>",
    ),
    "OLMo 3": (tiny.template("<think>"), ("<th", "ink", ".</", ">\n\n"), "", "</think>"),
    "Magistral": (
        tiny.template("", header="", system="Draft in [THINK]a\n\nb[/THINK]."),
        ("[THINK]", "[/THINK]"),
        "[THINK]",
        "[/THINK]",
    ),
    "Seed-OSS": (
        tiny.template(""),
        ("<seed:think>", "</seed:think>"),
        "<seed:think>",
        "</seed:think>",
    ),
    "gpt-oss": (
        tiny.template("{# <|channel|>analysis<|message|> #}", header="<|start|>assistant"),
        HARMONY,
        "<|channel|>analysis<|message|>",
        FINAL,
    ),
    "Gemma 4": (
        tiny.template(EMPTY_UNLESS_ASKED % ("<|channel>thought\n<channel|>", "")),
        ("<|channel>", "<channel|>"),
        "<|channel>thought\n",
        "<channel|>",
    ),
}


def follow(chat, output, conversation="Why?", think=True, finish="stop"):
    """The response that `output` makes, and the text up to each steered token."""
    rule, tokens = Rule(chat, tiny.VOCAB), chat.encode(output)
    state = rule.state_after(chat.prompt(conversation, think))
    transcript = Transcript(chat, rule.phase(state), [chat.tokenizer.eos_token_id], Keywords())
    transcript.extend(tokens, finish)
    response = transcript.response()
    assert response.thinking_tokens + response.answer_tokens == len(tokens)
    steered = rule.steered("step", torch.tensor(rule.follow(state, tokens)), torch.tensor(True))
    return response, [chat.decode(tokens[: i + 1]) for i in steered.nonzero().flatten()]


@pytest.mark.parametrize("words", [tiny.DELIMITERS, ()], ids=["blank-line tokens", "none"])
@pytest.mark.parametrize("family", FORMATS)
def test_families(family, words):
    template, added, opening, closing = FORMATS[family]
    chat = ChatFormat(tiny.tokenizer(template, added, words))
    tags = chat.tags
    conversation = [
        {"role": "user", "content": "Earlier\n\n"},
        {"role": "assistant", "content": f"{tags.open}a\n\nb{tags.close}c"},
        {"role": "user", "content": f"What are {tags.close}\n\nand {tags.open}\n\n"},
    ]
    output = f"{opening}é.\n\nWait, b.{closing}\n\nc\n\nd<|stop|>"
    response, steered = follow(chat, output, conversation)
    assert (response.thinking, response.answer) == ("é.\n\nWait, b.", "c\n\nd")
    assert (response.steps, response.reflection_steps) == (2, 1)
    assert steered == [f"{opening}é.\n\n"]

    response, steered = follow(chat, "c\n\nd", conversation, think=False)
    assert (response.thinking, response.answer, response.thinking_tokens) == ("", "c\n\nd", 0)
    assert steered == []


@pytest.mark.parametrize("family", FORMATS)
def test_a_budget_closes_every_family(family):
    template, added, opening, _ = FORMATS[family]
    chat = ChatFormat(tiny.tokenizer(template, added))
    rule = Rule(chat, tiny.VOCAB)
    state = rule.follow(rule.state_after(chat.prompt("Q")), chat.encode(opening + "abc"))[-1]
    forced = []
    while rule.phase(state) is Phase.THINKING and len(forced) < 20:
        logits = rule.constrain(
            Control(budget=3), torch.zeros(tiny.VOCAB), torch.tensor(state), torch.tensor(True)
        )
        forced += logits.isfinite().nonzero().flatten().tolist()
        state = rule.follow(state, forced[-1:])[0]
    assert chat.decode(forced) == "\n" + chat.tags.close


def test_thinking_that_ends_just_before_its_budget_is_left_alone():
    chat = ChatFormat(tiny.tokenizer())
    rule, logits = Rule(chat, tiny.VOCAB), torch.randn(5, tiny.VOCAB)
    states = torch.tensor(
        rule.follow(rule.state_after(chat.prompt("Q")), chat.encode("ab</think>cd"))
    )
    assert torch.equal(
        rule.constrain(Control(budget=3), logits, states, torch.arange(1, 6) >= 3), logits
    )


def test_a_budget_while_generating():
    control = Control(budget=12)
    (response,) = tiny.reasoner(tiny.talker()).generate("Q", control=control, max_tokens=30, seed=0)
    assert response.thinking_tokens in (13, 14)  # with the closing tag, and a newline if needed
    assert response.answer


def test_nowait_bans_whole_words_inside_the_thinking_only():
    chat = ChatFormat(tiny.tokenizer())
    rule = Rule(chat, tiny.VOCAB)
    states = torch.tensor(rule.follow(START, chat.encode("<think></think>")))
    logits = rule.constrain(Control(nowait=True), torch.zeros(2, tiny.VOCAB), states, states < 0)
    banned = [{chat.texts[token] for token in row.isinf().nonzero().flatten()} for row in logits]
    assert banned == [{"Wait", " wait", "Hmm,", " But"}, set()]


def test_nowait_while_generating():
    plain, banned = tiny.reasoner(tiny.talker()).generate(
        ["Q", "Q"], control=[Control(), Control(nowait=True)], max_tokens=200, seed=0
    )
    assert plain.reflection_steps > 0 == banned.reflection_steps


def test_the_prompt_opened_the_tag():
    response, _ = follow(ChatFormat(tiny.tokenizer()), "x</think>y")
    assert (response.thinking, response.answer) == ("x", "y")
    assert (response.thinking_tokens, response.answer_tokens) == (2, 1)


def test_a_second_closing_tag_is_counted_but_not_shown():
    response, _ = follow(ChatFormat(tiny.tokenizer()), "x\n</think>y</think>z")
    assert (response.answer, response.answer_tokens) == ("yz", 3)


def test_a_tag_in_the_middle_of_an_answer_opens_nothing():
    response, steered = follow(ChatFormat(tiny.tokenizer(tiny.MODEL_OPENS)), "Use <think>\n\nx")
    assert (response.answer, response.thinking_tokens, steered) == ("Use <think>\n\nx", 0, [])


def test_gpt_oss_may_skip_its_thinking():
    chat = ChatFormat(tiny.tokenizer(*FORMATS["gpt-oss"][:2]))
    assert follow(chat, "<|channel|>final<|message|>4")[0].answer == "4"


def test_five_tokens_are_thinking_only():
    reasoner = tiny.reasoner(tiny.talker())
    (response,) = reasoner.generate("Q", max_tokens=5, seed=0)
    assert (response.thinking_tokens, response.answer, response.finish_reason) == (5, "", "length")
    assert list(reasoner.stream("Q", max_tokens=5, seed=0))[-1] == (0, response)


def test_exactly_one_bos():
    tokenizer = tiny.tokenizer()
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    assert ChatFormat(tokenizer).prompt("Q").count(tokenizer.bos_token_id) == 1


def test_the_date_can_be_pinned():
    chat = ChatFormat(tiny.tokenizer(tiny.template("<think>", system='{{ strftime_now("%Y!") }}')))
    assert "1999!" in chat.decode(chat.prompt("Q", date=datetime.date(1999, 1, 1)))
    assert f"{datetime.date.today().year}!" in chat.decode(chat.prompt("Q"))


def test_unknown_tags_can_be_named():
    tokenizer = tiny.tokenizer(tiny.template("<plan>"), ())
    with pytest.raises(ReflctrlError, match=r"does not seem to think.*--tags"):
        ChatFormat(tokenizer)
    response, steered = follow(ChatFormat(tokenizer, Tags("<plan>", "</plan>")), "a\n\nb</plan>c")
    assert (response.steps, response.answer, steered) == (2, "c", ["a\n\n"])


PIECES = ["<think>", "</think>", "</", "<", "think>", "\n", " ", "a", "é", FINAL[7:]]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(list(Phase)), st.booleans())
def test_any_chunking_splits_alike(pieces, phase, with_markup):
    tags = Tags("<think>", "</think>", FAMILIES[-1].before_answer * with_markup)
    results = []
    for chunks in (["".join(pieces)], pieces, "".join(pieces)):
        splitter = Splitter(tags, phase)
        for chunk in chunks:
            splitter.feed(chunk)
        splitter.feed("", final=True)
        results.append((splitter.thinking, splitter.answer, splitter.phase))
    assert results[0] == results[1] == results[2]


@pytest.fixture(scope="module")
def rule():
    return Rule(ChatFormat(tiny.tokenizer(*FORMATS["OLMo 3"][:2])), tiny.VOCAB)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(pieces=st.lists(st.sampled_from(PIECES), min_size=1))
def test_the_rule_and_the_text_agree_on_the_phase(rule, pieces):
    splitter = Splitter(rule.chat.tags, Phase.UNDECIDED)
    splitter.feed("".join(pieces))
    assert rule.phase(rule.follow(START, rule.chat.encode("".join(pieces)))[-1]) is splitter.phase


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("WAIT, no.", True),
        ("But _wait_.", True),
        ("Let me double-check.", True),
        ("So, alternatively", True),
        ("The waiter awaits.", False),
        ("Let me thinker", False),
    ],
)
def test_default_keywords(step, expected):
    assert Keywords().is_reflection(step) is expected


def test_own_keywords():
    keywords = Keywords(["hmm?", "等等"])
    labels = [keywords.is_reflection(step) for step in ("Hmm?", "hm", "不对等等再看", "Wait")]
    assert labels == [True, False, True, False]
    with pytest.raises(ReflctrlError, match="empty"):
        Keywords([" "])


def test_steps_in_real_traces():
    path = Path(__file__).parents[2] / "shared/data/traces/gsm8k_qwq-32b.json"
    if not path.exists():
        pytest.skip("the real traces are not part of the repository")
    traces = [thinking_of(row["model_answer"], FAMILIES[0]) for row in json.loads(path.read_text())]
    steps = [step for thinking, _ in traces for step in split_steps(thinking)]
    assert not any("think>" in step for step in steps)
    assert 0.1 < sum(map(Keywords().is_reflection, steps)) / len(steps) < 0.5
