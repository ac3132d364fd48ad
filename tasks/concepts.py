"""Gather the pool of concepts from its sources."""

from contextlib import suppress

from pydantic import ValidationError

from cbmflow.concepts import domain
from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.pool import PINNED, Concept, DomainGuess, Pool, joined
from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.concepts.sources.llm import LlmSource
from cbmflow.data.dataset import Dataset
from cbmflow.edits import Edit, in_force
from cbmflow.encoders import text
from cbmflow.encoders.image import embed_a_few
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.logs import log
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs
from cbmflow.stores.layout import RAW_CONCEPTS


def recorded_pool(run: RunContext) -> Pool:
    """That of the last run, or an empty one."""
    with suppress(FileNotFoundError, ValidationError):
        return Pool.model_validate_json((run.workspace.root / RAW_CONCEPTS).read_bytes())
    return Pool(source="", concepts=[])


def propose_concepts(run: RunContext, inputs: Inputs, dataset: Dataset, reader: EncoderSpec) -> File:
    """The patterns and the guess at the domain carry over from the workspace's last pool."""
    if not inputs.sources:
        return run.save("raw.json", (run.workspace.root / RAW_CONCEPTS).read_bytes())
    earlier, guess = recorded_pool(run), None
    if not inputs.params.concepts.domain:
        guess = earlier.guess
        if not guess or guess.classes != dataset.classes:
            guess = guess_domain(
                run, reader, [item.sha256 for item in dataset.evenly("train", domain.IMAGES)], dataset.classes
            )
        log.info("The images seem to show %s. If not, say what in concepts.domain.", guess.domain or domain.MIXED)
    for source in inputs.sources:
        if isinstance(source, LlmSource):
            source.guessed_domain = guess.domain if guess else None
    pool = joined(
        [run.read(ask_source(run, source, inputs.classes), Pool) for source in inputs.sources], inputs.classes
    )
    return run.save("raw.json", pool.model_copy(update={"guess": guess, "patterns": earlier.patterns}))


@step("domain")
def guess_domain(run: RunContext, reader: EncoderSpec, hashes: list[str], classes: list[str]) -> DomainGuess:
    images = text.unit(embed_a_few(reader, [run.images.file(sha256) for sha256 in hashes]))
    return DomainGuess(domain=domain.likeliest(images, text.clip_embeddings(reader, domain.PROMPTS)), classes=classes)


def stored_answers(run: RunContext) -> Answers:
    return Answers(run.database, run.workspace.root / RAW_CONCEPTS)


def is_answered(run: RunContext, pool: File) -> bool:
    return not run.read(pool, Pool).open_questions


@step("concepts", holds=is_answered)
def ask_source(run: RunContext, source: ConceptSource, classes: list[str]) -> File:
    return run.save("raw.json", source.propose(classes, stored_answers(run)))


def all_names(run: RunContext, pool: File, edits: list[Edit]) -> File:
    """The pool's names alone, with those that a person has added, pinned, or given a column in concepts.labels."""
    proposed = run.read(pool, Pool)
    table, new_names = proposed.labels.table, {edit.name for edit in in_force(edits, "rename")}
    added = [
        Concept(edit.concept, [PINNED if edit.kind == "pin" else "added"]) for edit in in_force(edits, "add", "pin")
    ]
    added += [
        Concept(name, ["labels"], [], table.alternatives.get(name, [])) for name in table.marks.keys() - new_names
    ]
    names = proposed.names_alone()
    return run.save("raw.json", names.with_added(added) if added else names)
