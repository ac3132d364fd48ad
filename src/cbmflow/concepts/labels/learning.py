"""What the answers about one concept teach it, and what they say of its name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from cbmflow.concepts.labels.known import ConceptLabels, Marks
from cbmflow.data.dataset import Dataset
from cbmflow.method.teaching import Classroom
from cbmflow.method.truth import LEAST_ANSWERS, Answered, Truth, measure

_CLASSROOM_IMAGES = 20_000


@dataclass(frozen=True)
class Lesson:
    weight: np.ndarray
    """The concept's new row in the layer."""
    truth: Truth
    """From every answer."""
    without_test: Truth
    """This alone decides whether a rule may use the concept, so that test images change no weight."""


class Learner:
    """`features` gives the backbone's rows for some content hashes."""

    def __init__(self, dataset: Dataset, features: Callable[[list[str]], np.ndarray]) -> None:
        self._dataset, self._features = dataset, features
        self._row = {item.sha256: row for row, item in enumerate(dataset.images)}
        self._splits = np.array([item.split for item in dataset.images])
        self._classes = np.unique([item.label for item in dataset.images], return_inverse=True)[1]
        self._units = dataset.units(dataset.images)

    @cached_property
    def classroom(self) -> Classroom:
        return Classroom(self._features([item.sha256 for item in self._dataset.split("train")[:_CLASSROOM_IMAGES]]))

    def _usable(self, marks: Marks) -> Marks:
        return {sha256: marks[sha256] for sha256 in sorted(marks.keys() & self._row) if marks[sha256].shows is not None}

    def _answered(self, marks: Marks) -> tuple[Answered, np.ndarray]:
        """With the split of each."""
        rows = np.array([self._row[sha256] for sha256 in marks], int)
        shows, weights = (np.array(part) for part in zip(*marks.values(), strict=True))
        return Answered(shows, weights, self._units[rows], self._classes[rows]), self._splits[rows]

    def measure(self, weight: np.ndarray, marks: Marks) -> Truth | None:
        """Of a row that none of these answers has trained."""
        if not (marks := self._usable(marks)):
            return None
        return measure(self._features(list(marks)) @ weight, self._answered(marks)[0])

    def learn(self, concept: str, prior: np.ndarray, trusted: bool, labels: ConceptLabels) -> Lesson | None:
        """A judge's answers fill in for a person's, image by image, until the person has given enough."""
        by_people = labels.by_people(concept)
        marks, by_judge = self._usable(by_people), self._usable(labels.judge.about(concept))
        by: Literal["person", "model"] = "person"
        if by_judge and sum(self._splits[self._row[sha256]] != "test" for sha256 in marks) < LEAST_ANSWERS:
            marks, by = self._usable(by_judge | by_people), "model"
        if not marks:
            return None
        (answers, splits), features = self._answered(marks), self._features(list(marks))
        taught = self.classroom.teach(prior, trusted, features, answers.shows, splits == "train", answers.groups)
        known = splits != "test"
        return Lesson(
            taught.weight, measure(taught.scores, answers, by), measure(taught.scores[known], answers[known], by)
        )
