"""Concepts from an LLM's answers about each class."""

from functools import cached_property

from cbmflow.concepts.llm import remote
from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.llm.client import Llm, choose_llm
from cbmflow.concepts.llm.questions import contrasts, questions
from cbmflow.concepts.pool import Pool, merged
from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.errors import UserError
from cbmflow.logs import log


class LlmSource(ConceptSource):
    guessed_domain: str | None = None
    """Worked out from the images, so a server is never told it."""

    def is_on(self) -> bool:
        return self.params.concepts.with_llm

    @cached_property
    def llm(self) -> Llm:
        return choose_llm(self.params.llm)

    def _manner(self) -> tuple[int, str | None, int]:
        return self.params.concepts.samples, self.params.concepts.domain, self.params.seed

    def stamp(self) -> tuple[object, ...]:
        """The former models tell the default model from the same one given by name."""
        return self.llm.key, self.llm.former_models, self._manner(), self.guessed_domain

    def ask_first(self, classes: list[str], answers: Answers) -> None:
        answers.ask_first(self.llm, questions(classes, *self._manner()))

    def propose(self, classes: list[str], answers: Answers) -> Pool:
        log.info("Proposing concepts")
        guess = None if remote.configured() else self.guessed_domain
        pool = answers.pool(self.llm, questions(classes, *self._manner(), guess))
        if not pool.concepts:
            raise UserError(
                f"Every reply of the LLM ({self.llm.key}) was empty or a refusal. Choose another llm.model, say what "
                "the images show in concepts.domain, or give your own list in concepts.file."
            )
        for label in sorted(set(classes) - {label for concept in pool.concepts for label in concept.classes}):
            log.warning("The LLM gave no concept for '%s'; that class will rely on the others' concepts.", label)
        return pool

    def with_contrasts(self, first: Pool, pairs: list[tuple[str, str]], answers: Answers) -> Pool:
        """The pool with every new concept that tells one of those pairs of classes apart."""
        second, place = answers.pool(self.llm, contrasts(pairs, *self._manner())), self.llm.place
        known = {concept.concept.casefold() for concept in first.concepts}
        sources = [name for pool in (first, second) for name in pool.source.removesuffix(place).split(", ")]
        return Pool(
            guess=first.guess,
            source=", ".join(dict.fromkeys(sources)) + place,
            concepts=merged([*first.concepts, *(c for c in second.concepts if c.concept.casefold() not in known)]),
            answers=first.answers + second.answers,
            open_questions=first.open_questions + second.open_questions,
        )
