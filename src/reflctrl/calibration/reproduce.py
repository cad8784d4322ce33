"""The paper's whole study, as plans for one batch."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..errors import TooLittleData
from ..evaluation import paper
from ..evaluation.arms import arms_of
from ..evaluation.datasets import Dataset, load_dataset, read_questions, sample
from ..evaluation.run import Plan, evaluate
from ..files import make_folder
from ..options import Part, ReadAt
from ..progress import Progress
from ..reasoner import Reasoner
from ..steering.control import default_layers
from ..steering.direction import Direction
from .fit import fit
from .probe import train_probe

_TEST, _TRAIN = "gsm8k", "gsm8k:train"
_ABLATED = "strength:-0.48"
_BASELINES = ("nowait", "all-token:-0.48", "budget:200", "concise", "no-think")
_OTHER_DATA = {"math500": ("math500",), "mmlu": paper.MMLU, "probe": (_TEST, _TRAIN)}


@dataclass(frozen=True)
class Reproduction:
    out: Path
    parts: Collection[Part]
    strengths: Sequence[float]
    limit: int | None
    fit_limit: int
    samples: int
    max_tokens: int
    seed: int
    temperature: float | None
    data_folder: Path | None

    @cached_property
    def datasets(self) -> dict[str, Dataset]:
        names = {name for part in self.parts for name in _OTHER_DATA.get(part, (_TEST,))}
        return {name: load_dataset(name, folder=self.data_folder) for name in sorted(names)}

    def run(self, reasoner: Reasoner, direction: Direction | None, progress: Progress) -> list[str]:
        """Without a `direction`, one is fitted. Returns why any part could not be finished."""
        direction = direction or self._direction(reasoner, "delimiter", progress)
        reasoner.use(direction, allow_other_model=True)  # `load` has checked one that was given
        plans = [
            plan for part in self.parts for plan in self._plans(part, reasoner.engine.shape[0])
        ]
        evaluate(reasoner, plans, progress)

        # These two need a model that reflects and sometimes errs. The rest stands without them.
        failures: list[str] = []
        if "probe" in self.parts:
            with _noting(failures, "probe"):
                train_probe(direction, self._folder(_TRAIN), self._folder(_TEST), self.out)
        if "position" in self.parts:
            other: ReadAt = "first-token" if direction.read_at == "delimiter" else "delimiter"
            with _noting(failures, "position"):
                reasoner.use(self._direction(reasoner, other, progress))
                evaluate(reasoner, [replace(self._plan(_TEST, _ABLATED), read=False)], progress)
        return failures

    def _plans(self, part: Part, depth: int) -> list[Plan]:
        stepwise = [f"strength:{strength}" for strength in self.strengths]
        match part:
            case "gsm8k":
                return [self._plan(_TEST, *stepwise)]
            case "baselines":
                return [self._plan(_TEST, *_BASELINES)]
            case "math500":
                return [self._plan("math500", *stepwise, "nowait")]
            case "mmlu":
                return [self._plan(subject, *stepwise) for subject in paper.MMLU]
            case "all-token":  # weaker too, because it is added so much more often
                everywhere = [f"all-token:{s / n}" for s in self.strengths for n in (1, 4)]
                return [self._plan(_TEST, *stepwise, *everywhere)]
            case "layers":
                usual = default_layers(depth).start
                skips = (0, 0), (0, usual), (usual, 0), (2 * usual, usual), (usual, 2 * usual)
                ranges = [f"{_ABLATED}/layers:{first}-{depth - 1 - last}" for first, last in skips]
                return [self._plan(_TEST, _ABLATED, *ranges)]
            case "position":
                return [self._plan(_TEST, _ABLATED)]
            case "probe":
                return [self._plan(_TEST), replace(self._plan(_TRAIN), samples=1)]

    def _plan(self, name: str, *controls: str) -> Plan:
        data = self.datasets[name]
        return Plan(
            self._folder(name),
            data,
            data.sample(self.limit, self.seed),
            arms_of(controls),
            self.samples,
            paper.token_limit(name, self.max_tokens),
            self.seed,
            self.temperature,
            read=name in (_TEST, _TRAIN),
        )

    def _folder(self, name: str) -> Path:
        return self.out / name.replace(":", "-")

    def _direction(self, reasoner: Reasoner, read_at: ReadAt, progress: Progress) -> Direction:
        path = self.out / f"{read_at}.safetensors"
        if path.exists():
            direction = Direction.load(path)
            direction.check(reasoner.engine.identity, reasoner.engine.shape)
            return direction
        questions = sample(read_questions(_TRAIN, self.data_folder), self.fit_limit, self.seed)
        make_folder(self.out)
        with progress(len(questions), self.max_tokens) as on_progress:
            return fit(
                reasoner,
                questions,
                out=path,
                read_at=read_at,
                max_tokens=self.max_tokens,
                seed=self.seed,
                temperature=self.temperature,
                on_progress=on_progress,
            )


@contextmanager
def _noting(failures: list[str], part: Part) -> Iterator[None]:
    try:
        yield
    except TooLittleData as error:
        failures.append(f"{part}: {error}")
