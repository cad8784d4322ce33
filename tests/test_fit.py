import pytest
import reference
import tiny
import torch

from reflctrl import Direction, ReflctrlError, Trace, fit
from reflctrl.engine.job import Job
from reflctrl.evaluation import datasets

QUESTIONS = [f"Question {'long ' * number}" for number in range(8)]
STEPS = ["Wait, first", "plain one", "Wait, two", "the waiter", "so, wait", "Wait, the end"]
TRACES = [
    Trace(question, ".\n\n".join(f"{step} {'x' * number}" for step in STEPS) + "</think>\n\nWait")
    for number, question in enumerate(QUESTIONS)
]


def stacked(direction):
    return torch.stack([direction.attn, direction.mlp])


@pytest.mark.parametrize("words", [tiny.WORDS + tiny.DELIMITERS, ()])
@pytest.mark.parametrize(("read_at", "shift"), [("delimiter", 0), ("first-token", 1)])
def test_the_direction_is_the_difference_of_means(read_at, shift, words):
    tokenizer, model = tiny.tokenizer(words=words), tiny.model()
    reflections, others = [], []
    for trace in TRACES:
        prompt = f"<s><|user|>\n{trace.question}<|stop|><|assistant|>\n<think>\n"
        tokens = tokenizer.encode(prompt + trace.response, add_special_tokens=False)
        _, outputs = reference.forward(model, tokens)
        at = outputs[[position + shift for position in reference.delimiters(tokenizer, tokens, 1)]]
        others += [at[0], at[2]]  # the first step has no delimiter, and the last is left out
        reflections += [at[1], at[3]]

    direction = fit(tiny.reasoner(chat_tokenizer=tokenizer), traces=TRACES, read_at=read_at)
    expected = torch.stack(reflections).mean(0) - torch.stack(others).mean(0)
    torch.testing.assert_close(stacked(direction), expected, atol=1e-4, rtol=0)
    assert [direction.fit[k] for k in ("reflection_steps", "other_steps", "cut_off")] == [16, 16, 0]

    halves = [
        (torch.stack(reflections) - torch.stack(others))
        .unflatten(0, (4, 2, 2))[:, half]
        .mean((0, 1))
        for half in range(2)
    ]
    cosine = torch.cosine_similarity(*(half[:, 1:3].flatten() for half in halves), dim=0)
    assert direction.fit["agreement"] == pytest.approx(cosine.item(), abs=1e-4)


def test_batch_one_and_an_uneven_batch_agree():
    one, many = (
        fit(tiny.reasoner(tiny.talker(), max_batch=size), QUESTIONS, max_tokens=80)
        for size in (1, 5)
    )
    torch.testing.assert_close(stacked(one), stacked(many), atol=1e-5, rtol=0)


def test_generating_and_replaying_agree():
    reasoner = tiny.reasoner(tiny.talker())
    prompts = [datasets.with_instruction(question) for question in QUESTIONS]
    requests = reasoner.requests(prompts, max_tokens=80, seed=0)
    tokens = [[] for _ in requests]
    for index, update in Job(reasoner.engine, requests):
        tokens[index] += update.tokens
    texts = [reasoner.chat.decode(row) for row in tokens]
    # Replay re-tokenises the stripped text, which must give the tokens that were sampled.
    same = [i for i, text in enumerate(texts) if reasoner.chat.encode(text.lstrip()) == tokens[i]]
    generated = fit(reasoner, [QUESTIONS[i] for i in same], max_tokens=80)
    replayed = fit(reasoner, traces=[Trace(prompts[i], texts[i]) for i in same])
    torch.testing.assert_close(stacked(generated), stacked(replayed), atol=1e-5, rtol=0)
    assert generated.fit["cut_off"] == replayed.fit["cut_off"] == len(same)


@pytest.mark.parametrize("template", [tiny.OPENED, tiny.MODEL_OPENS])
def test_traces_fit_alike_with_any_tags_or_none(template):
    reasoner = tiny.reasoner(chat_tokenizer=tiny.tokenizer(template))
    forms = [
        lambda text: text,
        lambda text: "<think>\n" + text,
        lambda text: text.partition("</think>")[0],
        lambda text: "[THINK]" + text.replace("</think>", "[/THINK]"),
    ]
    first, *rest = (
        stacked(fit(reasoner, traces=[Trace(t.question, form(t.response)) for t in TRACES]))
        for form in forms
    )
    for other in rest:
        torch.testing.assert_close(other, first, atol=1e-5, rtol=0)


def test_an_interrupted_fit_resumes(tmp_path):
    def run(out, on_progress, seed=0):
        reasoner = tiny.reasoner(tiny.talker(), max_batch=2)
        return fit(reasoner, QUESTIONS, max_tokens=80, out=out, on_progress=on_progress, seed=seed)

    def interrupt(finished, _tokens):
        if finished == 5:
            raise KeyboardInterrupt

    out, seen = tmp_path / "d", []
    with pytest.raises(KeyboardInterrupt):
        run(out, interrupt)
    assert not out.exists()

    run(out, lambda *progress: seen.append(progress), seed=1)
    assert seen[0] == (0, 0)  # another fit does not take up these sums

    seen.clear()
    run(out, lambda *progress: seen.append(progress))
    assert (seen[0], seen[-1]) == ((5, 0), (8, 3 * 80))
    assert list(tmp_path.iterdir()) == [out]
    torch.testing.assert_close(stacked(Direction.load(out)), stacked(run(None, lambda *_: None)))


def test_a_model_that_hardly_reflects(tmp_path):
    traces = [Trace("Q", "a\n\nb\n\nc\n\nd")] * 6 + [Trace("Q", "a\n\nWait\n\nc")]
    message = r"7 traces gave 1 reflection steps and 12 others.*--keyword"
    with pytest.raises(ReflctrlError, match=message):
        fit(tiny.reasoner(), traces=traces, out=tmp_path / "d")
    assert not list(tmp_path.iterdir())
