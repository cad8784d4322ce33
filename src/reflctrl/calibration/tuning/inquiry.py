"""Inquiries: series of requests in which each depends on how the one before came out."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from ...engine.job import Job
from ...engine.protocol import Engine, Request, Update
from ...evaluation.answers import final_answer
from ...reasoner import Reasoner
from ...reasoning.phases import Phase

T = TypeVar("T")
ANSWER_LEAD, _ANSWER_TOKENS = "The final answer is \\boxed{", 32


class Run:
    """A request, and what has come of it so far."""

    def __init__(self, reasoner: Reasoner, request: Request) -> None:
        self.request = replace(request, share=True)  # later runs start from parts of this one
        self.transcript = reasoner.transcript(request)
        self.tokens: list[int] = []
        self.settled: dict[int, float] = {}

    def take(self, update: Update) -> bool:
        """Returns whether it has all that it needs."""
        self.transcript.extend(update.tokens, update.finish_reason)
        self.tokens += update.tokens
        self.settled |= update.settled
        return bool(update.finish_reason)


class Thinking(Run):
    """Stops where the answer would begin."""

    def take(self, update: Update) -> bool:
        finished = super().take(update)
        return finished or self.transcript.text.phase is Phase.ANSWER


class _Box(Run):
    """Stops when the box that its replay opened is closed. It spares decoding the replay."""

    def __init__(self, reasoner: Reasoner, request: Request) -> None:
        super().__init__(reasoner, request)
        self.contents: str | None = None
        self._decode = reasoner.chat.decode

    def take(self, update: Update) -> bool:
        self.tokens += update.tokens
        answer = final_answer(ANSWER_LEAD + self._decode(self.tokens[len(self.request.replay) :]))
        self.contents = answer.text if answer else None
        return bool(update.finish_reason or answer)


Inquiry = Generator[Run, None, T]  # it is resumed when the run that it yielded is done


def forced_answer(reasoner: Reasoner, run: Run, length: int) -> Inquiry[str | None]:
    """What the model boxes if it must do so at once, after `length` tokens of a run's thinking."""
    chat, rule, request = reasoner.chat, reasoner.engine.rule, run.request
    replay: list[int] = []
    state = rule.state_after(request.prompt)
    for token in run.tokens[:length]:
        if rule.phase(state) is not Phase.ANSWER:  # guesses may have run on past the closing tag
            replay.append(token)
            (state,) = rule.follow(state, [token])
    replay += rule.closing_tokens(state)
    replay += chat.encode(("".join(chat.tags.before_answer) or "\n\n") + ANSWER_LEAD)
    greedy = replace(request.sampling, temperature=0)
    control = request.control.steering
    box = _Box(reasoner, Request(request.prompt, _ANSWER_TOKENS, control, greedy, replay=replay))
    if len(request.prompt) + len(replay) < reasoner.engine.context:
        yield box
    return box.contents


def pursue(
    engine: Engine, inquiries: Iterable[Inquiry[T]], on_tokens: Callable[[int], None]
) -> Iterator[tuple[int, T]]:
    """Run them in one continuous batch, and yield each one's index and result as it ends."""
    current: dict[int, tuple[Inquiry[T], Run]] = {}

    def first_requests() -> Iterator[Request]:
        for index, inquiry in enumerate(inquiries):
            current[index] = inquiry, next(inquiry)
            yield current[index][1].request

    job = Job(engine, first_requests())
    for index, update in job:
        inquiry, run = current[index]
        replayed = max(len(run.request.replay) - len(run.tokens), 0)
        on_tokens(len(update.tokens[replayed:]))
        if run.take(update):
            job.cancel(index)
            try:
                current[index] = inquiry, next(inquiry)
            except StopIteration as end:
                del current[index]
                result: Any = end.value
                yield index, result
            else:
                job.put(index, current[index][1].request)
