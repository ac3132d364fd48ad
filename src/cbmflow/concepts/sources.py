"""The raw concept pool: from an LLM's answers, or from the user's own file."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from cbmflow.concepts import remote
from cbmflow.concepts.questions import Question, Reply, parse
from cbmflow.errors import UserError
from cbmflow.params import LlmParams


@dataclass(frozen=True)
class Concept:
    concept: str
    sources: list[str]
    """``file``, or the kinds of question that it answered."""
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
    asked: dict[str, list[Question]] = {}
    for question, reply in answers:
        for concept in parse(reply):
            asked.setdefault(concept, []).append(question)
    return [
        Concept(concept, sorted({q.kind for q in asked[concept]}), sorted({q.label for q in asked[concept]}))
        for concept in sorted(asked)
    ]


def read_file(path: Path) -> list[Concept]:
    """One concept a line. Blank lines, lines that start with # and repeats are passed over."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(
            f"Cannot read concepts.file {path}: {error.strerror}. Give a text file with one concept a line, or use "
            "--set concepts.file=null to ask an LLM."
        ) from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"concepts.file {path} is not UTF-8 text. Save it as UTF-8, with one concept a line.")
    lines = {" ".join(line.split()) for line in unicodedata.normalize("NFC", text).splitlines()}
    concepts = [Concept(line, ["file"]) for line in sorted(lines) if line and not line.startswith("#")]
    if not concepts:
        raise UserError(f"concepts.file {path} holds no concept. Write one a line, such as 'a long green stem'.")
    return concepts
