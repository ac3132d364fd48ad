"""Gather the answers about concepts: from the user's table, from the review page and from a judge."""

from cbmflow.concepts.labels import judge
from cbmflow.concepts.labels.known import ConceptLabels, TableGrid
from cbmflow.concepts.labels.matching import as_grid
from cbmflow.concepts.pool import Pool
from cbmflow.data.dataset import Dataset
from cbmflow.edits import in_force
from cbmflow.params import Params
from cbmflow.report.thumbnails import small_copy
from cbmflow.runtime.artifacts import File
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs
from cbmflow.stores import answer_log
from cbmflow.tasks.concepts import recorded_pool


def with_peoples_answers(run: RunContext, pool: File, inputs: Inputs, dataset: Dataset) -> File:
    """A clone that lacks the table, or the page's own file, goes on with what the last run recorded of it."""
    proposed, earlier = run.read(pool, Pool), recorded_pool(run).labels
    table = earlier.table if inputs.params.concepts.labels else TableGrid()
    if inputs.label_table:
        edited = (edit.name or edit.concept for edit in in_force(inputs.edits, "add", "pin", "rename"))
        names = [*edited, *(concept.concept for concept in proposed.concepts)]
        table = as_grid(inputs.label_table, names, dataset, inputs.listing, earlier.table)
    labels = ConceptLabels(table=table, review=earlier.review).with_review(answer_log.Reader(run.workspace).marks())
    return run.save("raw.json", proposed.with_labels(labels))


def with_new_answers(run: RunContext, pool: File) -> File:
    """An earlier version's pool, with all that has been answered on the review page."""
    before = run.read(pool, Pool)
    labels = before.labels.with_review(answer_log.Reader(run.workspace).marks())
    return pool if labels == before.labels else run.save("raw.json", before.with_labels(labels))


def with_judges_answers(run: RunContext, pool: File, concepts: list[str], dataset: Dataset, params: Params) -> File:
    """It is shown the first training images, which are a random sample that an update barely moves."""
    before, earlier = run.read(pool, Pool), recorded_pool(run).labels.judge
    distinct = {item.group: item.sha256 for item in dataset.split("train")}

    def picture(sha256: str) -> bytes:
        return small_copy(run.images.file(sha256), judge.SIDE, dataset.bit_depth, "jpeg", quality=90)

    as_llm = params.llm.model_copy(update={"model": params.concepts.judge})
    images = list(distinct.values())[: params.concepts.judge_images]
    grid = judge.ask_judge(as_llm, concepts, images, picture, run.database, earlier)
    return run.save("raw.json", before.with_labels(before.labels.model_copy(update={"judge": grid})))
