"""The raw concept pool: from an LLM's answers, merged with any others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from cbmflow.concepts import remote
from cbmflow.concepts.names import words
from cbmflow.concepts.questions import Question, Reply, parse
from cbmflow.params import LlmParams

PINNED = "pinned"


@dataclass(frozen=True)
class Concept:
    concept: str
    sources: list[str]
    """``file``, ``conceptnet``, ``added``, ``pinned``, or the kinds of question that it answered."""
    classes: list[str] = field(default_factory=list)
    """The classes that it was proposed for."""


class Llm(Protocol):
    key: str
    """Which model answers, and where."""
    batch: int
    """How many consecutive questions it works on together."""

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Reply]]: ...


def choose_llm(params: LlmParams) -> Llm:
    """The server that the environment names, or else the embedded model."""
    if remote.configured():
        return remote.RemoteLlm(params)

    from cbmflow.concepts.embedded import EmbeddedLlm

    return EmbeddedLlm(params.model)


def ask(llm: Llm, questions: Sequence[Question]) -> Iterator[tuple[Question, Reply]]:
    """Yield one reply per question. A reply with no concept in it gets one more try, with another seed."""
    again: dict[Question, Question] = {}
    for question, reply in llm.answer(questions):
        if parse(reply):
            yield question, reply
        else:
            again[replace(question, seed=question.seed + 2**32)] = question
    if again:
        for question, reply in llm.answer(list(again)):
            yield again[question], reply


def pool(answers: Iterable[tuple[Question, Reply]]) -> list[Concept]:
    return merged(
        Concept(text, [question.kind], [question.label]) for question, reply in answers for text in parse(reply)
    )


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
        )
        for text in sorted(alike)
    ]
