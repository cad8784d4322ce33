"""`load()` and the `Reasoner` that it returns: questions in, responses out."""

import datetime
import secrets
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

from .engine.job import Job
from .engine.local import checkpoint
from .engine.local.device import choose_device
from .engine.local.engine import LocalEngine
from .engine.local.setup import Settings, warm_up
from .engine.protocol import Engine, Request, Update
from .errors import ReflctrlError
from .options import (
    DEFAULT_MAX_BATCH,
    DEFAULT_MAX_TOKENS,
    DEFAULT_MODEL,
    Effort,
    EngineName,
    Precision,
    require_choice,
    require_count,
)
from .reasoning.chat import ChatFormat, Conversation
from .reasoning.steps import DEFAULT_KEYWORDS, Keywords
from .reasoning.tags import Tags
from .reasoning.transcript import Response, Transcript
from .steering.control import Control
from .steering.direction import Direction
from .steering.efforts import control_for


def load(
    model: str | Path = DEFAULT_MODEL,
    *,
    direction: Direction | str | Path | None = None,
    engine: EngineName = "local",
    precision: Precision | None = "auto",
    device: str | None = None,
    tags: Tags | None = None,
    keywords: Iterable[str] | None = None,
    allow_other_model: bool = False,
    max_batch: int = DEFAULT_MAX_BATCH,
    cache_bytes: int | None = None,
    draft: bool = False,
) -> "Reasoner":
    """Load a model from the hub or a folder. docs/python.md describes the options."""
    precision = precision or "auto"
    require_choice("engine", engine, EngineName)
    require_choice("precision", precision, Precision)
    settings = Settings(choose_device(device), precision == "int8", max_batch, cache_bytes, draft)
    if isinstance(direction, str | Path):
        direction = Direction.load(direction)
    with ThreadPoolExecutor(1) as meanwhile:  # loading mostly waits on the hub
        meanwhile.submit(warm_up, settings)
        chat = ChatFormat(checkpoint.load_tokenizer(str(model)), tags)
        weights = checkpoint.load_model(str(model), precision)
    direction = direction or Direction.bundled_for(weights)
    direction = direction and direction.suiting(weights, allow_other_model)
    if keywords is None:
        keywords = (direction.fit if direction else {}).get("keywords", DEFAULT_KEYWORDS)
    return Reasoner(LocalEngine(weights, chat, direction, settings), direction, Keywords(keywords))


class Reasoner:
    def __init__(self, engine: Engine, direction: Direction | None, keywords: Keywords) -> None:
        self.engine, self.direction, self.keywords = engine, direction, keywords
        self.chat = engine.rule.chat

    def use(self, direction: Direction, allow_other_model: bool = False) -> None:
        """Steer with another direction, without loading the model again."""
        direction.check(self.engine.identity, self.engine.shape, allow_other_model)
        self.engine.use(direction)
        self.direction = direction

    def control_for(
        self, effort: Effort | None, strength: float | None = None, control: Control | None = None
    ) -> Control:
        return control_for(self.direction, self.engine.identity.name, effort, strength, control)

    def generate(
        self,
        questions: str | Iterable[Conversation],
        strength: float | Sequence[float] | None = None,
        *,
        effort: Effort | Sequence[Effort | None] | None = None,
        control: Control | Sequence[Control] | None = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        seed: int | Sequence[int] | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        date: datetime.date | None = None,
    ) -> list[Response]:
        """Answer all the questions in one continuous batch, and return the responses in order.

        A question is a string or a list of chat messages. `strength`, `effort`, `control` and
        `seed` take one value for all or one for each.
        """
        requests = self.requests(
            questions,
            strength,
            effort=effort,
            control=control,
            max_tokens=max_tokens,
            seed=seed,
            temperature=temperature,
            top_p=top_p,
            date=date,
        )
        responses = dict(self.run(requests))
        return [responses[index] for index in range(len(requests))]

    def stream(
        self,
        questions: str | Iterable[Conversation],
        strength: float | Sequence[float] | None = None,
        **options: Any,
    ) -> Iterator[tuple[int, Response]]:
        """As `generate`, but yield each question's index and its response so far as it grows.

        Closing the iterator cancels what is unfinished.
        """
        return self.run(self.requests(questions, strength, **options), partial=True)

    def requests(
        self,
        questions: str | Iterable[Conversation],
        strength: float | Sequence[float] | None = None,
        *,
        effort: Effort | Sequence[Effort | None] | None = None,
        control: Control | Sequence[Control] | None = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        seed: int | Sequence[int] | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        date: datetime.date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[Request]:
        """The engine's requests, all checked, so that a bad one fails before any work is done."""
        require_count("max_tokens", max_tokens, 1)
        conversations = _conversations(questions)
        given: dict[str, Any] = {"temperature": temperature, "top_p": top_p}
        sampling = replace(
            self.engine.sampling, **{k: v for k, v in given.items() if v is not None}
        )
        count, requests = len(conversations), []
        repeats: Counter[Any] = Counter()
        written: tuple[Conversation, bool] | None = None
        for conversation, own_seed, *choice in zip(
            conversations,
            _one_each("seed", secrets.randbits(64) if seed is None else seed, count),
            _one_each("effort", effort, count),
            _one_each("strength", strength, count),
            _one_each("control", control, count),
            strict=True,
        ):
            own_control = self.control_for(*choice)
            # Drawn from the question and not from its place in the batch, so that it gets the same
            # response alone. Repeats differ; one question under two controls shares its draws.
            origin = f"{own_seed} {conversation}"
            digest = blake2b(f"{repeats[origin, own_control]} {origin}".encode(), digest_size=8)
            repeats[origin, own_control] += 1
            if written != (conversation, own_control.think):
                written = conversation, own_control.think
                # A tenth of the size of a list, which counts when there are thousands.
                prompt = array("i", self.chat.prompt(*written, date, variables))
            request = Request(
                prompt, max_tokens, own_control, sampling, int.from_bytes(digest.digest())
            )
            if self.direction and self.direction.probe:
                request = replace(request, capture="closing-tag")
            self.engine.check(request)
            requests.append(request)
        return requests

    def run(
        self,
        requests: Sequence[Request],
        partial: bool = False,
        on_update: Callable[[int, Update], None] = lambda index, update: None,
    ) -> Iterator[tuple[int, Response]]:
        """Yield each response as it finishes, and with `partial` also whenever it grows."""
        transcripts: dict[int, Transcript] = {}
        for index, update in Job(self.engine, requests):
            if index not in transcripts:
                transcripts[index] = self.transcript(requests[index])
            transcripts[index].extend(update.tokens, update.finish_reason)
            self.note_readings(transcripts[index], requests[index], update)
            on_update(index, update)
            if update.finish_reason:
                yield index, transcripts.pop(index).response()
            elif partial:
                yield index, transcripts[index].response()

    def note_readings(self, transcript: Transcript, request: Request, update: Update) -> None:
        transcript.note_settled(update.settled)
        if self.direction and request.capture == "closing-tag":
            for outputs in update.activations.values():
                transcript.confidence = self.direction.confidence(outputs)

    def transcript(self, request: Request) -> Transcript:
        rule = self.engine.rule
        phase = rule.phase(rule.state_after(request.prompt))
        return Transcript(self.chat, phase, self.engine.stop_tokens, self.keywords)


def _conversations(questions: str | Iterable[Conversation]) -> list[Conversation]:
    conversations = list[Conversation]([questions] if isinstance(questions, str) else questions)
    for number, question in enumerate(conversations, 1):
        if isinstance(question, str):
            if not question.strip():
                raise ReflctrlError(f"question {number} is empty")
        elif not (
            isinstance(question, Sequence)
            and question
            and all(isinstance(message, Mapping) and "role" in message for message in question)
        ):
            raise ReflctrlError(
                f"question {number} is neither a string nor a list of chat messages "
                "(one conversation is passed as [messages])"
            )
    return conversations


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value] * count
    if len(values := list(value)) != count:
        raise ReflctrlError(f"{name} has {len(values)} values for {count} questions")
    return values
