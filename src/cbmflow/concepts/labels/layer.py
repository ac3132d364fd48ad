"""A concept layer, as people's answers and new names change it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from cbmflow.concepts.filters import Fate
from cbmflow.concepts.labels.known import ConceptLabels
from cbmflow.concepts.labels.learning import Learner, Lesson
from cbmflow.concepts.pool import PINNED, RENAMED
from cbmflow.edits import Edit
from cbmflow.errors import check_format
from cbmflow.method.truth import LEAST_ANSWERS, TRUE_FROM

_PRIORS_FORMAT = 1
_NEVER_BROUGHT_BACK = ("class_similarity", "rename")


@dataclass(frozen=True)
class Prior:
    """A concept before any answer about it."""

    weight: np.ndarray
    trusted: bool


def priors_bytes(priors: Mapping[str, Prior]) -> bytes:
    about = {"format": _PRIORS_FORMAT, "trusted": {name: prior.trusted for name, prior in priors.items()}}
    weights = np.array([prior.weight for prior in priors.values()], np.float32)
    return safetensors.numpy.save({"weights": weights, "about": np.frombuffer(json.dumps(about).encode(), np.uint8)})


def read_priors(data: bytes) -> dict[str, Prior]:
    arrays = safetensors.numpy.load(data)
    about = json.loads(arrays["about"].tobytes())
    check_format(about["format"], _PRIORS_FORMAT, "The version's untaught concepts")
    pairs = zip(about["trusted"].items(), arrays["weights"], strict=True)
    return {name: Prior(weight, trusted) for (name, trusted), weight in pairs}


def can_be_taught(fate: Fate) -> bool:
    """A class's name stays out whatever the answers, as it would explain nothing."""
    return fate.evidence != "unnamed" and fate.dropped_by not in _NEVER_BROUGHT_BACK


def after_lesson(fate: Fate, lesson: Lesson) -> Fate:
    """People's answers overrule the filters and the test of names. A judge's overrule only that test."""
    by_person, deciding = lesson.truth.by == "person", lesson.without_test.outcome
    fate = replace(fate, truth=lesson.truth)
    if deciding == "holds" and not fate.kept and (by_person or fate.dropped_by == "evidence"):
        fate = replace(fate, kept=True, dropped_by=None, threshold=None, like=None)
    if not fate.kept:
        return fate
    if deciding == "fails" and PINNED not in fate.sources:
        assert lesson.without_test.overall
        score, doubt = lesson.without_test.overall.value, f"the answers give it a {lesson.without_test}"
        changed = {"kept": False, "dropped_by": "answers", "score": score, "threshold": TRUE_FROM, "doubt": doubt}
        return replace(fate, **changed, evidence="unsupported")  # type: ignore[arg-type]
    if lesson.truth.outcome == "holds":
        return replace(fate, evidence="confirmed" if by_person else "supported", doubt=None)
    if lesson.truth.outcome == "fails":
        return replace(fate, evidence="unsupported", doubt=f"the answers give it a {lesson.truth}")
    return fate


class TaughtLayer:
    """`weights` has a row for each concept that the teacher scored, and for each pattern."""

    def __init__(self, fates: Sequence[Fate], weights: Mapping[str, np.ndarray]) -> None:
        self.fates, self.weights = {fate.concept: fate for fate in fates}, dict(weights)
        self.origins = {name: name for name in weights}
        """For each row, the one that it was made from."""
        self.borne_out: set[str] = set()
        self.priors = {
            name: Prior(weight, self.fates[name].kept and not self.fates[name].doubt)
            for name, weight in weights.items()
            if can_be_taught(self.fates[name])
        }

    def learn(self, learner: Learner, labels: ConceptLabels, renames: Sequence[Edit]) -> None:
        """A phrase that has left the pool stays in the model for as long as people's answers bear it out."""
        for name in sorted(labels.review.keys() - self.fates.keys()):
            doubt = "it is no longer proposed, and too few answers confirm it"
            self.fates[name] = Fate(name, ["labels"], [], False, "answers", 0, TRUE_FROM, None, doubt=doubt)
        for name in sorted(labels.concepts() & self.fates.keys()):
            if can_be_taught(self.fates[name]):
                self._teach(name, learner, labels)
        for edit in renames:
            old = self.fates.get(edit.concept)
            if old and edit.concept in self.weights and old.dropped_by not in _NEVER_BROUGHT_BACK:
                self._rename(old, str(edit.name), learner, labels)

    def _blank(self) -> Prior:
        return Prior(0 * next(iter(self.weights.values())), False)

    def _teach(self, name: str, learner: Learner, labels: ConceptLabels) -> None:
        prior = self.priors.get(name, self._blank())
        if lesson := learner.learn(name, prior.weight, prior.trusted, labels):
            self.weights[name], self.fates[name] = lesson.weight, after_lesson(self.fates[name], lesson)
            if lesson.truth.by == "person" and lesson.without_test.outcome == "holds":
                self.borne_out.add(name)

    def _rename(self, old: Fate, name: str, learner: Learner, labels: ConceptLabels) -> None:
        """Nothing that bore the old name out says anything of the new one. If that fails, the old one stays.

        The new name is taught from the start, as what the old one learned from an image would flatter its truth.
        """
        doubt = "a person gave it this name, and too few answers test that"
        self.fates[name] = Fate(name, [RENAMED], old.classes, True, None, old.score, None, None, doubt=doubt)
        self.weights[name], self.origins[name] = self.weights[old.concept], self.origins.get(old.concept, "")
        is_pattern = old.evidence == "unnamed"
        self.priors[name] = (
            Prior(self.weights[name], True) if is_pattern else self.priors.get(old.concept, self._blank())
        )
        self.borne_out.discard(name)
        if is_pattern or len(labels.by_people(name)) >= LEAST_ANSWERS:
            self._teach(name, learner, labels)
        if self.fates[name].kept:
            self.fates[old.concept] = replace(old, kept=False, dropped_by="rename", threshold=0.0, like=name)
