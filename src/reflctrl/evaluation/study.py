"""The results of one model on one dataset, from any number of run folders."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import get_args

from ..errors import ReflctrlError
from ..options import EFFORTS, Where
from .arms import UNSTEERED, Arm
from .folder import MANIFEST, Key, Manifest, Result, RunFolder


@dataclass(frozen=True)
class Study:
    manifest: Manifest
    folders: list[RunFolder]
    results: dict[str, dict[str, list[Result]]]  # by control, question and sample
    unfinished: int  # responses that were planned and are not among the results

    @property
    def model(self) -> str:
        return self.manifest.settings["model"]

    @property
    def data(self) -> str:
        return self.manifest.data["name"]

    @property
    def arms(self) -> list[Arm]:
        return [Arm.named(name) for name in self.results]

    def shared_questions(self, controls: Iterable[str]) -> list[str]:
        """Those that all the controls have answered."""
        return sorted(
            set(self.manifest.questions).intersection(*map(self.results.__getitem__, controls))
        )


def load_studies(paths: Iterable[Path]) -> list[Study]:
    """From the run folders at or below `paths`. Those of one model and dataset are merged."""
    groups: dict[tuple[str, str], dict[Path, Manifest]] = defaultdict(dict)
    for path in paths:
        if not (files := sorted(path.rglob(MANIFEST))):
            raise ReflctrlError(f"{path} holds no run: there is no {MANIFEST} in or below it")
        for file in files:
            if manifest := RunFolder(file.parent).manifest():
                groups[manifest.settings["weights"], manifest.data["digest"]][file.parent] = (
                    manifest
                )
    return [_merge(group) for group in groups.values()]


def _merge(manifests: dict[Path, Manifest]) -> Study:
    for (first, one), (second, other) in combinations(manifests.items(), 2):
        if reason := one.conflict(other):
            raise ReflctrlError(f"cannot merge {first} and {second}: {reason}")
    manifest = reduce(Manifest.joined, manifests.values())
    folders = [RunFolder(path) for path in manifests]
    stored = {key: result for folder in folders for key, result in folder.results().items()}

    # Short responses finish first, so an unfinished run's are no fair sample. Its questions start
    # in random order, so those before the first unfinished one are.
    planned: set[Key] = set()
    results: dict[str, dict[str, list[Result]]] = defaultdict(dict)
    for job in manifest.jobs:
        for control in job["controls"]:
            whole = True
            for question in job["questions"]:
                keys = [Key(question, control, sample) for sample in range(job["samples"])]
                planned.update(keys)
                whole = whole and all(key in stored for key in keys)
                if whole and len(keys) > len(results[control].get(question, ())):
                    results[control][question] = [stored[key] for key in keys]
    used = sum(len(samples) for each in results.values() for samples in each.values())
    ordered = {name: results[name] for name in sorted(results, key=_order)}
    return Study(manifest, folders, ordered, len(planned) - used)


def _order(name: str) -> tuple[object, ...]:
    """The unsteered model, the efforts, the paper's method and its variants, then the baselines."""
    control = (arm := Arm.named(name)).control
    effort = (*EFFORTS, None).index(arm.effort)
    kind = name != UNSTEERED, effort, not control.strength, get_args(Where).index(control.where)
    return *kind, arm.variant, control.strength, control.budget or 0, name
