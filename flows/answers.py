"""Bring the answers about concepts up to date."""

from dataclasses import replace

from cbmflow.edits import bare
from cbmflow.flows.concepts import TrainingInputs, well_worded
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs
from cbmflow.runtime.run_state import subflow
from cbmflow.tasks.labels import with_judges_answers, with_peoples_answers


@subflow("cbmflow-answers")
def with_answers(run: RunContext, training: TrainingInputs, inputs: Inputs) -> TrainingInputs:
    dataset, params = training.data.dataset, training.params
    training = replace(training, pool=with_peoples_answers(run, training.pool, inputs, dataset))
    if not params.concepts.judge:
        return training
    names = run.strings(well_worded(run, training, bare(inputs.edits))[1].names)
    return replace(training, pool=with_judges_answers(run, training.pool, names, dataset, params))
