"""However requests are batched, cached, preempted or guessed at, each gets what it gets alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny

from reflctrl import Control, ReflctrlError
from reflctrl.engine.job import Job
from reflctrl.engine.local.blocks import BLOCK

BLOCK_BYTES = BLOCK * tiny.LAYERS * 2 * (16 + 32) * 4
PREFIX = "A long shared introduction to the question. " * 3
QUESTIONS = [PREFIX + "Why?", PREFIX + "Why?", "Short", PREFIX + "How?" * 20, "Short"]
CONTROLS = [Control(), Control(-30), Control(20), Control(nowait=True), Control(budget=30)]


def generate(reasoner, picks=range(5)):
    questions, controls = [QUESTIONS[i] for i in picks], [CONTROLS[i] for i in picks]
    return reasoner.generate(questions, control=controls, max_tokens=90, seed=1)


def without_guesses(reasoner):
    scheduler = reasoner.engine._scheduler
    scheduler.limits = replace(scheduler.limits, free_rows=0)
    return reasoner


def record_passes(reasoner):
    passes, forward = [], reasoner.engine._runner.forward
    reasoner.engine._runner.forward = lambda *given: passes.append(given[0]) or forward(*given)
    return passes


def is_idle(reasoner):
    scheduler = reasoner.engine._scheduler
    pool = scheduler.pool
    return not scheduler.running and not scheduler.waiting and pool.available == pool.capacity


@pytest.fixture(scope="module")
def alone():
    responses = [generate(without_guesses(tiny.reasoner(tiny.talker())), [i])[0] for i in range(5)]
    assert responses[0].thinking != responses[1].thinking  # steering does change the text
    return responses


@pytest.mark.parametrize("max_batch", [2, 64])
def test_batched_and_then_cached(alone, max_batch):
    reasoner = tiny.reasoner(tiny.talker(), max_batch=max_batch)
    assert generate(reasoner) == alone
    assert generate(reasoner, range(4, -1, -1)) == alone[::-1]
    assert is_idle(reasoner)


def test_preempted(alone):
    reasoner = tiny.reasoner(tiny.talker(), cache_bytes=13 * BLOCK_BYTES)
    scheduler, preempted = reasoner.engine._scheduler, []
    preempt = scheduler._preempt
    scheduler._preempt = lambda sequence: preempted.append(sequence) or preempt(sequence)
    assert generate(reasoner) == alone
    assert any(sequence.request.control.strength for sequence in preempted)
    caches = reasoner.engine._runner._caches.values()
    assert sum(part.nbytes for cache in caches for part in cache._stored) <= 13 * BLOCK_BYTES


def test_preemption_and_guesses_capture_each_delimiter_once():
    def captured(reasoner):
        requests = reasoner.requests(QUESTIONS, max_tokens=90, seed=1)
        job = Job(reasoner.engine, [replace(r, capture="sentence-end") for r in requests])
        found = [(i, k, v.sum().item()) for i, update in job for k, v in update.activations.items()]
        return [number for entry in sorted(found) for number in entry]

    expected = captured(without_guesses(tiny.reasoner(tiny.talker())))
    assert len(expected) > 60
    tight = tiny.reasoner(tiny.talker(), cache_bytes=13 * BLOCK_BYTES, draft=True)
    assert captured(tight) == pytest.approx(expected, abs=1e-3)


def test_guesses_save_passes_and_change_nothing(alone):
    reasoner = tiny.reasoner(tiny.talker())
    passes = record_passes(reasoner)
    assert generate(reasoner, [1]) == [alone[1]]
    assert len(passes) < alone[1].thinking_tokens


@pytest.mark.parametrize("picks", [[0], [1], [3], [4], [1, 2], [0, 3, 4]])
def test_drafts_change_nothing(alone, picks):
    assert generate(tiny.reasoner(tiny.talker(), draft=True), picks) == [alone[i] for i in picks]


def test_most_drafts_are_kept():
    updates = list(tiny.reasoner(draft=True).stream("Q", max_tokens=90, temperature=0))
    assert updates[-1][1].finish_reason == "length"
    assert len(updates) < 90 / 2


def test_a_shared_prefix_is_computed_once():
    reasoner = tiny.reasoner()
    passes = record_passes(reasoner)
    reasoner.generate([PREFIX + str(number) for number in range(8)], max_tokens=1)
    length = len(reasoner.chat.prompt(PREFIX + "0"))
    shared = len(PREFIX) // BLOCK * BLOCK
    assert (
        sum(len(chunk.tokens) for chunks in passes for chunk in chunks) == 8 * length - 7 * shared
    )


def test_the_cache_grows_with_use_and_not_with_the_number_of_requests():
    reasoner = tiny.reasoner(max_batch=2)
    reasoner.generate([f"{number} {PREFIX}" for number in range(30)], max_tokens=2)
    assert reasoner.engine._scheduler.pool.extent <= 16


def test_a_free_place_is_filled_while_others_still_run():
    reasoner = tiny.reasoner(tiny.talker(), max_batch=2)
    requests = reasoner.requests(["a", "b", "c"], max_tokens=3, seed=0)
    requests[0] = replace(requests[0], max_tokens=80)
    assert [index for index, _ in reasoner.run(requests)] == [1, 2, 0]


def test_a_stream_grows_into_the_whole_response(alone):
    reasoner = tiny.reasoner(tiny.talker())
    parts = [
        r for _, r in reasoner.stream(QUESTIONS[4], control=CONTROLS[4], max_tokens=90, seed=1)
    ]
    assert len(parts) > 10
    assert parts[-1] == alone[4]
    assert all(alone[4].thinking.startswith(p.thinking) for p in parts)
    assert all(alone[4].answer.startswith(p.answer) for p in parts)


def test_closing_a_stream_frees_its_requests():
    reasoner = tiny.reasoner(tiny.talker())
    stream = reasoner.stream(QUESTIONS, max_tokens=500)
    next(stream)
    assert not is_idle(reasoner)
    stream.close()
    assert is_idle(reasoner)


def test_an_interrupted_pass_leaves_no_half_written_prefix(alone):
    model = tiny.talker()
    reasoner = tiny.reasoner(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(reasoner)
    assert generate(reasoner) == alone


def test_threads_share_the_engine(alone):
    reasoner = tiny.reasoner(tiny.talker())
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda index: generate(reasoner, [index])[0], range(5))) == alone


def test_a_stop_token_ends_the_response_and_is_counted():
    model = tiny.talker()
    model.generation_config.eos_token_id = tiny.tokenizer().convert_tokens_to_ids([" so"])
    responses = tiny.reasoner(model).generate(QUESTIONS, seed=0, max_tokens=500)
    assert {response.finish_reason for response in responses} == {"stop"}
    assert all(r.thinking_tokens and " so" not in r.thinking for r in responses)


def test_seeds():
    reasoner = tiny.reasoner()

    def thinking(seed):
        return [r.thinking for r in reasoner.generate(["a", "a"], max_tokens=20, seed=seed)]

    assert thinking(1) == thinking(1)
    assert len({*thinking(1), *thinking(2), *thinking(None), *thinking(None)}) == 8
    assert thinking([1, 2]) == [thinking(1)[0], thinking(2)[0]]


def test_a_response_ends_at_the_context():
    reasoner = tiny.reasoner(tiny.talker())
    question = "x" * 980
    (response,) = reasoner.generate(question)
    assert response.finish_reason == "length"
    assert response.thinking_tokens == 1024 - len(reasoner.chat.prompt(question))


@pytest.mark.parametrize(
    ("questions", "options", "message"),
    [
        (["ok", "x" * 2000], {}, r"2,0\d\d tokens, but the context .* holds 1,024"),
        (["ok"], {"max_tokens": 500}, "memory to cache 320"),
        (["ok", " "], {}, "question 2 is empty"),
        ([{"role": "user", "content": "a"}], {}, "neither a string nor"),
        (["a", "b"], {"strength": [1]}, "1 values for 2 questions"),
        (["a"], {"strength": float("nan")}, "finite"),
        (["a"], {"strength": "low"}, "finite"),
        (["a"], {"max_tokens": 0}, "max_tokens"),
        (["a"], {"temperature": -1}, "temperature"),
        (["a"], {"control": Control(1, layers=[4])}, "no layer 4"),
    ],
)
def test_bad_requests_are_refused_before_any_work(questions, options, message):
    reasoner = tiny.reasoner(cache_bytes=10 * BLOCK_BYTES)
    passes = record_passes(reasoner)
    with pytest.raises(ReflctrlError, match=message):
        reasoner.generate(questions, **{"max_tokens": 5} | options)
    assert not passes
