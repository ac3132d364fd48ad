"""Choose an LLM, and ask it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from cbmflow.concepts.llm import remote
from cbmflow.concepts.llm.questions import Question, Reply, is_unfinished, parse
from cbmflow.concepts.pool import Concept, merged
from cbmflow.errors import UserError
from cbmflow.params import LlmParams

_MOST_UNFINISHED = 8


class Llm(Protocol):
    model: str
    former_models: tuple[str, ...]
    """If no model was named, the earlier defaults, oldest first. Their stored answers stay in use."""
    place: str
    """Where it runs, as the words that follow a model's name."""
    key: str
    """`model` and `place`."""
    batch: int
    """How many consecutive questions it works on together."""

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[Question, Reply]]: ...


def choose_llm(params: LlmParams) -> Llm:
    """The server that the environment names, or else the embedded model."""
    if remote.configured():
        return remote.RemoteLlm(params)

    from cbmflow.concepts.llm.embedded import EmbeddedLlm

    return EmbeddedLlm(params.model)


def never_finishes(llm: Llm) -> UserError:
    return UserError(
        f"The LLM ({llm.key}) never got to an answer: each reply ended while it was still thinking, or was cut off. "
        "Set llm.model to a model that thinks less, or raise the server's limits on context and output."
    )


def ask(llm: Llm, questions: Sequence[Question], has_answered: bool = False) -> Iterator[tuple[Question, Reply]]:
    """Yield one reply per question. A reply with no concept in it gets one more try, with another seed.

    Thinking without end is slow and costly, so a model that does nothing else is given up early.
    """
    again: dict[Question, Question] = {}
    unfinished = 0
    for question, reply in llm.answer(questions):
        if parse(reply):
            has_answered = True
            yield question, reply
            continue
        again[replace(question, seed=question.seed + 2**32)] = question
        unfinished += is_unfinished(reply)
        if unfinished >= _MOST_UNFINISHED and not has_answered:
            raise never_finishes(llm)
    if again:
        for question, reply in llm.answer(list(again)):
            yield again[question], reply


def concepts_in(answers: Iterable[tuple[Question, Reply]]) -> list[Concept]:
    return merged(
        Concept(text, [question.kind], [question.label], others)
        for question, reply in answers
        for text, others in parse(reply).items()
    )
