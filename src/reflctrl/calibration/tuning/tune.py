"""The stages of tuning, in order."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...engine.protocol import Request
from ...errors import ReflctrlError, TooLittleData
from ...evaluation.answers import gold_in
from ...evaluation.datasets import Problem, builtin_questions, problems_of, sample
from ...files import digest
from ...options import DEFAULT_ACCURACY_DROP, DEFAULT_MAX_TOKENS, PROMPT_DATE
from ...progress import Progress, no_progress
from ...reasoner import Reasoner
from ...steering.control import Control
from ...steering.direction import Direction
from ...steering.gate import Gate
from ..fit import fit
from . import levels, settling
from .inquiry import ANSWER_LEAD, Inquiry, pursue
from .store import Store

Ask = Callable[[Reasoner, Request], Inquiry[Any]]

LEAST_QUESTIONS = 24
_DIRECTION_QUESTIONS = 48  # directions converge long before the gate does
# Part of the names of stored results, so that another release does not take them for its own.
_RECIPES: dict[Callable[..., Any], object] = {
    settling.label_trace: (settling.RECIPE, ANSWER_LEAD),
    levels.second_opinion: ANSWER_LEAD,
    levels.try_candidates: list(map(asdict, levels.CANDIDATES)),
}


def tune(
    reasoner: Reasoner,
    questions: Sequence[str] | None = None,
    answers: Sequence[str | float | None] | None = None,
    *,
    out: str | Path | None = None,
    max_accuracy_drop: float = DEFAULT_ACCURACY_DROP,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    seed: int = 0,
    temperature: float | None = None,
) -> Direction:
    """Fit the gate and choose the levels of effort, which `reasoner` then uses.

    With `out`, the direction is saved there, and the same call resumes after an interruption.
    """
    questions = builtin_questions() if questions is None else questions
    if answers is not None and len(answers) != len(questions):
        raise ReflctrlError(f"there are {len(answers)} answers for {len(questions)} questions")
    # A table's empty cell comes as None, or as NaN, which is unequal to itself.
    golds = (
        "" if a is None or a != a else gold_in(a) for a in (() if answers is None else answers)
    )
    problems = sample(problems_of(questions, golds), len(questions), seed)
    path = Path(out) if out else None
    tuning, before = Tuning(reasoner, path, max_tokens, seed, temperature), reasoner.direction
    try:
        return tuning.run(problems, max_accuracy_drop)
    except BaseException:
        if before:  # in place of a half-made one
            reasoner.use(before, allow_other_model=True)
        raise


def split(problems: list[Problem]) -> tuple[list[Problem], list[Problem], list[Problem]]:
    """A quarter for each round of the gate's fit, and half held out. Repeats are dropped."""
    distinct = list({problem.prompt: problem for problem in problems}.values())
    if len(distinct) < LEAST_QUESTIONS:
        raise ReflctrlError(
            f"tuning needs {LEAST_QUESTIONS} or more different questions, and has {len(distinct)}"
        )
    return distinct[::4], distinct[2::4], distinct[1::2]


def work_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.work")


@dataclass
class Tuning:
    reasoner: Reasoner
    out: Path | None
    max_tokens: int
    seed: int
    temperature: float | None
    progress: Progress = no_progress
    announce: Callable[[str], None] = lambda _stage: None

    def __post_init__(self) -> None:
        self._store = Store(self.out and work_folder(self.out))
        self._gate_name = ""  # stands for the gate in use, and for the vectors that it steers with

    def run(self, problems: list[Problem], max_drop: float) -> Direction:
        """`problems` are in random order."""
        if not 0 <= max_drop <= 100:
            raise ReflctrlError(f"the accuracy drop must be from 0 to 100 points, not {max_drop}")
        first, second, held_out = split(problems)
        for problem in problems:  # so that one that is too long fails now, and not in an hour
            self._request(problem, Control())

        direction = self._directions(first[:_DIRECTION_QUESTIONS])
        self.reasoner.use(direction)
        traces: dict[str, settling.Examples] = {}
        # The second round shows the gate what its own steering does to a trace.
        for stage, own, control in (
            ("unsteered", first, Control(exit_above=1, end_loops=True)),
            ("steered", second, levels.GATED),
        ):
            self.announce(f"Finding where answers settle, in {len(own)} {stage} traces")
            traces |= self._gather([(settling.label_trace, p, control) for p in own])
            direction = self._with_gate(direction, traces)

        self.announce(
            f"Trying {len(levels.CANDIDATES)} settings on {len(held_out)} other questions"
        )
        record = {
            "fit_questions": len(traces),
            "max_accuracy_drop": max_drop,
            "max_tokens": self.max_tokens,
            "precision": self.reasoner.engine.precision,
            "seed": self.seed,
            **self._measure(held_out),
        }
        efforts = levels.choose(record["curve"], max_drop)
        direction = replace(direction, efforts=efforts, tuning=record)
        if self.out:
            direction.save(self.out)
        self.reasoner.use(direction)
        return direction

    def _directions(self, problems: list[Problem]) -> Direction:
        """The reasoner's own direction, with whatever that lacks fitted."""
        given = self.reasoner.direction
        if given is None or given.sentence is None:
            self.announce(f"Fitting the directions on {len(problems)} traces")
            fitted = self._fit(problems)
            if fitted.sentence is None:
                raise TooLittleData("too few sentences open with a reflection; use more questions")
            given = replace(given, sentence=fitted.sentence) if given else fitted
        engine = self.reasoner.engine
        gate = settling.blank_gate(*engine.shape)
        return replace(given, model=engine.identity, gate=gate, efforts={}, tuning={})

    def _fit(self, problems: list[Problem]) -> Direction:
        names = [self._name(fit, self._request(problem, Control())) for problem in problems]
        name = f"directions-{digest([names, self.reasoner.keywords.words])}"
        if name in self._store and (path := self._store.path(name)):
            return Direction.load(path)
        with self.progress(len(problems), self.max_tokens) as on_progress:
            return fit(
                self.reasoner,
                [problem.question for problem in problems],
                out=self._store.path(name),
                max_tokens=self.max_tokens,
                seed=self.seed,
                temperature=self.temperature,
                on_progress=on_progress,
            )

    def _with_gate(self, direction: Direction, traces: dict[str, settling.Examples]) -> Direction:
        name = f"gate-{digest([list(traces), [each.tolist() for each in direction.kinds]])}"
        if name in self._store:
            fitted = self._store[name]
        else:
            self._store[name] = fitted = settling.fit_gate(list(traces.values()))
        blank = settling.blank_gate(*self.reasoner.engine.shape)
        gate = Gate(blank.depth, torch.from_numpy(fitted["weights"]), fitted["bias"].item())
        self._gate_name, direction = name, replace(direction, gate=gate)
        self.reasoner.use(direction)
        return direction

    def _measure(self, problems: list[Problem]) -> dict[str, Any]:
        asks = (levels.respond, Control()), (levels.try_candidates, levels.GATED)
        tasks: list[tuple[Ask, Problem, Control]] = []
        for problem in problems:
            tasks += [(ask, problem, control) for ask, control in asks]
            tasks += [(levels.second_opinion, problem, Control())] * (not problem.gold)
        results, rows = iter(self._gather(tasks).values()), []
        for problem in problems:
            plain, candidates = next(results), next(results)
            if gold := problem.gold or next(results):
                rows.append((replace(problem, gold=gold), plain, candidates))
        if len(rows) < LEAST_QUESTIONS // 4:
            raise TooLittleData(
                f"only {len(rows)} of {len(problems)} held-out questions led to a short answer"
            )
        return {
            "held_out_questions": len(rows),
            "with_answers": sum(bool(problem.gold) for problem in problems),
            "curve": levels.curve(*map(list, zip(*rows, strict=True))),
        }

    def _gather(self, tasks: list[tuple[Ask, Problem, Control]]) -> dict[str, Any]:
        """Each task's result by its name, in order. Only those that are not stored are run."""
        requests = [(ask, self._request(problem, control)) for ask, problem, control in tasks]
        named = {self._name(ask, request): (ask, request) for ask, request in requests}
        results = {name: self._store[name] for name in named if name in self._store}
        todo = [name for name in named if name not in results]
        with self.progress(len(named), self.max_tokens) as on_progress:
            tokens = 0

            def count(more: int) -> None:
                nonlocal tokens
                tokens += more
                if more:
                    on_progress(len(results), tokens)

            on_progress(len(results), tokens)
            inquiries = (
                ask(self.reasoner, request) for ask, request in map(named.__getitem__, todo)
            )
            for index, result in pursue(self.reasoner.engine, inquiries, count):
                self._store[todo[index]] = results[todo[index]] = result
        return {name: results[name] for name in named}

    def _request(self, problem: Problem, control: Control) -> Request:
        (request,) = self.reasoner.requests(
            problem.prompt,
            control=control,
            max_tokens=self.max_tokens,
            seed=self.seed,
            temperature=self.temperature,
            date=PROMPT_DATE,
        )
        return replace(request, capture=None)

    def _name(self, ask: Callable[..., Any], request: Request) -> str:
        engine, control = self.reasoner.engine, request.control
        tags = asdict(self.reasoner.chat.tags)
        model = engine.fingerprint, engine.precision, tags, self._gate_name * control.steers
        asked = list(request.prompt), request.max_tokens, request.seed, asdict(request.sampling)
        return f"{ask.__name__}-{digest([model, asked, asdict(control), _RECIPES.get(ask)])}"
