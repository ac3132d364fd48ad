"""A second round of concepts, for the classes that the first model confuses in validation."""

from dataclasses import replace

from cbmflow.concepts.labels.known import ConceptLabels
from cbmflow.concepts.pool import Pool
from cbmflow.concepts.sources.llm import LlmSource
from cbmflow.flows.concepts import TrainingInputs
from cbmflow.flows.fit import fit
from cbmflow.logs import log
from cbmflow.runtime.artifacts import CachedModel, File
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.run_state import subflow
from cbmflow.tasks import contrast
from cbmflow.tasks.concepts import all_names
from cbmflow.tasks.patterns import with_patterns_of


@subflow("cbmflow-second-round")
def second_round(run: RunContext, training: TrainingInputs) -> TrainingInputs:
    """Edits and answers play no part, so that the pool is the same with them and without."""
    training = replace(training, pool=run.save("raw.json", run.read(training.pool, Pool).with_labels(ConceptLabels())))

    def model_from(pool: File) -> CachedModel:
        return fit(run, replace(training, pool=with_patterns_of(run, pool, training.pool)), []).head.model

    params, first = training.params, fit(run, training, [])
    rows, before = first.concepts.rows, first.head.model
    confused = contrast.confused_pairs(run, rows, before, params.concepts.second_round)
    if not confused.pairs:
        log.info("No two classes are confused more than once in validation, so there is no second round.")
        return training
    pool = contrast.ask_contrasts(
        run, all_names(run, training.pool, []), confused, LlmSource(params, run.workspace.path_of)
    )
    pool = contrast.keep_helpful(run, pool, rows, before, model_from(pool), confused)
    pool = contrast.confirm_helpful(run, pool, rows, before, model_from(pool))
    return replace(training, pool=with_patterns_of(run, pool, training.pool))
