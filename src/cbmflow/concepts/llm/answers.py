"""An LLM is asked each question once. Its answers are kept, also when the default model changes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from cbmflow.concepts.llm.client import Llm, ask, concepts_in, never_finishes
from cbmflow.concepts.llm.questions import Question, Reply, is_unfinished, parse
from cbmflow.concepts.pool import Answer, Pool
from cbmflow.logs import log
from cbmflow.matrices import spans
from cbmflow.progress import progress


class AnswerStore(Protocol):
    def answers(self) -> dict[str, Reply]: ...
    def pending_answers(self) -> dict[str, Reply]: ...
    def add_answer(self, key: str, reply: Reply) -> None: ...
    def load_answers(self) -> None: ...


def _finished(replies: Mapping[str, Reply]) -> dict[str, Reply]:
    return {key: reply for key, reply in replies.items() if not is_unfinished(reply)}


class Answers:
    """They lie in the `store`, or in the `recorded` pool, which a clone has without the store."""

    def __init__(self, store: AnswerStore, recorded: Path) -> None:
        self._store, self._recorded = store, {}
        with suppress(FileNotFoundError, ValidationError):
            answers = Pool.model_validate_json(recorded.read_bytes()).answers
            self._recorded = _finished({answer.key: answer.reply for answer in answers})

    def pool(self, llm: Llm, asked: list[Question]) -> Pool:
        """From the stored answers of `llm` and of the defaults before it. What they leave open, `llm` is asked."""
        inherited = self._inherited(llm, asked)
        replies, new = self._progress(llm, [question for question in asked if question not in inherited])
        replies |= {question: reply for question, (_, reply) in inherited.items()}
        if new:
            replies |= self._ask_and_store(llm, new, has_answered=any(map(parse, replies.values())))
        self._store.load_answers()
        models = {q: inherited[q][0] if q in inherited else llm.model for q in asked if q in replies}
        answers = [
            Answer(key=q.key(model + llm.place), question=q.messages()[-1]["content"], reply=replies[q])
            for q, model in models.items()
        ]
        source = ", ".join(sorted(set(models.values())) or [llm.model]) + llm.place
        return Pool(
            source=source,
            concepts=concepts_in(replies.items()),
            answers=answers,
            open_questions=len(asked) - len(answers),
        )

    def ask_first(self, llm: Llm, asked: list[Question]) -> None:
        """Ask the first open question, if there is one, so that a rejected key is known before any other work."""
        inherited = self._inherited(llm, asked)
        if new := self._progress(llm, [question for question in asked if question not in inherited])[1]:
            for question, reply in llm.answer(new[:1]):
                if parse(reply):
                    self._store.add_answer(question.key(llm.key), reply)

    def _ask_and_store(self, llm: Llm, new: list[Question], has_answered: bool) -> dict[Question, Reply]:
        """The replies that are final. The other questions stay open, for the next run."""
        database, final, empty, unfinished = self._store, {}, {}, 0
        with progress(llm.key, len(new), "answers") as bar:
            for question, reply in ask(llm, new, has_answered):
                if parse(reply):
                    database.add_answer(question.key(llm.key), reply)
                    final[question] = reply
                elif is_unfinished(reply):
                    unfinished += 1
                else:
                    empty[question] = reply
                bar.update()
        if unfinished and not final and not has_answered:
            raise never_finishes(llm)
        if unfinished:
            log.warning(
                "The LLM did not finish %d of %d answers. The next run asks for them again.", unfinished, len(new)
            )
        if not final:  # an LLM that answers nothing may be broken
            return {}
        for question, reply in empty.items():
            database.add_answer(question.key(llm.key), reply)
        return final | empty

    def _inherited(self, llm: Llm, asked: Sequence[Question]) -> dict[Question, tuple[str, Reply]]:
        """The answers that earlier defaults gave, each with its model. Of several, the recorded concept set's holds."""
        recorded, database = self._recorded, self._store
        stored = _finished(database.answers() | database.pending_answers())
        found: dict[Question, tuple[str, Reply]] = {}
        unrecorded = [question for question in asked if question.key(llm.key) not in recorded]
        for known in (recorded, stored):
            for model in llm.former_models:
                for question in unrecorded:
                    if reply := known.get(question.key(model + llm.place)):
                        found.setdefault(question, (model, reply))
        return found

    def _progress(self, llm: Llm, asked: Sequence[Question]) -> tuple[dict[Question, Reply], list[Question]]:
        """The answers at hand, and the questions left to ask.

        After an interruption the questions fall into the same batches, as a reply's rounding depends on its batch.
        """
        database = self._store
        known = self._recorded | _finished(database.answers())
        unsettled = [question for question in asked if question.key(llm.key) not in known]
        known |= _finished(database.pending_answers())
        replies = {question: known[key] for question in asked if (key := question.key(llm.key)) in known}
        batches = (unsettled[some] for some in spans(len(unsettled), llm.batch))
        return replies, [question for batch in batches if not replies.keys() >= set(batch) for question in batch]
