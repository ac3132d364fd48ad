"""Gather the pool of concepts from its sources."""

from cbmflow.concepts.llm.answers import Answers
from cbmflow.concepts.pool import PINNED, Concept, Pool, joined
from cbmflow.concepts.sources.base import ConceptSource
from cbmflow.edits import Edit, in_force
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs
from cbmflow.stores.layout import RAW_CONCEPTS


def propose_concepts(run: RunContext, inputs: Inputs) -> File:
    if not inputs.sources:
        return run.save("raw.json", (run.workspace.root / RAW_CONCEPTS).read_bytes())
    pools = [run.read(ask_source(run, source, inputs.classes), Pool) for source in inputs.sources]
    return run.save("raw.json", joined(pools, inputs.classes))


def stored_answers(run: RunContext) -> Answers:
    return Answers(run.database, run.workspace.root / RAW_CONCEPTS)


def is_answered(run: RunContext, pool: File) -> bool:
    return not run.read(pool, Pool).open_questions


@step("concepts", holds=is_answered)
def ask_source(run: RunContext, source: ConceptSource, classes: list[str]) -> File:
    return run.save("raw.json", source.propose(classes, stored_answers(run)))


def add_concepts(run: RunContext, pool: File, edits: list[Edit]) -> File:
    """With those that a person has added or pinned."""
    added = [
        Concept(edit.concept, [PINNED if edit.kind == "pin" else "added"]) for edit in in_force(edits, "add", "pin")
    ]
    return run.save("raw.json", run.read(pool, Pool).with_added(added)) if added else pool
