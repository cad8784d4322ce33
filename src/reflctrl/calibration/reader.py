"""Labelling one trace's steps while it is generated."""

from torch import Tensor

from ..engine.protocol import Request, Update
from ..reasoner import Reasoner
from ..reasoning.phases import Phase
from ..reasoning.steps import BLANK_LINE, split_steps
from .sums import StepSums


class TraceReader:
    """Adds each step's activation to `sums` as soon as a later step shows that it is not the last.

    The first step is left out because no delimiter precedes it, and the last because it is the
    conclusion.
    """

    def __init__(self, reasoner: Reasoner, request: Request) -> None:
        self.sums = StepSums()
        self._transcript = reasoner.transcript(request)
        self._keywords = reasoner.keywords
        self._lengths: list[int] = []  # of the thinking's text, at each position
        self._unlabelled: dict[int, Tensor] = {}  # by step
        self._lag = int(request.capture == "first-token")  # positions since the delimiter

    @property
    def thinking_ended(self) -> bool:
        return self._transcript.text.phase is Phase.ANSWER

    def read(self, update: Update) -> None:
        text = self._transcript.text
        for token in update.tokens:
            self._transcript.extend([token])
            self._lengths.append(len(text.thinking))
        for position, activation in update.activations.items():
            before = text.thinking[: self._lengths[position - self._lag]].rpartition(BLANK_LINE)[0]
            # Of several delimiters in a row, the last is the one that produces the step.
            if step := len(split_steps(before)):
                self._unlabelled[step] = activation
        if update.activations or update.finish_reason or self.thinking_ended:
            steps = split_steps(text.thinking)
            for step in [step for step in self._unlabelled if step < len(steps) - 1]:
                self.sums.add(self._unlabelled.pop(step), self._keywords.is_reflection(steps[step]))
