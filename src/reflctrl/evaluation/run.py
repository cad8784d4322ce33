"""Generating, grading and storing the responses that run folders still lack."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..engine.protocol import Request, Update
from ..errors import ReflctrlError
from ..files import digest
from ..options import PROMPT_DATE
from ..progress import Progress
from ..reasoner import Reasoner
from ..reasoning.transcript import Response
from ..steering.control import Control
from ..steering.direction import Direction
from ..steering.efforts import missing
from .analysis import count_steps
from .arms import UNSTEERED, Arm
from .datasets import Dataset, Problem
from .folder import Key, Manifest, Reading, Result, RunFolder
from .grading import mark

_LONGEST_GIVEN = 200  # characters of an answer that its result keeps


@dataclass(frozen=True)
class Plan:
    """Each arm on each problem, `samples` times. `read` keeps what a probe is trained on."""

    folder: Path
    data: Dataset
    problems: list[Problem]
    arms: list[Arm]
    samples: int
    max_tokens: int
    seed: int
    temperature: float | None
    read: bool = False


class _Task(NamedTuple):
    folder: Path
    key: Key
    problem: Problem
    request: Request
    read: bool


def evaluate(reasoner: Reasoner, plans: Sequence[Plan], progress: Progress) -> None:
    """Run the plans in order, in one continuous batch."""
    plans = [_with_direction(reasoner, plan) for plan in plans]
    # Plans may overlap. All requests are checked before any folder changes.
    tasks = {(t.folder, t.key): t for plan in plans for t in _tasks(reasoner, plan)}
    with ExitStack() as stack:
        folders = {plan.folder: RunFolder(plan.folder) for plan in plans}
        for folder in folders.values():
            folder.check_ours()
            stack.enter_context(folder.locked())
        for path, manifest in _manifests(reasoner, plans, folders).items():
            folders[path].save(manifest)
        stored = {path: (folder.results(), folder.readings()) for path, folder in folders.items()}
        todo = [task for task in tasks.values() if not _is_done(task, *stored[task.folder])]
        finished, tokens = len(tasks) - len(todo), 0
        report = stack.enter_context(progress(len(tasks), max(p.max_tokens for p in plans)))
        report(finished, tokens)
        readings: dict[int, Reading] = {}

        def note(index: int, update: Update) -> None:
            nonlocal tokens, finished
            tokens += len(update.tokens)
            finished += bool(update.finish_reason)
            for outputs in update.activations.values():
                if todo[index].read and reasoner.direction:
                    cosines = reasoner.direction.cosines(outputs)
                    readings[index] = Reading(cosines.numpy(), outputs.sum((0, 1)).numpy())
            report(finished, tokens)

        for index, response in reasoner.run([task.request for task in todo], on_update=note):
            folder_path, key, problem, *_ = todo[index]
            prompt = Arm.named(key.control).prompt(problem.prompt)
            texts = {"prompt": prompt, "thinking": response.thinking, "answer": response.answer}
            result = _result(reasoner, problem, response)
            folders[folder_path].add(key, result, texts, readings.pop(index, None))


def _is_done(task: _Task, results: dict[Key, Result], readings: dict[Key, Reading]) -> bool:
    """A response that ended its thinking is run again if its reading is needed and missing."""
    result = results.get(task.key)
    if result and task.read and 0 < result.thinking_tokens < result.total_tokens:
        return task.key in readings
    return result is not None


def _with_direction(reasoner: Reasoner, plan: Plan) -> Plan:
    if reasoner.direction:
        return replace(plan, arms=[a.varied(read_at=reasoner.direction.read_at) for a in plan.arms])
    if plan.read or any(arm.control.strength for arm in plan.arms):
        raise missing("direction", "fit", reasoner.engine.identity.name)
    return plan


def _tasks(reasoner: Reasoner, plan: Plan) -> Iterator[_Task]:
    """Question by question, so that arms share their prompt's cache and finish side by side."""
    names = [arm.name for arm in plan.arms]
    arms = [replace(arm, control=_control(reasoner, arm)) for arm in plan.arms]
    for problem in plan.problems:
        plain: dict[tuple[bool, bool], Request] = {}  # writing a prompt takes a millisecond
        for arm, name in zip(arms, names, strict=True):
            if (kind := (arm.concise, arm.control.think)) not in plain:
                try:
                    plain[kind] = _request(reasoner, plan, arm, problem.prompt)
                except ReflctrlError as error:
                    raise ReflctrlError(f"{plan.data.name}, row {problem.row}: {error}") from error
            request = replace(plain[kind], control=arm.control)
            reasoner.engine.check(request)
            if read := plan.read and name == UNSTEERED:
                request = replace(request, capture="closing-tag")
            for sample in range(plan.samples):
                # The arms share their random draws, which narrows the paired intervals.
                seeded = replace(request, seed=int(digest([plan.seed, problem.id, sample]), 16))
                yield _Task(plan.folder, Key(problem.id, name, sample), problem, seeded, read)


def _control(reasoner: Reasoner, arm: Arm) -> Control:
    return reasoner.control_for(arm.effort) if arm.effort else arm.control


def _request(reasoner: Reasoner, plan: Plan, arm: Arm, prompt: str) -> Request:
    (request,) = reasoner.requests(
        arm.prompt(prompt),
        0,
        control=arm.control,
        max_tokens=plan.max_tokens,
        temperature=plan.temperature,
        date=PROMPT_DATE,
    )
    return request


def _manifests(
    reasoner: Reasoner, plans: list[Plan], folders: dict[Path, RunFolder]
) -> dict[Path, Manifest]:
    manifests: dict[Path, Manifest] = {}
    for plan in plans:
        data = {"name": plan.data.name, "size": len(plan.data.problems), "digest": plan.data.digest}
        questions = {p.id: {"row": p.row, "gold": p.gold} for p in plan.problems}
        job = {
            "controls": [arm.name for arm in plan.arms],
            "samples": plan.samples,
            "questions": list(questions),
        }
        new = Manifest(_settings(reasoner, plan), data, questions, [job])
        old = manifests.get(plan.folder) or folders[plan.folder].manifest() or new
        reason = old.conflict(new)
        if gone := old.questions.keys() - {problem.id for problem in plan.data.problems}:
            reason = f"{len(gone)} of its questions, from {old.data['name']}, are not in this data"
        if reason:
            raise ReflctrlError(
                f"{plan.folder} holds a run that conflicts with this one: {reason}; "
                "use the same settings, or another --out"
            )
        manifests[plan.folder] = old.joined(new)
    return manifests


def _settings(reasoner: Reasoner, plan: Plan) -> dict[str, Any]:
    engine, direction = reasoner.engine, reasoner.direction
    example = _request(reasoner, plan, Arm(), "?")
    name = engine.identity.name
    settings = {
        "model": Path(name).resolve().name if Path(name).is_dir() else name,
        "precision": engine.precision,
        "weights": engine.fingerprint,
        "layers": engine.shape[0],
        "template": digest([list(example.prompt), asdict(reasoner.chat.tags)]),
        **asdict(example.sampling),
        "max_tokens": plan.max_tokens,
        "seed": plan.seed,
        "keywords": list(reasoner.keywords.words),
    }
    controls = {arm: _control(reasoner, arm) for arm in plan.arms}
    settings |= {arm.name: digest(asdict(own)) for arm, own in controls.items() if arm.effort}
    return settings | (_parts_used(direction, controls.values(), plan.read) if direction else {})


def _parts_used(direction: Direction, controls: Collection[Control], read: bool) -> dict[str, str]:
    """Only these must stay the same, so a folder can go on with a direction that has been tuned."""
    places = {control.where for control in controls if control.steers}
    parts: dict[str, Any] = {}
    if read or places - {"sentence"}:
        parts[f"{direction.read_at} direction"] = direction.vectors.tolist()
    if "sentence" in places and direction.sentence is not None:
        parts["sentence direction"] = direction.sentence.tolist()
    if direction.gate and any(control.gated for control in controls):
        parts["gate"] = direction.gate.depth, direction.gate.weights.tolist(), direction.gate.bias
    if direction.probe:
        parts["probe"] = asdict(direction.probe)
    return {name: digest(part) for name, part in parts.items()}


def _result(reasoner: Reasoner, problem: Problem, response: Response) -> Result:
    cut_off = response.finish_reason == "length"
    given, correct = mark(response.answer, problem.gold, problem.choices, cut_off)
    counts = count_steps(response.thinking, reasoner.keywords)
    return Result(
        correct,
        given and given[-_LONGEST_GIVEN:],
        response.thinking_tokens,
        response.thinking_tokens + response.answer_tokens,
        response.steps,
        response.reflection_steps,
        round(counts.reflection_characters / max(counts.characters, 1), 4),
        cut_off,
        response.confidence,
    )
