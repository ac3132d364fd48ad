"""The pool of concepts that the sources propose, before any filter. It is stored as concepts/raw.json."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, Field

from cbmflow.concepts.labels.known import ConceptLabels
from cbmflow.concepts.llm.questions import Reply
from cbmflow.concepts.names import words
from cbmflow.concepts.patterns import Pattern, is_pattern
from cbmflow.errors import UserError

PINNED = "pinned"
RENAMED = "renamed"


@dataclass(frozen=True)
class Concept:
    concept: str
    sources: list[str]
    """``file``, ``labels``, ``conceptnet``, ``added``, ``pinned``, or the kinds of question that it answered."""
    classes: list[str] = field(default_factory=list)
    """The classes that it was proposed for."""
    alternatives: list[str] = field(default_factory=list)
    """What may be seen in its place."""

    @property
    def is_own(self) -> bool:
        """Whether a person wrote it."""
        return not {"file", "labels", "added", PINNED}.isdisjoint(self.sources)


@dataclass(frozen=True)
class Drop:
    filter: str
    score: float
    threshold: float
    like: str | None = None
    """The class or concept that it is too like."""


Drops = dict[str, Drop]


class Answer(BaseModel):
    key: str
    question: str
    reply: Reply


class DomainGuess(BaseModel):
    domain: str | None
    """What the images seem to show. None, if they are of all sorts."""
    classes: list[str]
    """It holds for as long as the data has these."""


class Pool(BaseModel):
    format: Literal[1, 2, 3] = 2
    """Format 3 adds `labels`."""
    source: str
    concepts: list[Concept]
    answers: list[Answer] = []
    open_questions: int = 0
    dropped: Drops = Field(default={}, exclude_if=lambda drops: not drops)
    """The concepts of a second round that were tried, and not kept."""
    guess: DomainGuess | None = None
    patterns: list[Pattern] = []
    """All that the workspace has found, so that a number is never used twice."""
    labels: ConceptLabels = Field(default=ConceptLabels(), exclude_if=lambda labels: not labels.concepts())

    def with_labels(self, labels: ConceptLabels) -> "Pool":
        return self.model_copy(update={"labels": labels, "format": 3 if labels.concepts() else min(self.format, 2)})

    def names_alone(self) -> "Pool":
        """For the steps that a new pattern or answer should not rerun."""
        return self.with_labels(ConceptLabels()).model_copy(update={"patterns": []})

    def domain(self, given: str | None) -> str | None:
        return given or (self.guess.domain if self.guess else None)

    def without(self, dropped: Drops) -> "Pool":
        return self.model_copy(update={"dropped": self.dropped | dropped})

    def with_added(self, added: Sequence[Concept]) -> "Pool":
        dropped = {name: drop for name, drop in self.dropped.items() if all(name != new.concept for new in added)}
        return self.model_copy(update={"concepts": merged([*self.concepts, *added]), "dropped": dropped})


def joined(pools: Sequence[Pool], classes: Sequence[str]) -> Pool:
    source = ", ".join(pool.source for pool in pools)
    concepts = merged((concept for pool in pools for concept in pool.concepts), classes)
    if taken := [concept.concept for concept in concepts if concept.is_own and is_pattern(concept.concept)]:
        raise UserError(f"'{taken[0]}' is how patterns are named. In its place, list a phrase for what can be seen.")
    if not (concepts := [concept for concept in concepts if not is_pattern(concept.concept)]):
        raise UserError(
            f"{source} has nothing on any class, such as '{classes[0]}'. Name the classes in plain English, or add "
            "concepts.file or concepts.with_llm."
        )
    answers = [answer for pool in pools for answer in pool.answers]
    return Pool(source=source, concepts=concepts, answers=answers, open_questions=sum(p.open_questions for p in pools))


def merged(concepts: Iterable[Concept], classes: Sequence[str] = ()) -> list[Concept]:
    """One entry for each text. A class is renamed to the one of `classes` that has the same words."""
    labels = {words(label).casefold(): label for label in classes}
    alike = defaultdict(list)
    for concept in concepts:
        alike[concept.concept].append(concept)
    return [
        Concept(
            text,
            sorted({source for concept in alike[text] for source in concept.sources}),
            sorted({k if k in classes else labels.get(words(k).casefold(), k) for c in alike[text] for k in c.classes}),
            sorted({other for concept in alike[text] for other in concept.alternatives}),
        )
        for text in sorted(alike)
    ]
