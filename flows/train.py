"""The pipeline: from a workspace's settings to a registered, audited model, and the gate's ruling on it."""

from dataclasses import replace

from prefect.states import State

from cbmflow.flows.answers import with_answers
from cbmflow.flows.concepts import TrainingInputs
from cbmflow.flows.evaluate import evaluate_trained
from cbmflow.flows.fit import fit
from cbmflow.flows.release import Candidate, release
from cbmflow.flows.second_round import second_round
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.inputs import Inputs, Source, current_inputs
from cbmflow.runtime.run_state import completed, main_flow
from cbmflow.tasks import record
from cbmflow.tasks.concepts import propose_concepts
from cbmflow.tasks.encoders import pin_encoders
from cbmflow.tasks.ingest import ingest


@main_flow("cbmflow-train")
@record.starting_again_if_inputs_change
def train(run: RunContext, source: Source = "live", checked: Inputs | None = None) -> State:
    """`checked` are inputs that the caller has just read, which spares listing the data again."""
    inputs = current_inputs(run.workspace, source, checked)
    params, edits = inputs.params, inputs.edits
    record.check_registry(run)

    encoders = pin_encoders(run, inputs)
    data = ingest(run, inputs)
    encoders = encoders.at_depth(data.dataset.bit_depth)
    training = TrainingInputs(data, propose_concepts(run, inputs, data.dataset, encoders.reader), encoders, params)
    if inputs.has_second_round:
        training = second_round(run, training)
    if source != "snapshot":
        training = with_answers(run, training, inputs)

    fitted = fit(run, training, edits)
    evaluation = evaluate_trained(run, training, fitted)
    in_dvc = record.version_run(run, inputs, data, fitted.concepts.pool, fitted.head.filtered, evaluation.metrics)
    result, state = release(run, Candidate(training, edits, fitted, evaluation, in_dvc))

    record.commit_run(run, inputs, result.version)
    example = inputs.own_file(data.dataset.split("test")[0]) or result.example
    return completed(state, replace(result, example=example))
