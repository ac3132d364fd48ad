"""All the answers that a version is made from. They are stored in concepts/raw.json, by the images' content."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from pydantic import BaseModel

YES, NO, OPEN = "1", "0", "-"


class Mark(NamedTuple):
    shows: bool | None
    """None is "can't tell"."""
    weight: float = 1.0
    """Under 1, if the image's class was asked about more often than others."""


Marks = dict[str, Mark]
"""By content hash."""


class Grid(BaseModel):
    images: list[str] = []
    """Content hashes."""
    marks: dict[str, str] = {}
    """For each concept, a character for each image: YES, NO or OPEN."""

    def about(self, concept: str) -> Marks:
        """Where two rows are about one image and disagree, neither counts."""
        found: Marks = {}
        yes, no, unsure = Mark(True), Mark(False), Mark(None)
        for sha256, mark in zip(self.images, self.marks.get(concept, ""), strict=False):
            if mark != OPEN:
                given = yes if mark == YES else no
                found[sha256] = given if found.get(sha256, given) == given else unsure
        return found


class TableGrid(Grid):
    paths: list[str] = []
    """As the table has them, so that a row still finds its image once that has moved."""
    alternatives: dict[str, list[str]] = {}
    """For a concept from a column of categories, the column's others."""


class JudgeGrid(Grid):
    model: str = ""


class ConceptLabels(BaseModel):
    format: Literal[1] = 1
    table: TableGrid = TableGrid()
    review: dict[str, Marks] = {}
    judge: JudgeGrid = JudgeGrid()

    def concepts(self) -> set[str]:
        return {*self.table.marks, *self.review, *self.judge.marks}

    def by_people(self, concept: str) -> Marks:
        return self.table.about(concept) | self.review.get(concept, {})

    def without(self, concepts: Collection[str]) -> "ConceptLabels":
        """Without the page's answers about these."""
        return self.model_copy(update={"review": {k: marks for k, marks in self.review.items() if k not in concepts}})

    def with_review(self, given: dict[str, dict[str, Mark | None]]) -> "ConceptLabels":
        """None takes an answer back. The order in which they were given changes nothing."""
        review = {}
        for concept in sorted({*self.review, *given}):
            marks = {**self.review.get(concept, {}), **given.get(concept, {})}
            if kept := {sha256: mark for sha256, mark in sorted(marks.items()) if mark is not None}:
                review[concept] = kept
        return self.model_copy(update={"review": review})
