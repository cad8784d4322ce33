"""One response as a client sees it: text that only ever grows, and how it ended."""

from typing import Any, NamedTuple

from ..engine.protocol import Request, Update
from ..reasoner import Reasoner
from ..reasoning.phases import partial_tag
from ..reasoning.steps import split_steps
from .tools import Call, CallFinder


class Delta(NamedTuple):
    thinking: str
    answer: str


class Choice:
    """Its deltas join up to `thinking` and `answer`, which have no white space at their ends."""

    def __init__(
        self,
        reasoner: Reasoner,
        request: Request,
        stops: list[str],
        finder: CallFinder | None,
        most_calls: int | None,
    ) -> None:
        self.request, self.transcript = request, reasoner.transcript(request)
        self.thinking = self.answer = ""
        self.calls: list[Call] = []
        self.finish_reason: str | None = None
        self._reasoner, self._stops = reasoner, stops
        self._finder, self._most_calls = finder, most_calls

    def take(self, update: Update) -> Delta:
        answer, stopped = "", False
        for token in update.tokens:  # one by one, so that none after a stop string is counted
            self.transcript.extend([token])
            answer, stopped = self._until_stop()
            if stopped:
                break
        else:
            self.transcript.extend([], update.finish_reason)
            answer, stopped = self._until_stop()
        self._reasoner.note_readings(self.transcript, self.request, update)
        self.finish_reason = "stop" if stopped else update.finish_reason

        thinking, answer = self.transcript.text.thinking.strip(), self._visible(answer).strip()
        delta = Delta(thinking[len(self.thinking) :], answer[len(self.answer) :])
        self.thinking, self.answer = thinking, answer
        return delta

    def steps(self) -> list[dict[str, Any]]:
        settled, keywords = iter(self.transcript.response().settled), self._reasoner.keywords
        return [
            {"reflection": keywords.is_reflection(step), "settled": next(settled, None)}
            for step in split_steps(self.thinking)
        ]

    def _until_stop(self) -> tuple[str, bool]:
        """Stop strings act on the answer alone: most of them would cut the thinking short."""
        answer = self.transcript.text.answer.lstrip()
        found = [place for stop in self._stops if (place := answer.find(stop)) >= 0]
        return answer[: min(found, default=None)], bool(found)

    def _visible(self, answer: str) -> str:
        """Without what may yet turn out to be a stop string or a call."""
        if not self.finish_reason:
            held = (partial_tag(answer, stop) for stop in self._stops)
            answer = answer.removesuffix(max(held, key=len, default=""))
        if not self._finder:
            return answer
        self._finder.read(answer, final=bool(self.finish_reason))
        if not self.finish_reason:
            return self._finder.before
        answer, calls = self._finder.result(answer)
        self.calls = calls[: self._most_calls]
        if calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        return answer
