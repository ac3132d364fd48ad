"""The raw concept pool: from an LLM's answers, or from the user's own file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from pydantic import TypeAdapter, ValidationError

from cbmflow.concepts import remote
from cbmflow.concepts.questions import Question, Reply, parse, words
from cbmflow.errors import UserError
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


def tidied(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def matching(path: Path) -> list[Path]:
    """The file itself or, if there is none and its name has a * or a ?, those that the name matches."""
    return [path] if path.exists() else sorted(path.parent.glob(path.name)) if re.search(r"[*?]", path.name) else []


def read_file(path: Path) -> list[Concept]:
    return merged(concept for file in matching(path) or [path] for concept in _read_one(file))


def _read_one(path: Path) -> list[Concept]:
    """One concept a line, without blank lines and those that start with #. Or JSON: a list for each class."""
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
    if path.suffix.lower() == ".json":
        try:
            lists = TypeAdapter(dict[str, list[str]]).validate_json(text)
        except ValidationError:
            raise UserError(
                f'concepts.file {path} is not JSON with a list for each class. Write it as {{"apple": ["a stem"]}}.'
            ) from None
        concepts = [Concept(tidied(line), ["file"], [label]) for label, lines in lists.items() for line in lines]
    else:
        concepts = [Concept(line, ["file"]) for line in map(tidied, text.splitlines()) if not line.startswith("#")]
    if not (concepts := [concept for concept in concepts if concept.concept]):
        raise UserError(f"concepts.file {path} holds no concept. Write one a line, such as 'a long green stem'.")
    return concepts
