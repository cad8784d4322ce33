"""Fitting a direction, in the same pass that generates or replays the traces."""

from array import array
from collections.abc import Sequence
from dataclasses import asdict, replace
from hashlib import blake2b
from pathlib import Path

from ..engine.job import Job
from ..engine.protocol import Request
from ..errors import ReflctrlError, TooLittleData
from ..evaluation.datasets import Trace, builtin_questions, with_instruction
from ..options import DEFAULT_MAX_TOKENS, PROMPT_DATE, ReadAt, require_choice, require_count
from ..progress import OnProgress
from ..reasoner import Reasoner
from ..reasoning.phases import Phase
from ..reasoning.transcript import thinking_of
from ..steering.direction import Direction
from ..steering.rule import Capture
from .reader import TraceReader
from .sums import Progress

MIN_STEPS = 10  # of each kind


def fit(
    reasoner: Reasoner,
    questions: Sequence[str] | None = None,
    *,
    traces: Sequence[Trace] | None = None,
    out: str | Path | None = None,
    read_at: ReadAt = "delimiter",
    max_tokens: int = DEFAULT_MAX_TOKENS,
    seed: int = 0,
    temperature: float | None = None,
    on_progress: OnProgress = lambda finished, tokens: None,
) -> Direction:
    """Fit on `traces`, or on the model's own thinking about `questions` (else the built-in ones).

    With `out`, the direction is saved there, and the same call resumes after an interruption.
    `on_progress` gets the traces finished so far and the tokens that this call has run.
    """
    require_choice("read_at", read_at, ReadAt)
    require_count("max_tokens", max_tokens, 1)
    if traces is None:
        questions = builtin_questions() if questions is None else questions
        prompts = map(with_instruction, [questions] if isinstance(questions, str) else questions)
        requests = reasoner.requests(
            prompts, max_tokens=max_tokens, seed=seed, temperature=temperature, date=PROMPT_DATE
        )
        source = {"source": "generated", "seed": seed}
    elif questions is None:
        requests = [_replay(reasoner, trace, max_tokens) for trace in traces]
        source = {"source": "replayed"}
    else:
        raise ReflctrlError("give questions or traces, not both")
    # Each delimiter ends a sentence, so one capture serves both directions.
    capture: Capture = "sentence-end" if read_at == "delimiter" else read_at
    requests = [replace(request, capture=capture) for request in requests]

    store = _progress_path(Path(out), reasoner, requests) if out else None
    progress = _read_all(reasoner, requests, store, on_progress)
    sums = progress.halves[0] + progress.halves[1]
    other_steps, reflection_steps = sums.counts.tolist()
    if min(other_steps, reflection_steps) < MIN_STEPS:
        if store:
            store.unlink()
        raise TooLittleData(
            f"too few steps to fit: {len(requests)} traces gave {reflection_steps} reflection "
            f"steps and {other_steps} others, and each kind needs {MIN_STEPS}. Use more or harder "
            "questions, a higher --max-tokens, or the model's own words for reflection (--keyword)"
        )
    record = {
        **source,
        "traces": len(requests),
        "cut_off": progress.cut_off,
        "reflection_steps": reflection_steps,
        "other_steps": other_steps,
        "agreement": progress.agreement(),
        "keywords": list(reasoner.keywords.words),
        "read_at": read_at,
        "max_tokens": max_tokens,
        "precision": reasoner.engine.precision,
    }
    if traces is None:
        record["sampling"] = asdict(requests[0].sampling)
    attn, mlp = sums.difference()
    sentence = None
    if progress.sentences.counts.min() >= MIN_STEPS:
        sentence = progress.sentences.difference()
        record["other_sentences"], record["reflection_sentences"] = (
            progress.sentences.counts.tolist()
        )
    direction = Direction(attn, mlp, reasoner.engine.identity, record, sentence=sentence)
    if out and store:
        direction.save(out)
        store.unlink()
    return direction


def _replay(reasoner: Reasoner, trace: Trace, max_tokens: int) -> Request:
    chat, rule = reasoner.chat, reasoner.engine.rule
    prompt = chat.prompt(trace.question, date=PROMPT_DATE)
    opened = rule.phase(rule.state_after(prompt)) is Phase.THINKING
    thinking, closed = thinking_of(trace.response, chat.tags)
    text = ("" if opened else chat.tags.open + "\n") + thinking + f"\n{chat.tags.close}" * closed
    request = Request(array("i", prompt), 0, replay=array("i", chat.encode(text)[:max_tokens]))
    reasoner.engine.check(request)
    return request


def _progress_path(out: Path, reasoner: Reasoner, requests: list[Request]) -> Path:
    """Named after all that decides the sums, so that no other fit can resume from it."""
    engine = reasoner.engine
    digest = blake2b(digest_size=6)
    for part in (engine.identity.samples, engine.precision, reasoner.keywords.words, *requests):
        digest.update(repr(part).encode())
    return out.with_name(f"{out.name}.{digest.hexdigest()}.partial")


def _read_all(
    reasoner: Reasoner,
    requests: list[Request],
    store: Path | None,
    on_progress: OnProgress,
) -> Progress:
    progress = Progress.load(store) if store and store.exists() else Progress()
    if store:
        progress.save(store)  # a folder that cannot be written to should fail now, not in an hour
    numbers = sorted(set(range(len(requests))) - set(progress.finished))
    readers: dict[int, TraceReader] = {}
    tokens = 0
    on_progress(len(progress.finished), tokens)
    job = Job(reasoner.engine, (requests[number] for number in numbers))
    for index, update in job:
        if index not in readers:
            readers[index] = TraceReader(reasoner, requests[numbers[index]])
        reader = readers[index]
        reader.read(update)
        tokens += len(update.tokens)
        if reader.thinking_ended or update.finish_reason:
            job.cancel(index)  # the answer adds nothing to the fit
            progress.add(numbers[index], reader.steps, reader.sentences, not reader.thinking_ended)
            del readers[index]
            if store:
                progress.save(store)
        on_progress(len(progress.finished), tokens)
    return progress
