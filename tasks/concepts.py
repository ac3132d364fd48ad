"""Step 2: the raw concept pool."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from cbmflow.concepts import conceptnet
from cbmflow.concepts.filters import Drops
from cbmflow.concepts.questions import Question, Reply, is_unfinished, parse, questions
from cbmflow.concepts.sources import Concept, Llm, ask, merged, never_finishes, pool
from cbmflow.errors import UserError
from cbmflow.files import json_bytes
from cbmflow.logs import log
from cbmflow.matrices import spans
from cbmflow.params import ConceptParams
from cbmflow.progress import progress
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import RAW_CONCEPTS, Workspace
from cbmflow.tasks.cache import File, step


class Answer(BaseModel):
    key: str
    question: str
    reply: Reply


class RawConcepts(BaseModel):
    format: Literal[1] = 1
    source: str
    concepts: list[Concept]
    answers: list[Answer] = []
    open_questions: int = 0
    dropped: Drops = Field(default={}, exclude_if=lambda drops: not drops)
    """The concepts of a second round that were tried, and not kept."""


class Listed(BaseModel):
    concepts: list[Concept]


def recorded_concepts(workspace: Workspace) -> File:
    return File.store(workspace, "raw.json", (workspace.root / RAW_CONCEPTS).read_bytes())


@step("conceptnet", "Reading ConceptNet")
def _related(workspace: Workspace, path: Path, stamp: tuple[int, ...], classes: list[str]) -> Listed:
    return Listed(concepts=conceptnet.related(path, classes))


def from_conceptnet(workspace: Workspace, path: Path, classes: list[str]) -> list[Concept]:
    """The dump is too large to hash in every run, so it is read again when its size or times change."""
    stat = path.stat()
    return _related(workspace, path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns), classes).concepts


@step("concepts")
def listed_concepts(workspace: Workspace, concepts: list[Concept], source: str, generated: File | None) -> File:
    """With the LLM's pool, if that is `generated` too."""
    raw = RawConcepts(source=source, concepts=concepts)
    if generated:
        asked = generated.read(workspace, RawConcepts)
        joined = {"source": f"{source}, {asked.source}", "concepts": merged([*concepts, *asked.concepts])}
        raw = asked.model_copy(update=joined)
    return File.store(workspace, "raw.json", json_bytes(raw))


def is_answered(workspace: Workspace, raw: File) -> bool:
    return not raw.read(workspace, RawConcepts).open_questions


@step("concepts", "Proposing concepts", holds=is_answered)
def generate_concepts(
    workspace: Workspace, classes: list[str], llm: Llm, former_models: Sequence[str], params: ConceptParams, seed: int
) -> File:
    """`former_models` is an argument so that the cache tells the default model from the same one given by name."""
    raw = answered(workspace, llm, former_models, questions(classes, params.samples, params.domain, seed))
    if not raw.concepts:
        raise UserError(
            f"Every reply of the LLM ({llm.key}) was empty or a refusal. Choose another llm.model, say what the images "
            "show in concepts.domain, or give your own list in concepts.file."
        )
    for label in sorted(set(classes) - {label for concept in raw.concepts for label in concept.classes}):
        log.warning("The LLM gave no concept for '%s'; that class will rely on the others' concepts.", label)
    return File.store(workspace, "raw.json", json_bytes(raw))


def answered(workspace: Workspace, llm: Llm, former_models: Sequence[str], asked: list[Question]) -> RawConcepts:
    """The pool from the stored answers of `former_models` and `llm`. What they leave open, `llm` is asked."""
    inherited = _inherited(workspace, llm, former_models, asked)
    replies, new = _progress(workspace, llm, [question for question in asked if question not in inherited])
    replies |= {question: reply for question, (_, reply) in inherited.items()}
    if new:
        replies |= _ask_and_store(workspace, llm, new, has_answered=any(map(parse, replies.values())))
    Database(workspace).load_answers()
    models = {q: inherited[q][0] if q in inherited else llm.model for q in asked if q in replies}
    answers = [
        Answer(key=q.key(model + llm.place), question=q.messages()[-1]["content"], reply=replies[q])
        for q, model in models.items()
    ]
    source = ", ".join(sorted(set(models.values())) or [llm.model]) + llm.place
    return RawConcepts(
        source=source, concepts=pool(replies.items()), answers=answers, open_questions=len(asked) - len(answers)
    )


def _ask_and_store(workspace: Workspace, llm: Llm, new: list[Question], has_answered: bool) -> dict[Question, Reply]:
    """The replies that are final. The other questions stay open, for the next run."""
    database, final, empty, unfinished = Database(workspace), {}, {}, 0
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
        log.warning("The LLM did not finish %d of %d answers. The next run asks for them again.", unfinished, len(new))
    if not final:  # an LLM that answers nothing may be broken
        return {}
    for question, reply in empty.items():
        database.add_answer(question.key(llm.key), reply)
    return final | empty


def try_server(workspace: Workspace, classes: list[str], llm: Llm, params: ConceptParams, seed: int) -> None:
    """Ask the first open question, if there is one, so that a rejected key is known before any other work."""
    asked = questions(classes, params.samples, params.domain, seed)
    inherited = _inherited(workspace, llm, llm.former_models, asked)
    if new := _progress(workspace, llm, [question for question in asked if question not in inherited])[1]:
        for question, reply in llm.answer(new[:1]):
            if parse(reply):
                Database(workspace).add_answer(question.key(llm.key), reply)


def _finished(replies: Mapping[str, Reply]) -> dict[str, Reply]:
    """An earlier release stored unfinished replies too."""
    return {key: reply for key, reply in replies.items() if not is_unfinished(reply)}


def _recorded(workspace: Workspace) -> dict[str, Reply]:
    with suppress(FileNotFoundError, ValidationError):
        recorded = RawConcepts.model_validate_json((workspace.root / RAW_CONCEPTS).read_bytes())
        return _finished({answer.key: answer.reply for answer in recorded.answers})
    return {}


def _inherited(
    workspace: Workspace, llm: Llm, former_models: Sequence[str], asked: Sequence[Question]
) -> dict[Question, tuple[str, Reply]]:
    """The answers that earlier defaults gave, each with its model. Of several, the recorded concept set's holds."""
    recorded, database = _recorded(workspace), Database(workspace)
    stored = _finished(database.answers() | database.pending_answers())
    found: dict[Question, tuple[str, Reply]] = {}
    unrecorded = [question for question in asked if question.key(llm.key) not in recorded]
    for known in (recorded, stored):
        for model in former_models:
            for question in unrecorded:
                if reply := known.get(question.key(model + llm.place)):
                    found.setdefault(question, (model, reply))
    return found


def _progress(
    workspace: Workspace, llm: Llm, asked: Sequence[Question]
) -> tuple[dict[Question, Reply], list[Question]]:
    """The answers at hand, and the questions left to ask.

    Answers lie in the store, or in the recorded concept set, which a clone has without the store. After an interruption
    the questions fall into the same batches as before it, as a reply's rounding depends on its batch.
    """
    database = Database(workspace)
    known = _recorded(workspace) | _finished(database.answers())
    unsettled = [question for question in asked if question.key(llm.key) not in known]
    known |= _finished(database.pending_answers())
    replies = {question: known[key] for question in asked if (key := question.key(llm.key)) in known}
    batches = (unsettled[some] for some in spans(len(unsettled), llm.batch))
    return replies, [question for batch in batches if not replies.keys() >= set(batch) for question in batch]
