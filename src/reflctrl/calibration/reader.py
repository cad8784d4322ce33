"""Labelling one trace's steps and sentences while it is generated."""

from torch import Tensor

from ..engine.protocol import Request, Update
from ..reasoner import Reasoner
from ..reasoning.phases import Phase
from ..reasoning.steps import BLANK_LINE, OPENING_KEYWORDS, Keywords, split_steps
from .sums import StepSums

_OPENING = 5  # tokens of a sentence, in which a keyword marks it as a reflection


class TraceReader:
    """Adds each activation to a sum as soon as the text that follows has settled its label.

    The first step is left out because no delimiter precedes it, and the last because it is the
    conclusion.
    """

    def __init__(self, reasoner: Reasoner, request: Request) -> None:
        self.steps, self.sentences = StepSums(), StepSums()
        self._transcript = reasoner.transcript(request)
        self._keywords = reasoner.keywords
        self._openings = Keywords([*OPENING_KEYWORDS, *reasoner.keywords.words])
        self._steps: dict[int, Tensor] = {}  # unlabelled, by number
        self._sentence_ends: dict[int, Tensor] = {}  # unlabelled, by position
        self._lag = int(request.capture == "first-token")  # positions since the delimiter

    @property
    def thinking_ended(self) -> bool:
        return self._transcript.text.phase is Phase.ANSWER

    def read(self, update: Update) -> None:
        self._transcript.extend(update.tokens)
        for position, activation in update.activations.items():
            # Of several delimiters in a row, the last is the one that produces the step.
            if step := self._step_after(position - self._lag):
                self._steps[step] = activation
            if not self._lag:
                self._sentence_ends[position] = activation
        if update.activations or update.finish_reason or self.thinking_ended:
            self._label_steps()
            self._label_sentences()

    def _step_after(self, position: int) -> int | None:
        """The number of the step that follows, if the token there is a delimiter."""
        before, _, rest = self._transcript.thinking_until(position).rpartition(BLANK_LINE)
        own = self._transcript.thinking_between(position - 1, position)
        return len(split_steps(before)) if len(rest) < len(own) else None

    def _label_steps(self) -> None:
        steps = split_steps(self._transcript.text.thinking)
        for step in [step for step in self._steps if step < len(steps) - 1]:
            self.steps.add(self._steps.pop(step), self._keywords.is_reflection(steps[step]))

    def _label_sentences(self) -> None:
        transcript = self._transcript
        for position in [p for p in self._sentence_ends if p + _OPENING < len(transcript.lengths)]:
            activation = self._sentence_ends.pop(position)
            opening = transcript.thinking_between(position, position + _OPENING)
            if opening.strip() and transcript.ends_sentence(position):
                self.sentences.add(activation, self._openings.is_reflection(opening))
